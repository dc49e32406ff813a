"""Launches a layer's two products through vLLM's own launcher, as its Triton MoE backend does."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tuner_kernels.integrations.vllm import installed
from tuner_kernels.integrations.vllm.sorting import SortedPairs
from tuner_kernels.template import Config


class Product(NamedTuple):
    """The operands of one of the products. The scales are in vLLM's layouts, and None unless the operands are fp8."""

    a: Tensor  # a row for each token in the first product, and for each (token, expert) pair in the second
    a_scale: Tensor | None
    w: Tensor  # [experts, n, k]
    w_scale: Tensor | None
    # Zeros to write the result into, if some pairs belong to other ranks. vLLM leaves their rows unwritten.
    out: Tensor | None


class Routing(NamedTuple):
    """Each token's experts and their weights."""

    topk_weights: Tensor
    topk_ids: Tensor
    ranks: int
    by_tile_rows: dict[int, SortedPairs]


class _MetaOnTarget(Tensor):
    """A meta tensor that names the compile target as its device, since vLLM uses TMA only for weights on a GPU."""

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("xpu" if installed.target_platform().is_xpu() else "cuda")


def launch(config: Config, gate_up: Product, down: Product, routing: Routing, scales: str) -> tuple[Tensor, Tensor]:
    """Return both products, each as [tokens, top_k, n]. The second is weighted by `topk_weights`."""
    multiply = product_launcher(config, len(gate_up.w), routing, scales)
    return multiply(gate_up, False), multiply(down, True)


def product_launcher(config: Config, experts: int, routing: Routing, scales: str) -> Callable[[Product, bool], Tensor]:
    """Assign the pairs to tiles, and return a function of a product and of whether it is the down projection."""
    vllm = installed.fused_moe(installed.target_platform())
    tokens, top_k = routing.topk_ids.shape
    block_shape = installed.SCALE_BLOCK if scales == "block" else None
    # Only whether there is an expert map matters here. With few tokens and no map, vLLM skips the sort.
    expert_map = routing.topk_ids if routing.ranks > 1 else None
    unsorted = vllm._prepare_expert_assignment(
        routing.topk_ids, config, tokens, top_k, experts * routing.ranks, expert_map, block_shape=block_shape
    )
    pairs, tile_experts, padded_count = unsorted or routing.by_tile_rows[config["BLOCK_SIZE_M"]]

    def multiply(product: Product, is_down: bool) -> Tensor:
        a, a_scale, w, w_scale, out = product
        half = a.dtype == torch.float16
        if out is None:
            out = a.new_empty((tokens, top_k, w.shape[1]), dtype=torch.float16 if half else torch.bfloat16)
        vllm.invoke_fused_moe_triton_kernel(
            A=a,
            B=w.as_subclass(_MetaOnTarget) if w.is_meta else w,
            C=out,
            A_scale=a_scale,
            B_scale=w_scale,
            topk_weights=routing.topk_weights if is_down else None,
            sorted_token_ids=pairs,
            expert_ids=tile_experts,
            num_tokens_post_padded=padded_count,
            mul_routed_weight=is_down,
            top_k=1 if is_down else top_k,
            config=config,
            compute_type=tl.float16 if half else tl.bfloat16,
            use_fp8_w8a8=scales != "none",
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=scales == "row",
            block_shape=block_shape,
        )
        return out

    return multiply
