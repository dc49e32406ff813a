"""Launchers of the kernels that append to a KV cache and apply rotary embedding. They have no knobs."""

from torch import Tensor

from tuner_kernels.attention.inputs import KVCache, Positions, Rotary
from tuner_kernels.attention.kernels.cache import append_kernel, rotate_kernel
from tuner_kernels.attention.shapes import head_blocks
from tuner_kernels.common.operands import BSHD, Operand, cdiv, launcher

_TOKENS_PER_PROGRAM = 16


def append(
    cache: KVCache,
    k: Tensor,
    v: Tensor,
    start: Positions,
    ends: Tensor | None,
    rotary: Rotary | None,
    rotary_start: Positions,
) -> None:
    """Write k and v [b, s, hkv, d] into the cache from slot `start` on, with k rotated from `rotary_start` on.

    Tokens that fall outside the cache, or from slot `ends` on, are dropped.
    """
    (b, tokens, heads, d), dv = k.shape, v.shape[-1]
    cos, sin, interleaved = rotary or (None, None, False)
    rotary_length, pairs = (0, 0) if cos is None else cos.shape
    block_d, block_dv = head_blocks(d, dv)
    new_k, new_v, k_cache, v_cache = Operand(k, BSHD), Operand(v, BSHD), Operand(cache.k, BSHD), Operand(cache.v, BSHD)
    launcher(append_kernel, b * heads * cdiv(tokens, _TOKENS_PER_PROGRAM), k.device)(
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
        tokens=tokens,
        heads=heads,
        D=d,
        DV=dv,
        BLOCK_D=block_d,
        BLOCK_DV=block_dv,
        PAGE=cache.page_size,
        ROTARY_DIM=2 * pairs,
        INTERLEAVED=interleaved,
        BLOCK_T=_TOKENS_PER_PROGRAM,
    )


def rotate(x: Tensor, rotary: Rotary, start: Positions, step: int) -> Tensor:
    """Return a copy of x [b, s, h, d] with token t rotated to position start + step * t."""
    (b, tokens, heads, d), (rotary_length, pairs) = x.shape, rotary.cos.shape
    out = x.new_empty(x.shape)
    source, target = Operand(x, BSHD), Operand(out, BSHD)
    launcher(rotate_kernel, b * heads * cdiv(tokens, _TOKENS_PER_PROGRAM), x.device)(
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
        tokens=tokens,
        heads=heads,
        D=d,
        BLOCK_D=head_blocks(d, d)[0],
        ROTARY_DIM=2 * pairs,
        INTERLEAVED=rotary.interleaved,
        BLOCK_T=_TOKENS_PER_PROGRAM,
    )
    return out
