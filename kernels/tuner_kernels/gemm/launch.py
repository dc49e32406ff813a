"""Launches the GEMM kernel."""

import torch

from tuner_kernels.jit.gemm import gemm_kernel
from tuner_kernels.operands import Operand, cdiv, load_style, start
from tuner_kernels.template import Config
from tuner_kernels.vendors import hardware_of

Tensor = torch.Tensor


def transposed(x: Tensor) -> bool:
    """Whether a matrix is stored column by column."""
    return x.stride(-2) == 1 and x.stride(-1) != 1


def launch(config: Config, a: Tensor, b: Tensor, bias: Tensor | None, act: str) -> Tensor:
    """a [m, k] and b [k, n] give [m, n], and all three may have a batch axis in front."""
    (*outer, m, k), n, device = a.shape, b.shape[-1], a.device
    batch, out = outer[0] if outer else 1, a.new_empty((*outer, m, n))
    a_t, b_t = transposed(a), transposed(b)
    x, w, y = _stored(a, a_t), _stored(b, b_t), _stored(out, False)

    knobs: Config = config | {"LOADS": load_style(config["LOADS"], x, w, y)}
    loads, bm, bn, bk = knobs["LOADS"], knobs["BLOCK_M"], knobs["BLOCK_N"], knobs["BLOCK_K"]
    programs = batch * cdiv(m, bm) * cdiv(n, bn)
    if per_core := knobs.pop("PERSISTENT"):
        programs = min(programs, per_core * hardware_of(device).cores)
    start(gemm_kernel, programs, device, loads)(
        *x.tiled(loads, *((bk, bm) if a_t else (bm, bk))),
        *w.tiled(loads, *((bn, bk) if b_t else (bk, bn))),
        *y.tiled(loads, bm, bn // knobs["SUBTILE"]),
        None if bias is None else bias.contiguous(), batch, m, n, k,
        A_T=a_t, B_T=b_t, ACT=act, PRECISION="ieee", FLATTEN=bool(per_core), **knobs,
    )  # fmt: skip
    return out


def _stored(x: Tensor, by_columns: bool) -> Operand:
    batch = 0 if x.dim() == 3 else None
    return Operand(x, (batch, None, -1, -2) if by_columns else (batch, None, -2, -1))
