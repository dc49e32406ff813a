"""Random sequences of calls of each op. A sequence keeps its layout, apart from a key length that grows."""

import contextlib
import functools
import random

import torch

import tuner_kernels as tk
from tuner_kernels.runtime import dispatch

STEPS = 5


class Sequence:
    """Draws the same options for every step of a seed, and other values."""

    def __init__(self, seed, step, device):
        self.rng, self.seed, self.step, self.device = random.Random(seed), seed, step, device
        self.dtype, self.choice = self.rng.choice([torch.float16, torch.bfloat16]), self.rng.choice
        torch.manual_seed(seed * 1000 + step)

    def normal(self, *sizes, dtype=None):
        """It may be misaligned, padded, stored in another order, or have no stride of 1."""
        layout = self.choice(["plain"] * 6 + ["swapped"] * 3 + ["misaligned", "padded", "strided"])
        make = functools.partial(torch.randn, dtype=dtype or self.dtype, device=self.device)
        if layout == "swapped" and len(sizes) > 1:
            axes = (1, 2) if len(sizes) == 4 else (-2, -1)
            return make(sizes).transpose(*axes).contiguous().transpose(*axes)
        if layout == "misaligned":
            return make(torch.Size(sizes).numel() + 1)[1:].view(sizes)
        if layout == "padded":
            return make(*sizes[:-1], sizes[-1] + 3)[..., :-3]
        return make(*sizes, 2)[..., 0] if layout == "strided" and len(sizes) < 4 else make(sizes)

    def ints(self, values):
        return torch.tensor(values, dtype=self.choice([torch.int32, torch.int32, torch.int64]), device=self.device)

    def maybe(self, **options):
        return options if self.rng.random() < 0.35 else {}

    def length(self):
        # The steps cross a multiple of 16, where the window's clamp, the specialisation and the lookup all change.
        return self.choice([14, 30, 62]) + self.step

    def config(self, **others):
        loads = self.choice(["pointers", "tma", "tma", "descriptors"])
        return {"BLOCK_M": 16, "BLOCK_N": 16, "num_stages": 1, "num_warps": 4, "LOADS": loads, **others}

    def scores(self):
        return self.maybe(causal=True) | self.maybe(window_size=(32, 0)) | self.maybe(softcap=5, softmax_scale=1)


def gemm(s):
    m, n, k, batch = s.choice([1, 5, 16]), s.choice([16, 24]), s.choice([32, 40]), s.choice([(), (), (2,)])
    act = s.choice(["none", "relu", "swiglu"])
    width = n * (1 + (act == "swiglu"))
    options = s.maybe(bias=s.normal(width)) | s.maybe(residual=s.normal(*batch, m, n))
    options |= s.maybe(scale_a=s.normal(*batch, m, dtype=torch.float32))
    config = s.config(BLOCK_K=16, SUBTILE=1, SPLIT_K=s.choice([1, 2]), PERSISTENT=s.choice([0, 1]))
    operands = s.normal(*batch, m, k), s.normal(*s.choice([(), batch]), k, width)
    return tk.fused_gemm, operands, {"act": act, "config": config, **options}


def dense(s):
    b, sq, sk = s.choice([1, 2]), s.choice([1, 15]), s.length()
    tensors = s.normal(b, sq, 2, 16), s.normal(b, sk, 1, 16), s.normal(b, sk, 1, 16)
    return tk.flash_attn_func, tensors, {"config": s.config(), **s.scores(), **s.maybe(return_attn_probs=True)}


def varlen(s):
    offsets, tensors = s.ints([0, 3 + s.step, 20]), [s.normal(20, heads, 16) for heads in (2, 1, 1)]
    options = {"config": s.config(), **s.scores(), **s.maybe(return_attn_probs=True)}
    return tk.flash_attn_varlen_func, (*tensors, offsets, offsets, 17, 17 + s.step), options


def segment(s):
    offsets, tags = s.ints([0, 3 + s.step, 20]), s.ints([0] * 5 + [1] * 15)
    args = *(s.normal(20, heads, 16) for heads in (2, 1, 1)), tags, tags, offsets, offsets, 17
    return tk.segment_attention, args, {"mask": "upper", "config": s.config(), **s.maybe(return_lse=True)}


def decode(s):
    b, hkv, length, cache = s.choice([1, 2]), s.choice([1, 2]), s.length(), s.choice(["growing", "fixed", "paged"])
    options = {"config": s.config(), "num_splits": s.choice([1, 2]), **s.scores(), **s.maybe(return_softmax_lse=True)}
    sizes = {"growing": (b, length), "fixed": (b, 80), "paged": (5 * b, 16)}[cache]
    args = s.normal(b, 1, 2, 16), s.normal(*sizes, hkv, 16), s.normal(*sizes, hkv, 16)
    options["cache_seqlens"] = s.choice([length - 1, s.ints([length - 1] * b)])
    if cache == "paged":
        options["page_table"] = s.ints([list(range(row, 5 * b, b)) for row in range(b)])
    if s.choice([False, True]):
        options |= {"k": s.normal(b, 1, hkv, 16), "v": s.normal(b, 1, hkv, 16)}
        options |= s.maybe(rotary_cos=s.normal(80, 4), rotary_sin=s.normal(80, 4))
    return tk.flash_attn_with_kvcache, args, options


def server(s):
    """A paged batch as vLLM or SGLang passes it. SGLang's page table is a slice that widens."""
    lengths, keys = s.choice([[1, 1], [2, 1], [1, 20]]), s.length()
    q, caches = s.normal(sum(lengths), 2, 16), [s.normal(40, 4, 1, 16) for _ in range(2)]
    options = {"cu_seqlens_q": s.ints([0, lengths[0], sum(lengths)]), "max_seqlen_q": max(lengths), **s.scores()}
    options |= (
        s.maybe(sinks=s.normal(2)) | s.maybe(alibi_slopes=s.normal(2, 2).abs()) | s.maybe(return_softmax_lse=True)
    )
    if s.choice([False, True]):
        options["out"] = torch.zeros(q.shape, dtype=q.dtype, device=s.device)
    if s.seed % 3 == 2:
        caches, descale = [x.to(torch.float8_e4m3fn) for x in caches], torch.rand((), device=s.device) + 0.5
        options |= dict.fromkeys(("k_descale", "v_descale"), descale.expand(2, 1))
    table, used = torch.arange(40, dtype=torch.int32, device=s.device).view(2, 20), s.ints([keys, keys - 3])
    if s.seed % 2:
        options |= {"page_table": table[:, : -(-keys // 4)], "cache_seqlens": used}
        return tk.flash_attn_with_kvcache, (q, *caches), options
    return (
        tk.flash_attn_varlen_func,
        (q, *caches),
        options | {"block_table": table, "seqused_k": used, "max_seqlen_k": keys},
    )


def sparse(s):
    total, caches = s.length(), [torch.randn(1, 1, 96, 16, dtype=s.dtype, device=s.device) for _ in range(2)]
    qkv = [s.normal(1, 1, width) for width in (32, 16, 16)] if s.seed % 2 else (s.normal(1, 1, 64), None, None)
    args = *qkv, *caches, s.ints([[0, 1, 3, 5]]), s.ints([[0, 0, 1, 0, 2]]), s.ints([total])
    options = {"total_sequence_length": total, "sparse_block_size": 32, "config": s.config(SPLITS=s.choice([1, 2]))}
    return tk.sparse_attention, args, options | s.maybe(rotary_cos=s.normal(96, 4), rotary_sin=s.normal(96, 4))


def grouped(s):
    args = s.normal(9, 32), s.normal(2, 32, 16), s.ints([s.step, 9])
    return tk.grouped_gemm, args, {"config": s.config(BLOCK_K=32)}


def moe(s):
    weights, options = [s.normal(2, 32, 144), s.normal(2, 144, 16)], {}
    if s.seed % 2 == 0:
        weights = [each.to(torch.float8_e4m3fn) for each in weights]
        sizes = s.choice([((2, 1, 2), (2, 2, 1)), ((2, 32), (2,))])
        scales = (torch.rand(each, device=s.device) / 10 for each in sizes)
        options = dict(zip(("scale_gate_up", "scale_down"), scales, strict=True))
    routing = s.normal(2, 2), s.ints([[0, s.step % 2], [-1, 1]])
    config = s.config(BLOCK_K=128, DOWN_BLOCK_N=128, DOWN_BLOCK_K=32, GATHER=s.choice([0, 1]))
    return tk.fused_moe, (s.normal(2, 144), *weights, *routing), options | {"config": config}


OPS = {make.__name__: make for make in (gemm, dense, varlen, segment, decode, server, sparse, grouped, moe)}


def call(name, seed, step, device):
    """Returns the op, its arguments and its keyword arguments."""
    return OPS[name](Sequence(seed, step, device))


@contextlib.contextmanager
def ordinary_calls():
    """Yields a list that gets an entry whenever the body of a public op runs, traced or not."""
    seen, serialize = [], dispatch.serialize_config
    dispatch.serialize_config = lambda config: seen.append(config) or serialize(config)
    try:
        yield seen
    finally:
        dispatch.serialize_config = serialize
