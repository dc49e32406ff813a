"""Launches the GEMM kernel."""

import torch

from tuner_kernels.jit.gemm import gemm_kernel
from tuner_kernels.operands import cdiv, load_style, operand, start, unit_stride
from tuner_kernels.template import Config
from tuner_kernels.vendors import hardware_of

Tensor = torch.Tensor


def transposed(x: Tensor) -> bool:
    """Whether a matrix is stored column by column."""
    rows, cols = x.stride()[-2:]
    return rows == 1 and cols != 1


def launch(config: Config, a: Tensor, b: Tensor, bias: Tensor | None, act: str) -> Tensor:
    """a [batch, m, k] and b [batch, k, n] give [batch, m, n]."""
    (batch, m, k), n = a.shape, b.shape[-1]
    out = a.new_empty(batch, m, n)
    a_t, b_t = transposed(a), transposed(b)
    a, b, c = (unit_stride(x)[:, None] for x in (a.mT if a_t else a, b.mT if b_t else b, out))

    knobs: Config = config | {"LOADS": load_style(config["LOADS"], a, b, c)}
    loads, bm, bn, bk = (knobs[name] for name in ("LOADS", "BLOCK_M", "BLOCK_N", "BLOCK_K"))
    programs = batch * cdiv(m, bm) * cdiv(n, bn)
    if per_core := knobs.pop("PERSISTENT"):
        programs = min(programs, per_core * hardware_of(a.device).cores)
    start(gemm_kernel, programs, a.device, loads)(
        *operand(a, loads, *((bk, bm) if a_t else (bm, bk))),
        *operand(b, loads, *((bn, bk) if b_t else (bk, bn))),
        *operand(c, loads, bm, bn // knobs["SUBTILE"]),
        None if bias is None else unit_stride(bias), batch, m, n, k,
        A_T=a_t, B_T=b_t, ACT=act, PRECISION="ieee", FLATTEN=bool(per_core), **knobs,
    )  # fmt: skip
    return out
