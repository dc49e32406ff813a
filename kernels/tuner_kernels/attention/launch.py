"""Launches the attention kernels with a given config. `dense`, `varlen`, `decode` and `sparse` are templates' launches.

A launcher that is given `out` fills it instead of a new tensor. It must be contiguous.
"""

from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import warp_specialized
from tuner_kernels.attention.cache import append, rotate
from tuner_kernels.attention.inputs import (
    KVCache,
    Layouts,
    PackedQueries,
    Packing,
    Partials,
    Positions,
    Rotary,
    ScoreOptions,
    Tags,
)
from tuner_kernels.attention.kernels.decode import combine_kernel, decode_attention_kernel, packed_combine_kernel
from tuner_kernels.attention.kernels.prefill import (
    dense_attention_kernel,
    varlen_attention_kernel,
    zero_unused_rows_kernel,
)
from tuner_kernels.attention.kernels.segment import segment_attention_kernel, tag_summary_kernel
from tuner_kernels.attention.kernels.sparse import sparse_attention_kernel
from tuner_kernels.attention.launch_arguments import make_scale_positive, per_head_arguments, score_arguments
from tuner_kernels.attention.shapes import head_blocks
from tuner_kernels.backends import nvidia
from tuner_kernels.common.operands import BSHD, THD, Operand, cdiv, launcher, load_style
from tuner_kernels.template import Config

MAX_SPLITS = 256

# The dense kernel runs as many heads at the same time as have keys and values that fit in this much L2 cache.
L2_BYTES = 16 * 2**20
_COMBINE_BLOCK_DV = 64
_ZEROED_ROWS = 64


def dense(
    config: Config,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: ScoreOptions,
    lse: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return attention [b, sq, h, dv] of q [b, sq, h, d] over k and v [b, sk, hkv, _], and fill `lse` [b, h, sq]."""
    (b, sq, h, d), (_, sk, hkv, dv) = q.shape, v.shape
    out = q.new_empty((b, sq, h, dv)) if out is None else out
    q, options = make_scale_positive(q, options)
    output, (block_d, block_dv) = Operand(out, BSHD), head_blocks(d, dv)
    qkv = Operand(q, BSHD), Operand(k, BSHD), Operand(v, BSHD)
    if warp_specialized.can_run(config, *qkv, output) and not options.has_tensors:
        warp_specialized.launch(config, *qkv, output, lse, None, score_arguments(options, sq, sk))
        return out
    args = _config_and_qkv(warp_specialized.portable_config(config), *qkv, block_d, block_dv, output)
    loads, block_m = args["LOADS"], args["BLOCK_M"]
    kv_heads_in_l2 = max(L2_BYTES // (sk * (d + dv) * k.element_size()), 1)
    launcher(dense_attention_kernel, b * h * cdiv(sq, block_m), q.device, loads)(
        **args,
        **score_arguments(options, sq, sk),
        **per_head_arguments(options),
        Out=output.argument(loads, block_m, block_dv),
        o_strides=output.strides,
        Lse=lse,
        batch=b,
        heads=h,
        group=h // hkv,
        sq=sq,
        sk=sk,
        heads_in_l2=min(kv_heads_in_l2 * (h // hkv), b * h),
        D=d,
        DV=dv,
        BLOCK_D=block_d,
        BLOCK_DV=block_dv,
    )
    return out


def varlen(
    config: Config,
    q: Tensor,
    cache: KVCache,
    packing: Packing,
    tags: Tags | None,
    options: ScoreOptions,
    lse: Tensor | None = None,
    out: Tensor | None = None,
    decoded: int | None = None,
) -> Tensor:
    """Return attention [tokens, h, dv] of packed q [tokens, h, d]. `lse` is [h, tokens], or with tags [tokens, h].

    With a paged cache, sequences of up to `decoded` queries are skipped.
    """
    (tokens, h, d), (hkv, dv), seqs = q.shape, cache.v.shape[-2:], len(packing.cu_q) - 1
    out = q.new_empty((tokens, h, dv)) if out is None else out
    q, options = make_scale_positive(q, options)
    output, kv_axes, (block_d, block_dv) = Operand(out, THD), BSHD if cache.page_size else THD, head_blocks(d, dv)
    qkv = Operand(q, THD), Operand(cache.k, kv_axes), Operand(cache.v, kv_axes)
    plain = tags is None and not cache.page_size and not options.has_tensors
    if plain and warp_specialized.can_run(config, *qkv, output):
        warp_specialized.launch(config, *qkv, output, lse, packing, score_arguments(options, tokens, len(cache.k)))
        return out
    config = warp_specialized.portable_config(config)
    args = _config_and_qkv(config | {"LOADS": _cache_load_style(config, cache)}, *qkv, block_d, block_dv, output)
    args.update(
        Out=output.tensor,
        o_strides=output.strides,
        Lse=lse,
        CuQ=packing.cu_q,
        UsedQ=packing.used_q,
        CuK=packing.cu_k,
        UsedK=packing.used_k,
        seqs=seqs,
        heads=h,
        group=h // hkv,
        D=d,
        DV=dv,
        BLOCK_D=block_d,
        BLOCK_DV=block_dv,
    )
    programs = (tokens // args["BLOCK_M"] + seqs) * h
    if tags is None:
        max_keys = cache.capacity if cache.page_size else len(cache.k)
        launcher(varlen_attention_kernel, programs, q.device, args["LOADS"])(
            **args,
            **score_arguments(options, tokens, max_keys),
            **per_head_arguments(options),
            Pages=cache.pages,
            pages_stride=cache.pages_stride,
            capacity=max_keys if cache.page_size and packing.used_k is not None else None,
            decoded=decoded,
            tokens=tokens,
            PAGE=cache.page_size,
        )
        return out
    summary = tag_summary(tags.k, packing.cu_k, seqs, args["BLOCK_N"])
    launcher(segment_attention_kernel, programs, q.device, args["LOADS"])(
        **args, QTags=tags.q, KTags=tags.k, Summary=summary, scale=options.scale, softcap=None, UPPER=tags.upper
    )
    return out


def decode(
    config: Config,
    q: Tensor,
    cache: KVCache,
    lengths: Positions,
    leftpad: Tensor | None,
    options: ScoreOptions,
    lse: Tensor | None = None,
    out: Tensor | None = None,
    partials: Partials | None = None,
    packed: PackedQueries | None = None,
) -> Tensor:
    """Return attention [b, sq, h, dv] of q [b, sq, h, d] over the first `lengths` slots of each sequence's cache.

    If `partials` is given, it receives each split's results, and its size overrides the config's SPLITS.
    With `packed`, q and the output are [tokens, h, _], and `lse` is [h, tokens].
    """
    (h, d), (hkv, dv) = q.shape[-2:], cache.v.shape[-2:]
    b, sq = (len(packed.cu) - 1, packed.tile_tokens) if packed else q.shape[:2]
    out = q.new_empty((*q.shape[:-1], dv)) if out is None else out
    q, options = make_scale_positive(q, options)
    query, k, v = Operand(q, THD if packed else BSHD), Operand(cache.k, BSHD), Operand(cache.v, BSHD)
    block_d, block_dv = head_blocks(d, dv)
    loads = load_style(_cache_load_style(config, cache, leftpad), k, v)
    knobs: Config = config | {"LOADS": loads}
    splits, packed_heads = knobs.pop("SPLITS"), h // hkv if knobs.pop("PACK") else 1
    splits = min(splits, packed.max_splits) if packed and packed.max_splits > 0 else splits
    skip_longer = bool(packed and packed.skip_longer)
    if partials is None and splits > 1:
        # Beside prefills, room for every token would be mostly unused.
        batch_and_tokens = (1, b * sq if skip_longer else len(q)) if packed else (b, sq)
        partials = new_partials(q, splits, *batch_and_tokens, h, dv)
    splits = len(partials.out) if partials else 1
    # Packed queries get a batch index for each block of sq rows, and one for each sequence that may start inside one.
    row_blocks = cdiv(len(q), sq) if packed and not skip_longer else 0
    batch_indices = row_blocks if row_blocks and sq == 1 else row_blocks + b
    programs = batch_indices * splits * h // packed_heads * cdiv(sq * packed_heads, knobs["BLOCK_M"])
    launcher(decode_attention_kernel, programs, q.device, loads)(
        **knobs,
        **score_arguments(options, q.shape[-3], cache.capacity),
        **per_head_arguments(options),
        Q=query.tensor,
        q_strides=query.strides,
        K=k.argument(loads, knobs["BLOCK_N"], block_d),
        k_strides=k.strides,
        V=v.argument(loads, knobs["BLOCK_N"], block_dv),
        v_strides=v.strides,
        Out=partials.out if partials else out,
        Lse=partials.lse if partials else lse,
        CuQ=packed.cu if packed else None,
        UsedQ=packed.used if packed else None,
        out_rows=(partials.out if partials else out).shape[-3] if packed else None,
        row_blocks=row_blocks if packed else None,
        Lengths=lengths.table,
        Rows=cache.rows,
        Leftpad=leftpad,
        Pages=cache.pages,
        pages_stride=cache.pages_stride,
        length_offset=lengths.offset,
        capacity=cache.capacity,
        batch=b,
        sq=sq,
        heads=h,
        group=h // hkv,
        packed_heads=packed_heads,
        splits=splits,
        D=d,
        DV=dv,
        BLOCK_D=block_d,
        BLOCK_DV=block_dv,
        PAGE=cache.page_size,
        SM=nvidia.target_capability() if partials else 0,
        Q_ROW_AXIS=_query_row_axis(q, sq, packed_heads, loads),
        SKIP_LONGER=skip_longer,
        OUT_BY_SEQUENCE=skip_longer and partials is not None,
    )
    if partials:
        _combine(partials, out, lse, packed)
    return out


def sparse(
    config: Config,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: KVCache,
    layouts: Layouts,
    lengths: Tensor,
    prompt: bool,
    rotary: Rotary | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Append k and v [b, sq, hkv, d] to the cache, then attend with q [b, sq, h, d]. Return the output and caches."""
    (b, sq, h, d), hkv = q.shape, k.shape[2]
    if layouts.block % config["BLOCK_M"] or layouts.block % config["BLOCK_N"]:
        raise ValueError(f"config's BLOCK_M and BLOCK_N must divide the sparse block size, {layouts.block}")
    start = Positions(None) if prompt else Positions(lengths, -sq)
    append(cache, k, v, start, ends=lengths, rotary=rotary, rotary_start=start)
    q, options = make_scale_positive(rotate(q, rotary, start, step=1) if rotary else q, ScoreOptions(scale, right=0))
    out, block_d = q.new_empty((b, sq, h, d)), head_blocks(d, d)[0]
    args = _config_and_qkv(config, Operand(q, BSHD), Operand(cache.k, BSHD), Operand(cache.v, BSHD), block_d, block_d)
    splits, block_m = args.pop("SPLITS"), args["BLOCK_M"]
    partials = new_partials(q, splits, b, sq, h, d) if splits > 1 else None
    # Tiles are aligned to positions, so new tokens after a past can touch one tile more.
    tiles = cdiv(sq if prompt else sq + block_m - 1, block_m)
    launcher(sparse_attention_kernel, b * h * tiles * splits, q.device, args["LOADS"])(
        **args,
        **score_arguments(options, sq, cache.capacity),
        Out=partials.out if partials else out,
        Lse=partials.lse if partials else None,
        Lengths=lengths,
        Offsets=layouts.offsets,
        Columns=layouts.columns,
        layouts=len(layouts.offsets),
        blocks=layouts.offsets.shape[1] - 1,
        max_nnz=layouts.columns.shape[1],
        capacity=cache.capacity,
        batch=b,
        sq=sq,
        heads=h,
        group=h // hkv,
        tiles=tiles,
        splits=splits,
        D=d,
        BLOCK_D=block_d,
        SPARSE_BLOCK=layouts.block,
        PROMPT=prompt,
    )
    if partials:
        _combine(partials, out, lse=None)
    return out, cache.k, cache.v


def tag_summary(tags: Tensor, cu: Tensor | None, seqs: int, rows: int) -> Tensor:
    """Launch the kernel that summarises the tags in each tile of this many rows, and return its result."""
    tiles = len(tags) // rows + seqs
    summary = tags.new_empty((tiles, 3), dtype=torch.int64)
    launcher(tag_summary_kernel, tiles, tags.device)(
        Tags=tags, Summary=summary, Cu=cu, seqs=seqs, BLOCK_N=rows, num_warps=1
    )
    return summary


def zero_unused_rows(out: Tensor, lse: Tensor | None, cu: Tensor, used: Tensor | None, token_axis: int = 1) -> None:
    """Fill the rows of `out` [tokens, h, dv] that no sequence uses with zeros, and those of `lse` with -inf."""
    tokens, h, dv = out.shape
    launcher(zero_unused_rows_kernel, cdiv(tokens, _ZEROED_ROWS), out.device)(
        Out=out,
        Lse=lse,
        lse_token_stride=0 if lse is None else lse.stride(token_axis),
        lse_head_stride=0 if lse is None else lse.stride(1 - token_axis),
        Cu=cu,
        Used=used,
        tokens=tokens,
        seqs=len(cu) - 1,
        heads=h,
        DV=dv,
        BLOCK_DV=head_blocks(dv, dv)[0],
        BLOCK_T=_ZEROED_ROWS,
    )


def new_partials(q: Tensor, splits: int, b: int, sq: int, h: int, dv: int) -> Partials:
    """Allocate the fp32 results of each split of the keys, on q's device."""
    return Partials(
        out=q.new_empty((splits, b, sq, h, dv), dtype=torch.float32),
        lse=q.new_empty((splits, b, h, sq), dtype=torch.float32),
    )


def _combine(partials: Partials, out: Tensor, lse: Tensor | None, packed: PackedQueries | None = None) -> None:
    """Launch the kernel that merges the splits' results into `out` and `lse`."""
    splits, b, sq, h, dv = partials.out.shape
    if packed:
        kernel, rows = packed_combine_kernel, (len(packed.cu) - 1) * h
        where = {"CuQ": packed.cu, "UsedQ": packed.used, "partial_rows": sq, "tokens": len(out)}
        where |= {"sq": packed.tile_tokens, "SKIP_LONGER": packed.skip_longer}
    else:
        kernel, rows = combine_kernel, b * sq * h
        where = {"rows": rows, "tokens": sq}
    sm = nvidia.target_capability()
    launcher(kernel, rows * cdiv(dv, _COMBINE_BLOCK_DV), out.device)(
        PartialOut=partials.out,
        PartialLse=partials.lse,
        Out=out,
        Lse=lse,
        splits=splits,
        **where,
        heads=h,
        DV=dv,
        # Only three sizes, so that three binaries serve every split count.
        BLOCK_SPLITS=16 if splits <= 16 else 64 if splits <= 64 else MAX_SPLITS,
        BLOCK_DV=_COMBINE_BLOCK_DV,
        SM=sm,
        **nvidia.pdl_options(sm),
    )


def _config_and_qkv(
    config: Config, q: Operand, k: Operand, v: Operand, block_d: int, block_dv: int, *others: Operand
) -> dict[str, Any]:
    """Return kernel arguments: the config, with a load style that all the operands allow, and q, k and v."""
    loads = load_style(config["LOADS"], q, k, v, *others)
    return {
        **config,
        "LOADS": loads,
        "Q": q.argument(loads, config["BLOCK_M"], block_d),
        "q_strides": q.strides,
        "K": k.argument(loads, config["BLOCK_N"], block_d),
        "k_strides": k.strides,
        "V": v.argument(loads, config["BLOCK_N"], block_dv),
        "v_strides": v.strides,
    }


def _cache_load_style(config: Config, cache: KVCache, leftpad: Tensor | None = None) -> str:
    """Return the config's load style, or pointers for a paged cache that descriptors cannot read."""
    if not cache.page_size:
        return config["LOADS"]
    # Each key tile gets its own descriptor, so it must lie within one page.
    if config["LOADS"] != "descriptors" or cache.page_size % config["BLOCK_N"] or leftpad is not None:
        return "pointers"
    # For NVIDIA, Triton 3.6 fails to pipeline a loop that makes descriptors.
    return "pointers" if config["num_stages"] > 1 and nvidia.target_capability() else "descriptors"


def _query_row_axis(q: Tensor, sq: int, packed_heads: int, loads: str) -> int:
    """Return the axis that a descriptor reads a decode tile's queries along: 1 for heads, 2 for tokens, or 0."""
    if loads != "descriptors" or (packed_heads > 1 and sq > 1) or q.stride(-1) != 1:
        return 0
    batch, token, head, column = (0, 1, 2, 3) if q.dim() == 4 else (None, 0, 1, 2)
    axis, axes = (1, (batch, token, head, column)) if packed_heads > 1 else (2, (batch, head, token, column))
    return axis if load_style(loads, Operand(q, axes)) == loads else 0
