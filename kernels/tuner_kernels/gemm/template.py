"""The `gemm` template."""

from collections.abc import Callable
from typing import Any

import torch

from tuner_kernels.dtypes import DTYPES, itemsize
from tuner_kernels.gemm.launch import launch
from tuner_kernels.gemm.reference import ACTIVATIONS, reference
from tuner_kernels.sampling import sampled_rows
from tuner_kernels.template import Config, Key, Shape, Template
from tuner_kernels.vendors import Planner

Tensor = torch.Tensor


def _inputs(shape: Shape, device: torch.device) -> tuple[Any, ...]:
    def normal(*sizes: int, std: float = 1.0) -> Tensor:
        return torch.empty(sizes, dtype=DTYPES[shape["dtype"]], device=device).normal_(std=std)

    def matrix(rows: int, cols: int, order: str, std: float) -> Tensor:
        return normal(shape["b"], cols, rows, std=std).mT if order == "t" else normal(shape["b"], rows, cols, std=std)

    # Products of unit size land where activations bend and the bias matters.
    m, n, k = shape["m"], shape["n"], shape["k"]
    a, b = matrix(m, k, shape["layout"][0], 1.0), matrix(k, n, shape["layout"][1], k**-0.5)
    return a, b, normal(n) if shape["bias"] else None, shape["act"]


def _aligned(config: Config, shape: Shape) -> bool:
    """Descriptors need stored rows that are a multiple of 16 bytes."""
    a_order, b_order = shape["layout"]
    widths = ("m" if a_order == "t" else "k", "k" if b_order == "t" else "n", "n")
    return config["LOADS"] == "pointers" or all(shape[name] * itemsize(shape["dtype"]) % 16 == 0 for name in widths)


def _sample(a: Tensor, *others: Any) -> tuple[tuple[Any, ...], Any]:
    rows = sampled_rows(a.shape[1], a.device)
    return (a[:, rows], *others), lambda out: out[:, rows]


def _peers(a: Tensor, b: Tensor, bias: Tensor | None, act: str) -> dict[str, Callable[[], Tensor]]:
    if len(a) > 1:
        return {"eager": lambda: reference(a, b, bias, act)}
    x, w = a[0], b[0]
    peers = {"eager": lambda: ACTIVATIONS[act](torch.nn.functional.linear(x, w.T, bias))}
    if bias is not None and act in ("relu", "gelu_tanh"):
        peers["cuBLASLt"] = lambda: torch._addmm_activation(bias, x, w, use_gelu=act == "gelu_tanh")
    return peers


gemm = Template(
    name="gemm",
    shape={
        "m": int,
        "n": int,
        "k": int,
        "b": Key(int, 1),
        "layout": Key(str, "nt", choices=("nt", "nn", "tn", "tt")),
        "bias": Key(int, 0, choices=(0, 1)),
        "act": Key(str, "none", choices=tuple(ACTIVATIONS)),
        "dtype": Key(str, "bf16", choices=tuple(DTYPES)),
    },
    short_form=("m", "n", "k"),
    example={"m": 96, "n": 128, "k": 128, "bias": 1, "act": "gelu_tanh"},
    **Planner("gemm", _aligned).fields(),
    host_knobs=("PERSISTENT",),
    inputs=_inputs,
    launch=launch,
    reference=reference,
    sample=_sample,
    flops=lambda s: 2 * s["b"] * s["m"] * s["n"] * s["k"],
    bytes=lambda s: s["b"] * (s["m"] * s["k"] + s["k"] * s["n"] + s["m"] * s["n"]) * itemsize(s["dtype"]),
    peers=_peers,
)
