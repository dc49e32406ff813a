"""The random inputs that a search measures and checks the grouped GEMM and the layer on."""

from collections import UserList
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.common.dtypes import DTYPES
from tuner_kernels.gemm.templates import gemm
from tuner_kernels.moe.cost import dense_shape
from tuner_kernels.moe.launch import Weights
from tuner_kernels.template import Shape, sampled_rows

GroupedInputs = tuple[Tensor, Weights, Tensor, Tensor | None, torch.dtype]
LayerInputs = tuple[Tensor, Weights, Weights, Tensor, Tensor, str]


def routing(tokens: int, experts: int, top_k: int, skew: float, ep: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Draw `topk_weights` and `topk_ids`, as the busiest of `ep` ranks sees them. Each rank holds `experts`.

    The r-th most popular expert is drawn in proportion to r ** -skew, so that 0 is uniform.
    """
    if device.type == "meta":
        return torch.empty(tokens, top_k, device=device), torch.empty(tokens, top_k, dtype=torch.int64, device=device)
    popularity = _popularity(experts * ep, skew)
    ids = torch.multinomial(popularity.expand(tokens, -1), top_k)
    ids -= torch.bincount(ids.flatten() // experts).argmax() * experts
    # No weight is small, or the accuracy check could miss a wrong slot.
    weights = (torch.rand(tokens, top_k) + 0.5) / top_k
    return weights.to(device), ids.where((ids >= 0) & (ids < experts), -1).to(device)


def expert_weights(shape: Shape, k: int, n: int, device: torch.device) -> Weights:
    """Make the experts' k x n matrices in the shape's dtype, with its kind of scales. They keep a variance of 1."""
    per_expert = shape["scales"] == "tensor"
    dense = dense_shape(shape | {"k": k, "n": n}) | {"b": shape["experts"], "m": 1}
    _, b, fusion = gemm.inputs(dense | {"scales": "row"} if per_expert else dense, device)
    return Weights(b, fusion.scale_b[..., :1].contiguous() if per_expert else fusion.scale_b, fusion.block_scales)


def grouped_inputs(shape: Shape, device: torch.device) -> GroupedInputs:
    """Make the arguments of `launch_grouped`."""
    a, _, fusion = gemm.inputs(dense_shape(shape) | {"n": 1}, device)
    scale_a = fusion.scale_a[0] if shape["scales"] in ("row", "block") else fusion.scale_a
    if device.type == "meta":
        offsets = torch.empty(shape["experts"], dtype=torch.int32, device=device)
    else:
        drawn = torch.multinomial(_popularity(shape["experts"], shape["skew"]), shape["m"], replacement=True)
        offsets = torch.bincount(drawn, minlength=shape["experts"]).cumsum(0).to(device, torch.int32)
    return a[0], expert_weights(shape, shape["k"], shape["n"], device), offsets, scale_a, fusion.out_dtype


def layer_inputs(shape: Shape, device: torch.device) -> LayerInputs:
    """Make the arguments of `launch_layer`."""
    tokens, h, i = shape["tokens"], shape["h"], shape["i"]
    x = torch.empty((tokens, h), dtype=DTYPES[shape["out"]], device=device).normal_()
    weights, ids = routing(tokens, shape["experts"], shape["top_k"], shape["skew"], shape["ep"], device)
    return x, expert_weights(shape, h, 2 * i, device), expert_weights(shape, i, h, device), weights, ids, shape["act"]


def grouped_sample(
    a: Tensor, weights: Weights, offsets: Tensor, scale_a: Tensor | None, out_dtype: torch.dtype
) -> tuple[GroupedInputs, Any]:
    """Return the reference's inputs for some of the rows, and a function that selects those rows of the output."""
    rows = sampled_rows(len(a), a.device)

    def select(x: Any) -> Any:
        return x if x is None or not x.dim() else x.index_select(0, rows)

    ends = torch.searchsorted(rows, offsets.long())
    return (select(a), _uncopied(weights), ends, select(scale_a), out_dtype), select


def layer_sample(
    x: Tensor, gate_up: Weights, down: Weights, topk_weights: Tensor, topk_ids: Tensor, act: str
) -> tuple[LayerInputs, Any]:
    """Return the reference's inputs for some of the tokens, and a function that selects those rows of the output."""
    rows = sampled_rows(len(x), x.device)
    return (x[rows], _uncopied(gate_up), _uncopied(down), topk_weights[rows], topk_ids[rows], act), lambda y: y[rows]


def _uncopied(weights: Weights) -> Weights:
    """Hide the matrices from the check, which would copy them all to float64. The reference converts one at a time."""
    matrices: Any = UserList(weights.b.unbind())
    return weights._replace(b=matrices)


def _popularity(experts: int, skew: float) -> Tensor:
    return (torch.randperm(experts) + 1).double() ** -skew
