"""The cost models of the grouped GEMM and of the layer, built on the dense GEMM's."""

import math

from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.common.perf_model import estimate_clocks
from tuner_kernels.gemm import cost as dense_cost
from tuner_kernels.gemm.launch import columns_per_output
from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config, Shape


def products(shape: Shape) -> tuple[Shape, Shape]:
    """Return the shapes of a layer's two grouped GEMMs. The first has the extra key `gated`."""
    # Shapes from op calls have no `ep`.
    rows = math.ceil(shape["tokens"] * shape["top_k"] / shape.get("ep", 1))
    shared = {name: shape[name] for name in ("experts", "scales", "dtype", "out")} | {"m": rows, "layout": "nt"}
    return shared | {"n": shape["i"], "k": shape["h"], "gated": 1}, shared | {"n": shape["h"], "k": shape["i"]}


def dense_shape(shape: Shape) -> Shape:
    """Return the dense GEMM's shape for all of a grouped GEMM's rows and one expert."""
    plain = {"b": 1, "layout": "nt", "bias": 0, "residual": 0, "pre": "none"}
    return plain | shape | {"act": "swiglu" if shape.get("gated") else "none"}


def dense_config(config: Config) -> Config:
    """Return the dense GEMM's config that computes a tile as this one does."""
    return config | {"PERSISTENT": 0, "SUBTILE": 1, "SPLIT_K": 1}


def active_experts(shape: Shape) -> float:
    """Return how many experts are expected to get a row, if routing is uniform."""
    return shape["experts"] * (1 - (1 - 1 / shape["experts"]) ** shape["m"])


def flops(shape: Shape) -> int:
    """Return a grouped GEMM's arithmetic."""
    return 2 * shape["m"] * shape["n"] * columns_per_output(dense_shape(shape)["act"]) * shape["k"]


def weight_bytes(shape: Shape) -> float:
    """Return the size of the active experts' matrices."""
    return active_experts(shape) * flops(shape | {"m": 1}) / 2 * itemsize(shape["dtype"])


def memory_bytes(s: Shape) -> float:
    """Return a grouped GEMM's least memory traffic."""
    return weight_bytes(s) + s["m"] * (s["k"] * itemsize(s["dtype"]) + s["n"] * itemsize(s["out"]))


def layer_bytes(shape: Shape) -> float:
    """Return a layer's least memory traffic: the active experts' weights, the input and the output."""
    return sum(map(weight_bytes, products(shape))) + 2 * shape["tokens"] * shape["h"] * itemsize(shape["out"])


def clocks(config: Config, shape: Shape, hardware: Hardware) -> float:
    """Estimate a grouped GEMM's time, in clocks."""
    active = active_experts(shape)
    one_row_of_tiles = dense_cost.work(dense_config(config), dense_shape(shape) | {"m": 1}, hardware)
    # On average, a group's last tile is half empty.
    row_tiles = active * max(shape["m"] / active / config["BLOCK_M"] + 0.5, 1)
    programs = math.ceil(row_tiles * one_row_of_tiles.programs)
    return estimate_clocks(
        one_row_of_tiles._replace(programs=programs, dram_bytes=memory_bytes(shape)), config, hardware
    )
