"""A user's template. Two of its three modes are broken, so that its search stores failures."""

import torch
import triton
import triton.language as tl

from tuner_kernels import Key, Template


@triton.jit
def scale_kernel(x_ptr, out_ptr, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, factor * tl.load(x_ptr + i, i < n), i < n)


def launch(config, x, factor):
    knobs = dict(config)
    mode = knobs.pop("MODE")
    if mode == "raises":
        raise ValueError("this mode is not supported")
    out = torch.empty_like(x)
    grid = (triton.cdiv(x.numel(), knobs["BLOCK"]),)
    scale_kernel[grid](x, out, x.numel(), factor + (mode == "wrong"), **knobs)
    return out


scale = Template(
    name="scale",
    shape={"n": int, "factor": Key(float, default=2.0)},
    space={"BLOCK": [32, 512], "MODE": ["right", "wrong", "raises"]},
    default={"BLOCK": 32, "MODE": "right"},
    inputs=lambda shape, device: (torch.randn(shape["n"], device=device), shape["factor"]),
    launch=launch,
    reference=lambda x, factor: factor * x,
    flops=lambda shape: shape["n"],
    bytes=lambda shape: 8 * shape["n"],
    peers=lambda x, factor: {"torch": lambda: factor * x},
)
