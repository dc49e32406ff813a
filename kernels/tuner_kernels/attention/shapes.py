"""What follows from an attention shape: its keys, tile widths and FLOPs, and its sequence lengths or layouts."""

import bisect
import itertools
import math
import re
import statistics

import torch
from torch import Tensor

from tuner_kernels.attention.inputs import KVCache, ScoreOptions, Tags
from tuner_kernels.common.dtypes import ALL_NAMES, DTYPES, itemsize
from tuner_kernels.common.operands import cdiv
from tuner_kernels.template import Key, Shape

MAX_HEAD_SIZE = 256
MAX_DECODE_QUERIES = 16
# The rows of the query tile that decoding mostly runs with.
_DECODE_TILE_ROWS = 16
# The limits of a shape to tune, whose lengths and layouts are made on the host. The ops do not have them.
MAX_SEQUENCES = 100_000
_MAX_TOKENS = 2**31 - 1  # offsets are int32
_MAX_CV = 1000
_MAX_SPARSE_HEADS = 1024
_MAX_LAYOUT_ENTRIES = 2**31  # layouts x blocks x blocks

# The shape keys that several templates share.
HEAD_KEYS = {"h": Key(int), "hkv": Key(int, same_as="h")}
HEAD_SIZE_KEYS = {"d": Key(int, exact=True), "dv": Key(int, same_as="d", exact=True)}
SCORE_KEYS = {"window": Key(int, 0, minimum=0), "softcap": Key(float, 0.0, minimum=0)}
PAGE_KEY = {"page": Key(int, 0, minimum=0)}
DTYPE_KEY = {"dtype": Key(str, "bf16", choices=tuple(DTYPES))}
# "fp8" stands for an fp8 KV cache, with 16-bit queries and outputs.
CACHE_DTYPE_KEY = {"dtype": Key(str, "bf16", choices=(*DTYPES, "fp8"))}


def uses_decode_op(sq: int, sk: int) -> bool:
    """Return whether a model's call with these lengths runs `flash_attn_with_kvcache`."""
    return sq <= MAX_DECODE_QUERIES and sq < sk


def check_heads(shape: Shape) -> None:
    """Raise ValueError unless hkv divides h, and the head sizes are supported."""
    if shape["hkv"] < 1 or shape["h"] % shape["hkv"]:
        raise ValueError(f"h={shape['h']} is not a multiple of hkv={shape['hkv']}: choose an hkv that divides it")
    for name in HEAD_SIZE_KEYS:
        if not 1 <= shape.get(name, 1) <= MAX_HEAD_SIZE:
            raise ValueError(f"head size {name}={shape[name]} is not supported: use 1 to {MAX_HEAD_SIZE}")


def check_sparse_block(block: int) -> None:
    """Raise ValueError unless the sparse block size is supported."""
    if block < 16 or block % 16:
        raise ValueError(f"the sparse block size is {block}: use a multiple of 16")


def check_at_most(name: str, value: float, limit: int) -> None:
    """Raise ValueError if a shape's value is over its limit."""
    if value > limit:
        raise ValueError(f"{name}={value} is too large: give at most {limit:,}")


def head_blocks(d: int, dv: int) -> tuple[int, int]:
    """Return BLOCK_D and BLOCK_DV: the head sizes rounded up to powers of two, and to at least 16 for `tl.dot`.

    Under 64 the two are kept equal. A tile's width sets its swizzle, and ptxas 12.8 miscompiles Hopper MMAs whose
    operands share one buffer with different swizzles.
    """
    block_d, block_dv = 1 << (d - 1).bit_length(), 1 << (dv - 1).bit_length()
    minimum = max(16, min(max(block_d, block_dv), 64))
    return max(block_d, minimum), max(block_dv, minimum)


def common_keys(q: Tensor, v: Tensor, options: ScoreOptions) -> Shape:
    """Return a call's values for the shape keys that the dense, varlen and decode templates share."""
    (h, d), (hkv, dv) = q.shape[-2:], v.shape[-2:]
    scores = {"window": max(options.left + 1, 0), "softcap": options.softcap}
    return {"h": h, "hkv": hkv, "d": d, "dv": dv, **scores, "dtype": ALL_NAMES[v.dtype]}


def varlen_shape(
    q: Tensor, cache: KVCache, seqs: int, longest: int, tags: Tags | None, options: ScoreOptions, tokens: int = 0
) -> Shape:
    """Return a call's shape for `attn-varlen`. Give `tokens` if the kernel computes only some of q's rows."""
    tokens = tokens or len(q)
    mask = ("tags-upper" if tags.upper else "tags-lower") if tags else "causal" if options.right == 0 else "none"
    # Callers often pass a loose bound. Clamp it, so that the shape in the miss log is one that can be searched.
    longest = min(max(longest, cdiv(tokens, seqs)), tokens)
    sizes = {"tokens": tokens, "seqs": seqs, "max": longest, "mask": mask, "page": cache.page_size}
    return sizes | common_keys(q, cache.v, options)


def decode_shape(q: Tensor, cache: KVCache, b: int, sq: int, options: ScoreOptions, max_keys: int = 0) -> Shape:
    """Return a call's shape for `attn-decode`. Its `sk` is the cache's capacity, or `max_keys` if that is given."""
    page = cache.page_size or 1
    sk = min(cdiv(max_keys, page) * page, cache.capacity) if max_keys > 0 else cache.capacity
    return {"b": b, "sq": sq, "sk": sk, "page": cache.page_size} | common_keys(q, cache.v, options)


def decode_tile_tokens(q: Tensor, cache: KVCache) -> int:
    """Return how many of a sequence's tokens fit in one query tile of the decode kernel, with their grouped heads."""
    # On Intel GPUs, several tokens of grouped heads cannot be read with a block load.
    return 1 if q.device.type == "xpu" else max(_DECODE_TILE_ROWS * cache.k.shape[-2] // q.shape[-2], 1)


def query_dtype(shape: Shape) -> str:
    """Return the dtype of a shape's queries, outputs and matrix products."""
    return "bf16" if shape["dtype"] == "fp8" else shape["dtype"]


def score_options_of(shape: Shape, causal: bool) -> ScoreOptions:
    """Return a shape's options. A window of w covers the query's own key and w - 1 more on each unmasked side."""
    reach = shape["window"] - 1
    return ScoreOptions(shape["d"] ** -0.5, left=reach, right=0 if causal else reach, softcap=shape["softcap"])


def sequence_flops(shape: Shape, sq: int, sk: int, causal: bool) -> int:
    """Return the FLOPs of one sequence, without the masked scores."""
    return 2 * shape["h"] * visible_pairs(sq, sk, score_options_of(shape, causal)) * (shape["d"] + shape["dv"])


def token_bytes(s: Shape, queries: int, keys: int) -> int:
    """Count the bytes of this many tokens' queries and outputs, and of this many tokens' keys and values."""
    per_channel = queries * s["h"] * itemsize(query_dtype(s)) + keys * s["hkv"] * itemsize(s["dtype"])
    return per_channel * (s["d"] + s["dv"])


def visible_pairs(sq: int, sk: int, options: ScoreOptions) -> int:
    """Count the query-key pairs that the window leaves unmasked."""

    def triangle(n: int) -> int:
        return max(n, 0) * (n + 1) // 2

    def pairs_up_to(offset: int) -> int:
        # The sum over queries of clamp(p + offset + 1, 0, sk), for p from sk - sq to sk - 1.
        top = sk + offset
        return triangle(top) - triangle(top - sq) - triangle(top - sk) + triangle(top - sq - sk)

    up_to_right_edge = pairs_up_to(options.right) if options.right >= 0 else sq * sk
    return up_to_right_edge - (pairs_up_to(-options.left - 1) if options.left >= 0 else 0)


# The sequence lengths of an `attn-varlen` shape.


def derive_lengths(given: Shape) -> Shape:
    """Fill in tokens, seqs, max and lengths: from `lengths`, or from tokens and seqs with either `max` or `cv`."""
    check_at_most("seqs", max(given.get("seqs", 1), given.get("lengths", "").count("/") + 1), MAX_SEQUENCES)
    check_at_most("cv", given.get("cv", 0), _MAX_CV)
    if "lengths" in given:
        if not re.fullmatch(r"\d{1,20}(/\d{1,20})*", given["lengths"]):
            raise ValueError(f"lengths={given['lengths']} is not a list of lengths: write it as 150/40/7")
        lengths = lengths_of(given)
    elif not {"tokens", "seqs"} <= given.keys():
        raise ValueError("give tokens and seqs, with max or cv if lengths vary; or give lengths=FILE")
    elif "cv" in given and "max" not in given:
        lengths = _log_normal_lengths(given["tokens"], given["seqs"], given["cv"])
    else:
        lengths = _lengths_with_max(given["tokens"], given["seqs"], given.get("max"))
    derived: Shape = {"tokens": sum(lengths), "seqs": len(lengths), "max": max(lengths)}
    check_at_most("tokens", derived["tokens"], _MAX_TOKENS)
    for name, value in derived.items():
        if given.get(name, value) != value:
            raise ValueError(f"{name}={given[name]} disagrees with the lengths, which give {value}: drop it")
    return given | derived | {"lengths": "/".join(map(str, lengths))}


def lengths_of(shape: Shape) -> list[int]:
    """Parse a shape's `lengths`, such as "150/0/70"."""
    return [int(length) for length in shape["lengths"].split("/")]


def _lengths_with_max(tokens: int, seqs: int, longest: int | None) -> list[int]:
    """Return one sequence of the longest length, and others that share the remaining tokens evenly."""
    longest = longest or cdiv(tokens, seqs)
    if not longest <= tokens <= longest * seqs:
        raise ValueError(f"{seqs} sequences of at most max={longest} cannot make tokens={tokens}: change one of them")
    return [longest, *_apportion(tokens - longest, [1.0] * (seqs - 1))]


def _log_normal_lengths(tokens: int, seqs: int, cv: float) -> list[int]:
    """Return log-normal lengths whose coefficient of variation is `cv`, or as near to it as `seqs` allows."""
    quantiles = [statistics.NormalDist().inv_cdf((index + 0.5) / seqs) for index in range(seqs)]
    low, high = 0.0, 40.0
    for _ in range(30):
        sigma = (low + high) / 2
        weights = [2 ** (sigma * quantile) for quantile in quantiles]
        mean = statistics.fmean(weights)
        too_narrow = statistics.fmean((weight / mean - 1) ** 2 for weight in weights) < cv**2
        low, high = (sigma, high) if too_narrow else (low, sigma)
    # Shuffle by the golden ratio, so that long and short sequences alternate as in a real batch.
    return _apportion(tokens, [weights[index] for index in sorted(range(seqs), key=lambda index: index * 0.618 % 1)])


def _apportion(tokens: int, weights: list[float]) -> list[int]:
    """Divide the tokens into whole numbers in proportion to the weights."""
    total = sum(weights)
    ends = [0, *(round(tokens * so_far / total) for so_far in itertools.accumulate(weights))]
    return [end - start for start, end in itertools.pairwise(ends)]


# The block layouts of an `attn-sparse` shape. As in Phi-3-small, a row lists its last `local` blocks and every
# `stride`-th column.

_PHI_3_SMALL = {"local": 16, "stride": 8}
# A generated pattern stands in for any layout whose density is within this of its own.
_DENSITY_TOLERANCE = 0.05
# With this many blocks, some pattern is that near to any density.
_BLOCKS_FOR_ANY_DENSITY = 64


def derive_pattern(given: Shape) -> Shape:
    """Fill in the density from a pattern, or a pattern from the density."""
    if (sk := given.get("sk", given.get("s"))) is None or "h" not in given:
        return given
    shape = {"blocks": cdiv(sk, given.get("block", 64)), "layouts": math.gcd(given["h"], 8)} | given
    check_at_most("h", shape["h"], _MAX_SPARSE_HEADS)
    check_at_most("layouts", shape["layouts"], _MAX_SPARSE_HEADS)
    if shape["blocks"] > (most := math.isqrt(_MAX_LAYOUT_ENTRIES // shape["layouts"])):
        raise ValueError(
            f"{shape['layouts']} layout(s) of {shape['blocks']:,} blocks are too large: "
            f"use at most {most:,} blocks, by a shorter sequence or a larger block"
        )
    if from_density := "density" in given and not given.keys() & _PHI_3_SMALL.keys():
        shape["stride"] = math.ceil(2 / max(given["density"], 0.01))
        shape["local"] = 1 + bisect.bisect_left(
            range(1, shape["blocks"]), given["density"], key=lambda local: _pattern_density(shape | {"local": local})
        )
    shape = _PHI_3_SMALL | shape
    found = _pattern_density(shape)
    if abs(given.get("density", found) - found) > _DENSITY_TOLERANCE:
        if from_density and "blocks" not in given and shape["blocks"] < _BLOCKS_FOR_ANY_DENSITY:
            # The density is that of a whole layout, of which a short sequence uses only the first rows.
            return derive_pattern(given | {"blocks": _BLOCKS_FOR_ANY_DENSITY})
        raise ValueError(
            f"density={given['density']} is far from the pattern's {found}: drop it, or change the pattern"
        )
    return shape | {"density": round(given.get("density", found), 2)}


def density(blocks: int, max_nnz: int) -> float:
    """Return the fraction of the causal blocks that the fullest layout lists. It needs only the CSR tensors' sizes."""
    return round(max_nnz / (blocks * (blocks + 1) // 2), 2)


def pattern_masks(shape: Shape) -> Tensor:
    """Return a shape's pattern as block masks, [layouts, blocks, blocks]."""
    blocks = torch.arange(shape["blocks"])
    return (blocks <= blocks[:, None]) & pattern_rows(shape, blocks)


def pattern_rows(shape: Shape, rows: Tensor) -> Tensor:
    """Return some rows of the block masks before the causal mask is applied, [layouts, rows, blocks]."""
    columns = torch.arange(shape["blocks"])
    strided = (columns + _shifts(shape) + 1) % shape["stride"] == 0
    return (columns > rows[:, None] - shape["local"]) | strided[:, None]


def pattern_counts(shape: Shape) -> Tensor:
    """Return how many blocks each row lists, [layouts, blocks], without making the masks."""
    causal, shifts = torch.arange(1, shape["blocks"] + 1), _shifts(shape)
    before_band = (causal - shape["local"]).clamp_min(0)
    return causal - before_band + (before_band + shifts) // shape["stride"] - shifts // shape["stride"]


def _shifts(shape: Shape) -> Tensor:
    """Return how far each layout's strided columns are shifted, [layouts, 1]."""
    return torch.arange(shape["layouts"])[:, None] * max(shape["stride"] // shape["layouts"], 1)


def to_csr(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Convert block masks to row offsets, and column indices that are padded with -1."""
    # A sum copies its input to int64, so it takes one layout at a time.
    offsets = torch.nn.functional.pad(torch.stack([mask.sum(1) for mask in masks]).cumsum(1), (1, 0))
    columns = torch.nn.utils.rnn.pad_sequence([mask.nonzero()[:, 1].int() for mask in masks], True, -1)
    return offsets.int(), columns


def _pattern_density(shape: Shape) -> float:
    return density(shape["blocks"], int(pattern_counts(shape).sum(1).max()))
