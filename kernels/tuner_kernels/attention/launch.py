"""Launchers of the attention kernels: all that a template's version depends on."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner_kernels.attention import splits
from tuner_kernels.attention.cache import Cache, Rotary, Start, append, rotated
from tuner_kernels.attention.scoring import Scoring, kernel_arguments, positive_scale
from tuner_kernels.backends import ptx
from tuner_kernels.common.operands import BSHD, THD, Operand, cdiv, head_blocks, load_style, start
from tuner_kernels.jit.decode import decode_attention_kernel
from tuner_kernels.jit.dense import dense_attention_kernel
from tuner_kernels.jit.segment import segment_attention_kernel, tag_summary_kernel
from tuner_kernels.jit.sparse import sparse_attention_kernel
from tuner_kernels.jit.varlen import varlen_attention_kernel
from tuner_kernels.template import Config

# Heads run together while their keys and values fit this much cache.
_CACHE_BYTES = 16 * 2**20


class Packing(NamedTuple):
    """Where packed sequences start, and how much of each is used, if not all."""

    cu_q: Tensor
    used_q: Tensor | None
    cu_k: Tensor | None
    used_k: Tensor | None


class Tags(NamedTuple):
    q: Tensor
    k: Tensor
    upper: bool


class Layouts(NamedTuple):
    """Block masks in CSR form."""

    offsets: Tensor  # [layouts, blocks + 1]
    columns: Tensor  # [layouts, most listed]
    block: int


def dense(config: Config, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, lse: Tensor | None = None) -> Tensor:
    """q [b, sq, h, d], k [b, sk, hkv, d] and v [b, sk, hkv, dv] give [b, sq, h, dv], and fill `lse` [b, h, sq]."""
    (b, sq, h, d), (_, sk, hkv, dv) = q.shape, v.shape
    out = q.new_empty((b, sq, h, dv))
    q, scoring = positive_scale(q, scoring)
    outputs = Operand(out, BSHD)
    knobs, inputs = _tiled(config, Operand(q, BSHD), Operand(k, BSHD), Operand(v, BSHD), outputs)
    wide, v_wide = head_blocks(d, dv)
    together = min(max(_CACHE_BYTES // (sk * (d + dv) * k.element_size()), 1) * (h // hkv), b * h)
    start(dense_attention_kernel, b * h * cdiv(sq, knobs["BLOCK_M"]), q.device, knobs["LOADS"])(
        *inputs, *outputs.tiled(knobs["LOADS"], knobs["BLOCK_M"], v_wide), lse, b, h, h // hkv, sq, sk, together,
        *kernel_arguments(scoring, sq, sk), d, dv, wide, v_wide, **knobs,
    )  # fmt: skip
    return out


def varlen(
    config: Config, q: Tensor, cache: Cache, packing: Packing, tags: Tags | None, scoring: Scoring,
    lse: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """q [tokens, h, d] gives [tokens, h, dv]. `lse` is [h, tokens], or with tags [tokens, h]."""
    (tokens, h, d), (hkv, dv), seqs = q.shape, cache.v.shape[-2:], len(packing.cu_q) - 1
    out = q.new_empty((tokens, h, dv))
    q, scoring = positive_scale(q, scoring)
    outputs, axes = Operand(out, THD), BSHD if cache.page else THD
    config = config | {"LOADS": _cache_load_style(config, cache)}
    knobs, inputs = _tiled(config, Operand(q, THD), Operand(cache.k, axes), Operand(cache.v, axes), outputs)
    programs, widths = (tokens // knobs["BLOCK_M"] + seqs) * h, (d, dv, *head_blocks(d, dv))
    common = (*inputs, *outputs.pointers(), lse, *packing)
    if tags is None:
        keys = cache.capacity if cache.page else len(cache.k)
        start(varlen_attention_kernel, programs, q.device, knobs["LOADS"])(
            *common, *cache.page_arguments, tokens, seqs, h, h // hkv, *kernel_arguments(scoring, tokens, keys),
            *widths, cache.page, **knobs,
        )  # fmt: skip
        return out
    key_tiles = len(cache.k) // knobs["BLOCK_N"] + seqs
    summary = q.new_empty((key_tiles, 3), dtype=torch.int64)
    start(tag_summary_kernel, key_tiles, q.device)(tags.k, summary, packing.cu_k, seqs, knobs["BLOCK_N"], num_warps=1)
    start(segment_attention_kernel, programs, q.device, knobs["LOADS"])(
        *common, tags.q, tags.k, summary, seqs, h, h // hkv, scoring.scale, None, *widths, tags.upper, **knobs
    )
    return out


def decode(
    config: Config, q: Tensor, cache: Cache, lengths: Start, leftpad: Tensor | None, scoring: Scoring,
    lse: Tensor | None = None, parts: splits.Parts | None = None,
) -> Tensor:  # fmt: skip
    """q [b, sq, h, d] over each sequence's first `lengths` slots gives [b, sq, h, dv]. `parts` fixes the splits."""
    (b, sq, h, d), (hkv, dv) = q.shape, cache.v.shape[-2:]
    out = q.new_empty((b, sq, h, dv))
    q, scoring = positive_scale(q, scoring)
    k, v, (wide, v_wide) = Operand(cache.k, BSHD), Operand(cache.v, BSHD), head_blocks(d, dv)
    knobs: Config = config | {"LOADS": load_style(_cache_load_style(config, cache, leftpad), k, v)}
    count, packed = splits.checked(knobs.pop("SPLITS")), h // hkv if knobs.pop("PACK") else 1
    parts = parts or (splits.parts_for(q, dv, count) if count > 1 else None)
    count, loads, n = len(parts.out) if parts else 1, knobs["LOADS"], knobs["BLOCK_N"]
    start(decode_attention_kernel, b * count * h // packed * cdiv(sq * packed, knobs["BLOCK_M"]), q.device, loads)(
        *Operand(q, BSHD).pointers(), *k.tiled(loads, n, wide), *v.tiled(loads, n, v_wide), *(parts or (out, lse)),
        lengths.table, cache.rows, leftpad, *cache.page_arguments, lengths.offset, cache.capacity,
        b, sq, h, h // hkv, packed, count, *kernel_arguments(scoring, sq, cache.capacity),
        d, dv, wide, v_wide, cache.page, ptx.capability() if parts else 0, _query_row_axis(q, packed, loads), **knobs,
    )  # fmt: skip
    if parts:
        splits.combine(parts, out, lse)
    return out


def sparse(
    config: Config, q: Tensor, k: Tensor, v: Tensor, cache: Cache, layouts: Layouts, lengths: Tensor, prompt: bool,
    rotary: Rotary | None, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Appends k and v [b, sq, hkv, d], then attends with q [b, sq, h, d]. Returns the output and the caches."""
    (b, sq, h, d), hkv = q.shape, k.shape[2]
    if layouts.block % config["BLOCK_M"] or layouts.block % config["BLOCK_N"]:
        raise ValueError(f"config's BLOCK_M and BLOCK_N must divide the sparse block size, {layouts.block}")
    first = Start(None) if prompt else Start(lengths, -sq)
    append(cache, k, v, first, lengths, rotary, first)
    q, scoring = positive_scale(rotated(q, rotary, first, 1) if rotary else q, Scoring(scale, right=0))
    out = q.new_empty((b, sq, h, d))
    knobs, inputs = _tiled(config, Operand(q, BSHD), Operand(cache.k, BSHD), Operand(cache.v, BSHD))
    count, m = splits.checked(knobs.pop("SPLITS")), knobs["BLOCK_M"]
    parts = splits.parts_for(q, d, count) if count > 1 else None
    tiles = cdiv(sq if prompt else sq + m - 1, m)
    start(sparse_attention_kernel, b * h * tiles * count, q.device, knobs["LOADS"])(
        *inputs, *(parts or (out, None)), lengths, layouts.offsets, layouts.columns,
        len(layouts.offsets), layouts.offsets.shape[1] - 1, layouts.columns.shape[1], cache.capacity,
        b, sq, h, h // hkv, tiles, count, *kernel_arguments(scoring, sq, cache.capacity),
        d, head_blocks(d, d)[0], layouts.block, prompt, **knobs,
    )  # fmt: skip
    if parts:
        splits.combine(parts, out, None)
    return out, cache.k, cache.v


def _cache_load_style(config: Config, cache: Cache, leftpad: Tensor | None = None) -> str:
    """Return the config's load style, or pointers for a paged cache where a key tile could span two pages."""
    within_pages = config["LOADS"] == "descriptors" and cache.page % config["BLOCK_N"] == 0 and leftpad is None
    return config["LOADS"] if within_pages or not cache.page else "pointers"


def _query_row_axis(q: Tensor, packed: int, loads: str) -> int:
    """Return the axis that a descriptor reads a decode tile's queries along: 1 for heads, 2 for tokens, or 0."""
    if loads != "descriptors" or (packed > 1 and q.shape[1] > 1) or q.stride(-1) != 1:
        return 0
    axis, axes = (1, (0, 1, 2, 3)) if packed > 1 else (2, BSHD)
    return axis if load_style(loads, Operand(q, axes)) == loads else 0


def _tiled(config: Config, q: Operand, k: Operand, v: Operand, *others: Operand) -> tuple[Config, tuple[Any, ...]]:
    """The config with a load style that the tensors allow, and the kernel's arguments for q, k and v."""
    loads, m, n = load_style(config["LOADS"], q, k, v, *others), config["BLOCK_M"], config["BLOCK_N"]
    wide, v_wide = head_blocks(k.layout.sizes[3], v.layout.sizes[3])
    return config | {"LOADS": loads}, (*q.tiled(loads, m, wide), *k.tiled(loads, n, wide), *v.tiled(loads, n, v_wide))
