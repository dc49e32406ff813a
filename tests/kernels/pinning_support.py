"""Kernels as a library would write them, and tables for them."""

import json

import torch
import triton
import triton.language as tl

from tuner_kernels.backends import hardware_of
from tuner_kernels.runtime import identity


def add_block(x, out, n, BLOCK: tl.constexpr):
    """Adds the block size to each element, so that the output shows which config ran."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(out + at, at < n) + tl.load(x + at, at < n) + BLOCK, at < n)


def never_benchmark(call, quantiles):
    raise AssertionError("it benchmarked")


def first_wins(call, quantiles):
    return [1.0]


def autotuned(blocks=(16, 32, 64), jit=triton.jit, hook=None, **options):
    configs = [triton.Config({"BLOCK": block}, pre_hook=hook) for block in blocks]
    return triton.autotune(configs, **{"key": ["n"], "do_bench": never_benchmark} | options)(jit(add_block))


def block_of(kernel, n, *more, device="cpu", dtype=torch.float32, start=0, **kwargs):
    x, out = torch.zeros(n, dtype=dtype, device=device), torch.full((n,), start, dtype=dtype, device=device)
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n, *more, **kwargs)
    return int(out[-1])


def write_table(path, kernel, rows, device="cpu", **setup):
    """`rows` pairs a shape, or just n for fp32 tensors, with its knobs, or just its BLOCK."""
    key = {"kernel": identity.kernel_name(kernel), "device": hardware_of(torch.device(device)).name}
    key |= {"kernel": setup.pop("name", key["kernel"]), "device": setup.pop("model", key["device"])}
    versions = {"template": identity.kernel_version(kernel), "triton": triton.__version__, "driver": ""}
    rows = [
        key
        | {"shape": shape if isinstance(shape, dict) else {"n": shape, "dtypes": "fp32/fp32"}, "host": {}}
        | {"config": {"num_warps": 4, "num_stages": 3} | (knobs if isinstance(knobs, dict) else {"BLOCK": knobs})}
        for shape, knobs in rows
    ]
    setups = [key | versions | {"defaults": {}, "same_as": {}} | setup]
    path.write_text(json.dumps({"format": 1, "setups": setups, "rows": rows}))
    return path
