"""The `vllm-moe` template: its shape keys, random inputs and reference.

It times what a config changes, which is the kernel's two launches. The activation between them is left out, so the
second product gets random inputs of its own, and both results are checked.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.common.dtypes import DTYPES, OPERANDS
from tuner_kernels.gemm.scales import apply_blocks, blocks
from tuner_kernels.integrations.vllm import configs, installed
from tuner_kernels.integrations.vllm.launch import Product, Routing, launch
from tuner_kernels.integrations.vllm.sorting import sort_pairs
from tuner_kernels.moe import inputs as moe_inputs
from tuner_kernels.moe.templates import layer, with_ranks
from tuner_kernels.template import Key, Shape
from tuner_kernels.version import BuiltinTemplate

# A large layer is checked on as many experts as have about this many weights.
_SAMPLED_WEIGHTS = 2**26


def inputs(shape: Shape, device: torch.device) -> tuple[Product, Product, Routing, str]:
    """Return both products' random operands, the routing, and the kind of scales."""
    tokens, top_k, ranks, shape = shape["tokens"], shape["top_k"], shape["ep"], _with_out(shape)
    weights, ids = moe_inputs.routing(tokens, shape["experts"], top_k, shape["skew"], ranks, device)
    tiles = {rows: sort_pairs(ids, shape["experts"] * ranks, rows) for rows in configs.BLOCK_ROWS}

    def product(rows: int, n: int, k: int) -> Product:
        a = torch.randn((rows, k), dtype=torch.bfloat16, device=device).to(OPERANDS[shape["dtype"]])
        w, w_scale, _ = moe_inputs.expert_weights(shape, k, n, device)
        out = torch.zeros((tokens, top_k, n), dtype=DTYPES[shape["out"]], device=device) if ranks > 1 else None
        if w_scale is None:
            return Product(a, None, w.mT, None, out)
        a_sizes = {"tensor": (1,), "row": (rows, 1), "block": (rows, blocks(k))}[shape["scales"]]
        w_scale = w_scale.flatten() if shape["scales"] == "tensor" else w_scale.mT.contiguous()
        return Product(a, torch.empty(a_sizes, device=device).uniform_(0.5, 2), w.mT, w_scale, out)

    gate_up, down = configs.products(shape)
    routing = Routing(weights, ids.int(), ranks, tiles)
    return product(tokens, *gate_up), product(tokens * top_k, *down), routing, shape["scales"]


def reference(gate_up: Product, down: Product, routing: Routing, scales: str) -> tuple[Tensor, Tensor]:
    """Compute both products in torch, one expert at a time. The rows of other ranks' experts are zero."""
    ids = routing.topk_ids
    dtype = torch.bfloat16 if gate_up.a.element_size() == 1 else gate_up.a.dtype

    def multiply(product: Product, pairs_per_row: int) -> Tensor:
        a = _scaled(product.a, product.a_scale, scales, 1).to(dtype)
        out = a.new_zeros((ids.numel(), product.w.shape[1]))
        for expert in ids[ids >= 0].unique().tolist():
            pairs = (ids.flatten() == expert).nonzero()[:, 0]
            w_scale = None if product.w_scale is None else product.w_scale[expert]
            out[pairs] = a[pairs // pairs_per_row] @ _scaled(product.w[expert], w_scale, scales, 128).to(dtype).T
        return out.view(*ids.shape, -1)

    return multiply(gate_up, ids.shape[1]), (multiply(down, 1) * routing.topk_weights[..., None]).to(dtype)


def sample(
    gate_up: Product, down: Product, routing: Routing, scales: str
) -> tuple[tuple[Any, ...], Callable[..., Any]]:
    """Choose some experts, among them the first and the last that get a token, and check only their rows."""
    ids, top_k = routing.topk_ids.flatten(), routing.topk_ids.shape[1]
    active = ids[ids >= 0].unique()
    count = max(_SAMPLED_WEIGHTS // (gate_up.w[0].numel() + down.w[0].numel()), 2)
    experts = active[torch.linspace(0, len(active) - 1, count).round().long().unique().to(ids.device)]
    pairs = torch.isin(ids, experts).nonzero()[:, 0]

    def part(product: Product, rows: Tensor) -> Product:
        a, a_scale, w, w_scale, _ = product
        a_scale = a_scale if a_scale is None or scales == "tensor" else a_scale[rows]
        return Product(_rows(a, rows), a_scale, _rows(w, experts), None if w_scale is None else w_scale[experts], None)

    # Each pair becomes a token with one expert.
    weights, renumbered = routing.topk_weights.flatten()[pairs], torch.searchsorted(experts, ids[pairs])
    sampled = (
        part(gate_up, pairs // top_k),
        part(down, pairs),
        Routing(weights[:, None], renumbered[:, None], 1, {}),
        scales,
    )
    return sampled, lambda outputs: tuple(out.flatten(0, 1)[pairs, None] for out in outputs)


def _rows(x: Tensor, index: Tensor) -> Tensor:
    # Not every device can index fp8.
    return x.view(torch.uint8)[index].view(x.dtype)


def _scaled(x: Tensor, scale: Tensor | None, scales: str, block_rows: int) -> Tensor:
    if scale is None:
        return x
    return apply_blocks(x, scale, block_rows) if scales == "block" else x.to(scale.dtype) * scale


def _with_out(shape: Shape) -> Shape:
    """Add the products' dtype, as the `moe` template's shapes have it. For fp8, vLLM computes them in bf16."""
    return shape | {"out": "fp16" if shape["dtype"] == "fp16" else "bf16"}


def _derive(given: Shape) -> Shape:
    """Fill in the dtype that scales imply, and the number of ranks."""
    return with_ranks({"dtype": "fp8"} | given if given.get("scales", "none") != "none" else given)


def _check_shape(shape: Shape) -> None:
    if (shape["dtype"] == "fp8") != (shape["scales"] != "none"):
        raise ValueError(
            "vLLM has scales for fp8 and for nothing else: give dtype=fp8 with scales=tensor, row or block"
        )
    assert layer.check_shape
    layer.check_shape(_with_out(shape))


vllm_moe = BuiltinTemplate(
    name="vllm-moe",
    version=1,
    external_version=installed.version,
    shape={
        "tokens": int,
        "h": Key(int, exact=True),
        "i": Key(int, exact=True),
        "experts": Key(int, exact=True),
        "top_k": Key(int, exact=True),
        "dtype": Key(str, "bf16", choices=("bf16", "fp16", "fp8")),
        "scales": Key(str, "none", choices=("none", "tensor", "row", "block")),
        "skew": Key(float, 0.0, minimum=0, sample=True),
        "ep": Key(int, 1, sample=True),
    },
    example={"tokens": 24, "h": 128, "i": 64, "experts": 4, "top_k": 2},
    derive=_derive,
    check_shape=_check_shape,
    **configs.template_fields(),
    inputs=inputs,
    launch=launch,
    reference=reference,
    sample=sample,
    flops=configs.flops,
    bytes=configs.memory_bytes,
)
