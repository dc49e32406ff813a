"""Quantises activations to fp8, with a scale for each row or for each 1 x 128 block."""

import torch
from torch import Tensor
from torch.nn import functional

from tuner_kernels.backends import nvidia
from tuner_kernels.common.operands import Operand, cdiv, launcher
from tuner_kernels.gemm import scales
from tuner_kernels.gemm.quantize_kernel import FP8_MAX, MIN_MAGNITUDE, quantize_kernel
from tuner_kernels.runtime import dispatch

FP8 = torch.float8_e4m3fn
_BLOCK_TILE, _ROW_TILE = (16, scales.BLOCK), (1, 1024)


def quantize(x: Tensor, by_block: bool) -> tuple[Tensor, Tensor]:
    """Return a matrix in fp8, and its fp32 scales: [rows, 1], or with `by_block` [rows, cols / 128]."""
    (rows, cols), source, sm = x.shape, Operand(x, (None, None, 0, 1)), nvidia.target_capability()
    (out, scale), (tile_rows, tile_cols) = _allocate(x, by_block), _BLOCK_TILE if by_block else _ROW_TILE
    launcher(quantize_kernel, cdiv(rows, tile_rows) * scale.shape[1], x.device)(
        X=source.tensor,
        x_strides=source.strides,
        Out=out,
        out_strides=Operand(out, (None, None, 0, 1)).strides,
        Scale=scale,
        rows=rows,
        cols=cols,
        BY_BLOCK=by_block,
        SM=sm,
        R=tile_rows,
        C=tile_cols,
        **nvidia.pdl_options(sm),
    )
    return out, scale


def _run(x: Tensor, by_block: bool) -> tuple[Tensor, Tensor]:
    """Implement torch.ops.tuner.quantize."""
    with dispatch.device_guard(x):
        return quantize(x, by_block)


def _allocate(x: Tensor, by_block: bool) -> tuple[Tensor, Tensor]:
    # The GEMM reads a column of scales at each step, so those lie together.
    (rows, cols), groups = x.shape, scales.blocks(x.shape[1]) if by_block else 1
    return x.new_empty((rows, cols), dtype=FP8), x.new_empty((groups, rows), dtype=torch.float32).transpose(0, 1)


dispatch.register_op("quantize", _run, _allocate)


def fake_quantize(x: Tensor, by_block: bool) -> Tensor:
    """Return a matrix as `quantize` rounds it, computed in torch, in its own dtype."""
    width = scales.BLOCK if by_block else x.shape[1]
    groups = functional.pad(x.float(), (0, -x.shape[1] % width)).unflatten(1, (-1, width))
    largest = groups.abs().amax(-1, keepdim=True).clamp_min(MIN_MAGNITUDE.value)
    # torch would divide a number by a tensor through the tensor's reciprocal, which rounds twice.
    rounded = (groups * (torch.full_like(largest, FP8_MAX.value) / largest)).to(FP8)
    return (rounded.float() * (largest / FP8_MAX.value)).flatten(1)[:, : x.shape[1]].to(x.dtype)
