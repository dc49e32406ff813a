"""Launchers of the kernels that append to a KV cache and apply rotary embedding. They have no knobs."""

from typing import Any

from torch import Tensor

from tuner_kernels.attention.inputs import KVCache, Positions, Rotary
from tuner_kernels.attention.kernels.cache import append_kernel, rotate_kernel
from tuner_kernels.attention.launch_arguments import descale_strides
from tuner_kernels.attention.shapes import head_blocks
from tuner_kernels.backends import nvidia
from tuner_kernels.common.operands import BSHD, THD, Operand, cdiv, launcher

_TOKENS_PER_PROGRAM = 16


def append(
    cache: KVCache,
    k: Tensor,
    v: Tensor,
    start: Positions,
    ends: Tensor | None,
    rotary: Rotary | None,
    rotary_start: Positions,
    cu: Tensor | None = None,
    descales: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    """Write k and v [b, s, hkv, d] into the cache from slot `start` on, with k rotated from `rotary_start` on.

    Tokens that fall outside the cache, or from slot `ends` on, are dropped. With `cu`, k and v are packed as
    [tokens, hkv, d]. An fp8 cache stores 16-bit k and v divided by their `descales`.
    """
    (heads, d), dv, axes = k.shape[-2:], v.shape[-1], BSHD if cu is None else THD
    programs, extent = _tiles(k, cu)
    cos, sin, interleaved = rotary or (None, None, False)
    rotary_length, pairs = (0, 0) if cos is None else cos.shape
    block_d, block_dv = head_blocks(d, dv)
    new_k, new_v, k_cache, v_cache = Operand(k, axes), Operand(v, axes), Operand(cache.k, BSHD), Operand(cache.v, BSHD)
    launcher(append_kernel, programs, k.device)(
        K=new_k.tensor,
        k_strides=new_k.strides,
        V=new_v.tensor,
        v_strides=new_v.strides,
        KCache=k_cache.tensor,
        kc_strides=k_cache.strides,
        VCache=v_cache.tensor,
        vc_strides=v_cache.strides,
        Starts=start.table,
        offset=start.offset,
        Ends=ends,
        Rows=cache.rows,
        Pages=cache.pages,
        pages_stride=cache.pages_stride,
        capacity=cache.capacity,
        Cos=cos,
        Sin=sin,
        RotaryStarts=rotary_start.table,
        rotary_offset=rotary_start.offset,
        rotary_length=rotary_length,
        KDescale=descales[0],
        VDescale=descales[1],
        descale_strides=descale_strides(None, *descales),
        **extent,
        heads=heads,
        D=d,
        DV=dv,
        BLOCK_D=block_d,
        BLOCK_DV=block_dv,
        PAGE=cache.page_size,
        ROTARY_DIM=2 * pairs,
        INTERLEAVED=interleaved,
        BLOCK_T=_TOKENS_PER_PROGRAM,
        SM=nvidia.target_capability() if k.dtype != cache.k.dtype else 0,
    )


def rotate(x: Tensor, rotary: Rotary, start: Positions, step: int, cu: Tensor | None = None) -> Tensor:
    """Return a copy of x [b, s, h, d] with token t rotated to position start + step * t. With `cu`, x is packed."""
    (heads, d), (rotary_length, pairs), axes = x.shape[-2:], rotary.cos.shape, BSHD if cu is None else THD
    out, (programs, extent) = x.new_empty(x.shape), _tiles(x, cu)
    source, target = Operand(x, axes), Operand(out, axes)
    launcher(rotate_kernel, programs, x.device)(
        X=source.tensor,
        x_strides=source.strides,
        Out=target.tensor,
        o_strides=target.strides,
        Cos=rotary.cos,
        Sin=rotary.sin,
        Starts=start.table,
        offset=start.offset,
        rotary_length=rotary_length,
        step=step,
        **extent,
        heads=heads,
        D=d,
        BLOCK_D=head_blocks(d, d)[0],
        ROTARY_DIM=2 * pairs,
        INTERLEAVED=rotary.interleaved,
        BLOCK_T=_TOKENS_PER_PROGRAM,
    )
    return out


def _tiles(x: Tensor, cu: Tensor | None) -> tuple[int, dict[str, Any]]:
    """Return how many programs cover x's tokens and heads, and the kernel arguments that locate its sequences."""
    tokens, heads = x.shape[-3:-1]
    if cu is None:
        return len(x) * heads * cdiv(tokens, _TOKENS_PER_PROGRAM), {"Cu": None, "seqs": None, "tokens": tokens}
    seqs = len(cu) - 1
    return heads * (tokens // _TOKENS_PER_PROGRAM + seqs), {"Cu": cu, "seqs": seqs, "tokens": None}
