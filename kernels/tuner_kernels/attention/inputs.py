"""The structured inputs that the attention launchers, references and baselines all take."""

from typing import NamedTuple

from torch import Tensor


class ScoreOptions(NamedTuple):
    """How scores are scaled and masked. Position p sees keys p - left to p + right, and only in its own chunk."""

    scale: float
    left: int = -1  # negative for no limit
    right: int = -1  # negative for no limit, and 0 for a causal mask
    softcap: float = 0.0  # 0 for none
    chunk: int = 0  # 0 for none
    sinks: Tensor | None = None  # [h]: one more logit in each softmax, whose value is zero
    slopes: Tensor | None = None  # ALiBi's, which broadcast to [b, h]: -slope * |p - j| is added to key j's score
    # What fp8 values were divided by. Each broadcasts to [b, hkv].
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None

    @property
    def has_tensors(self) -> bool:
        """Return whether there are sinks, slopes or descales."""
        return any(x is not None for x in (self.sinks, self.slopes, self.q_descale, self.k_descale, self.v_descale))


class KVCache(NamedTuple):
    """Keys and values. Each is [rows, slots, hkv, d], or with a page table [pages, slots, hkv, d]."""

    k: Tensor
    v: Tensor
    pages: Tensor | None = None  # the page table, [rows, pages in a row]
    rows: Tensor | None = None  # each sequence's row; by default its own index

    @property
    def page_size(self) -> int:
        """Return the slots in one page, or 0 if the cache is not paged."""
        return 0 if self.pages is None else self.k.shape[1]

    @property
    def capacity(self) -> int:
        """Return how many tokens one sequence can hold."""
        return self.k.shape[1] * (1 if self.pages is None else self.pages.shape[1])

    @property
    def pages_stride(self) -> int:
        """Return the stride between the page table's rows, or 0 if there is none."""
        return 0 if self.pages is None else self.pages.stride(0)


class Positions(NamedTuple):
    """One position or length for each sequence: `table[b] + offset`, or only `offset` if there is no table."""

    table: Tensor | None
    offset: int = 0


class Rotary(NamedTuple):
    """The tables of a rotary embedding."""

    cos: Tensor  # [positions, rotated channels / 2], contiguous
    sin: Tensor
    interleaved: bool  # a pair is two adjacent channels, and not one from each half


class Packing(NamedTuple):
    """Where packed sequences start (cu_seqlens), and how many tokens of each are used (seqused), if not all."""

    cu_q: Tensor
    used_q: Tensor | None
    cu_k: Tensor | None
    used_k: Tensor | None


class PackedQueries(NamedTuple):
    """Where each sequence's queries are, when the decode kernel's queries are packed as [tokens, h, d]."""

    cu: Tensor
    used: Tensor | None
    tile_tokens: int  # the most queries that a sequence is expected to have; longer ones are slower
    skip_longer: bool = False  # leave longer sequences to the prefill kernel
    max_splits: int = 0  # a limit on the config's SPLITS, or 0 for none


class Tags(NamedTuple):
    """Each token's tag for segment attention, and whether queries see later keys (`upper`) or earlier ones."""

    q: Tensor
    k: Tensor
    upper: bool


class Layouts(NamedTuple):
    """The block masks of sparse attention, in CSR form."""

    offsets: Tensor  # [layouts, blocks + 1]
    columns: Tensor  # [layouts, the largest count of listed blocks]
    block: int


class Partials(NamedTuple):
    """The results of each split of the keys, before they are combined."""

    out: Tensor  # [splits, b, sq, h, dv], each split normalised by its own denominator
    lse: Tensor  # [splits, b, h, sq]
