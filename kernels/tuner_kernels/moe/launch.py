"""Launches the grouped GEMM, and the kernels of a whole layer. Any tile sizes give the right result on any shape."""

from typing import NamedTuple

import torch
from torch import Tensor

from tuner_kernels.backends import nvidia
from tuner_kernels.common.operands import cdiv, launcher, load_style
from tuner_kernels.gemm import scales
from tuner_kernels.gemm.launch import gate_and_up, is_transposed, matrix_operand
from tuner_kernels.gemm.quantize import quantize
from tuner_kernels.moe import routing
from tuner_kernels.moe.grouped_kernel import grouped_gemm_kernel
from tuner_kernels.template import Config

# Each gated activation, with the one that it applies to the gate.
GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
# The knobs that a layer's down projection has of its own, by their names in the grouped GEMM.
DOWN_KNOBS = {
    "BLOCK_M": "DOWN_BLOCK_M",
    "BLOCK_N": "DOWN_BLOCK_N",
    "BLOCK_K": "DOWN_BLOCK_K",
    "num_stages": "DOWN_STAGES",
    "num_warps": "DOWN_WARPS",
}


class Weights(NamedTuple):
    """The experts' matrices for one product."""

    b: Tensor  # [experts, k, n]
    scale: Tensor | None = None  # broadcasts to [experts, 1, n]
    by_block: bool = False  # the scale is [experts, k / 128, n / 128] instead, and A has block scales too


def split_config(config: Config) -> tuple[Config, Config]:
    """Return the grouped GEMM's configs for a layer's two products: the gate and up, and then the down projection."""
    first = {name: value for name, value in config.items() if name != "GATHER" and name not in DOWN_KNOBS.values()}
    return first, first | {name: config[own] for name, own in DOWN_KNOBS.items() if own in config}


def launch_grouped(
    config: Config,
    a: Tensor,
    weights: Weights,
    offsets: Tensor,
    scale_a: Tensor | None,
    out_dtype: torch.dtype,
    gather: Tensor | None = None,
    gate: str = "none",
) -> Tensor:
    """Return the grouped product of a's rows, or of those that `gather` lists. `gate` is the gate's activation."""
    (experts, k, width), gated, b_t = weights.b.shape, gate != "none", is_transposed(weights.b)
    rows, n = len(a if gather is None else gather), width // 2 if gated else width
    out, knobs, sm = a.new_empty((rows, n), dtype=out_dtype), dict(config), nvidia.target_capability()
    x, w, c = matrix_operand(a), (gate_and_up if gated else matrix_operand)(weights.b, b_t), matrix_operand(out)
    knobs["LOADS"] = loads = load_style(knobs["LOADS"], x, w, c)
    if weights.by_block:
        knobs["BLOCK_K"] = min(knobs["BLOCK_K"], scales.BLOCK)
    block_m, block_n, block_k = knobs["BLOCK_M"], knobs["BLOCK_N"], knobs["BLOCK_K"]
    stacked = gated and loads == "tma" and b_t and not weights.by_block
    # Every group but one can end in a tile that holds a single row.
    row_tiles = min(rows, cdiv(rows, block_m) + experts - 1)
    launcher(grouped_gemm_kernel, row_tiles * cdiv(n, block_n), a.device, loads)(
        A=x.argument(loads, block_m, block_k) if gather is None else x.tensor,
        a_strides=x.strides,
        B=w.argument(loads, *((block_n, block_k) if b_t else (block_k, block_n)), heads=2 if stacked else 1),
        b_strides=w.strides,
        C=c.tensor,
        c_strides=c.strides,
        **scales.arguments(scale_a, weights.scale, weights.by_block, n, knobs),
        Offsets=offsets.contiguous(),
        Gather=gather,
        experts=experts,
        M=rows,
        N=n,
        K=k,
        B_T=b_t,
        GATE=gate,
        EXPERTS=1 << (experts - 1).bit_length(),
        SM=sm,
        STACKED=stacked,
        **knobs,
        **nvidia.pdl_options(sm),
    )
    return out


def launch_layer(
    config: Config, x: Tensor, gate_up: Weights, down: Weights, topk_weights: Tensor, topk_ids: Tensor, act: str
) -> Tensor:
    """Return a layer's output for x [tokens, h]. With fp8 weights, each product's input is quantised first."""

    def product(knobs: Config, a: Tensor, weights: Weights, gather: Tensor | None = None, gate: str = "none") -> Tensor:
        a, scale_a = (a, None) if weights.scale is None else quantize(a, weights.by_block)
        return launch_grouped(knobs, a, weights, order.offsets, scale_a, x.dtype, gather, gate)

    ids, (first, second) = topk_ids.contiguous(), split_config(config)
    order = routing.sort_by_expert(ids, len(gate_up.b))
    a, gather = (x, order.tokens) if config["GATHER"] else (routing.copy_to_rows(x.contiguous(), ids, order), None)
    y = product(second, product(first, a, gate_up, gather, GATES[act]), down)
    return routing.weighted_sum(y, topk_weights.contiguous(), ids, order)
