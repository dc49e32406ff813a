"""The shortest template: tuner search --kernel examples/double.py:double --shape n=1000"""

import torch
import triton
import triton.language as tl

from tuner_kernels import Template


@triton.jit
def double_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, 2 * tl.load(x_ptr + i, i < n), i < n)


def launch(config, x):
    out = torch.empty_like(x)
    double_kernel[(triton.cdiv(x.numel(), config["BLOCK"]),)](x, out, x.numel(), **config)
    return out


double = Template(
    name="double",
    shape={"n": int},
    space={"BLOCK": [64, 128, 256], "num_warps": [2, 4]},
    default={"BLOCK": 128, "num_warps": 4},
    inputs=lambda shape, device: (torch.randn(shape["n"], device=device),),
    launch=launch,
    reference=lambda x: 2 * x,
)
