"""Launches the GEMM kernels. Any tiles give the right result on any shape."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from tuner_kernels.backends import hardware_of, ptx
from tuner_kernels.common.dtypes import ALL_NAMES
from tuner_kernels.common.operands import Operand, cdiv, load_style, start
from tuner_kernels.gemm.fusion import Fusion, widening
from tuner_kernels.gemm.kernel import gemm_kernel, join_kernel
from tuner_kernels.template import Config

# Past this size an index could overflow 32 bits, which is all that descriptors take.
LONGEST_NARROW = 2**30

_JOIN_ROWS, _JOIN_COLS = 4, 128


def transposed(x: Tensor) -> bool:
    """Whether a matrix is stored column by column."""
    return x.stride(-2) == 1 and x.stride(-1) != 1


def launch(config: Config, a: Tensor, b: Tensor, fusion: Fusion) -> Tensor:
    """a [m, k] and b [k, n] give [m, n], and all three may have a batch axis in front."""
    (*outer, m, k), width = a.shape, b.shape[-1]
    n, knobs = width // widening(fusion.act), dict(config)
    out = a.new_empty((*outer, m, n), dtype=fusion.out_dtype)
    _check(config)
    wanted = knobs.pop("SPLIT_K")
    # As many parts as are wanted, less those that would be empty.
    steps = cdiv(k, knobs["BLOCK_K"])
    splits = cdiv(steps, cdiv(steps, wanted))
    if splits == 1:
        _multiply(knobs, a, b, _stored(out), fusion, None)
        return out

    parts = a.new_empty((*(outer or [1]), splits, m, width), dtype=torch.int32 if _whole(a) else torch.float32)
    sums = Operand(parts, (0, 1, 2, 3))
    # Any copies come first: the join fetches the vectors before the kernel ahead of it has ended.
    vectors, sm = _vectors(fusion), ptx.capability()
    residual = (None, None) if fusion.residual is None else _stored(fusion.residual).pointers()
    _multiply(knobs, a, b, sums, Fusion(parts.dtype, "raw", fusion.pre, fusion.tf32), splits)
    start(join_kernel, len(parts) * cdiv(m, _JOIN_ROWS) * cdiv(n, _JOIN_COLS), a.device)(
        *sums.pointers(), *_stored(out).pointers(), *vectors, *residual, splits, m, n,
        _act(fusion), _sum_type(a), max(m, width) > LONGEST_NARROW, sm, _JOIN_ROWS, _JOIN_COLS, **ptx.early_start(sm),
    )  # fmt: skip
    return out


def _check(config: Config) -> None:
    """Other values would leave tiles unwritten, or write out of bounds."""
    for name, least in (("SPLIT_K", 1), ("GROUP_M", 1), ("PERSISTENT", 0)):
        if config[name] < least:
            raise ValueError(f"config's {name} is {config[name]}: use {least} or more")
    if config["SUBTILE"] not in (1, 2, 4):
        raise ValueError(f"config's SUBTILE is {config['SUBTILE']}: use 1, 2 or 4")


def _multiply(knobs: Config, a: Tensor, b: Tensor, y: Operand, fusion: Fusion, splits: int | None) -> None:
    (batch, _, m, n), k, device = y.layout.sizes, a.shape[-1], a.device
    a_t, b_t = transposed(a), transposed(b)
    x, w = _stored(a, a_t), _gate_and_up(b, b_t) if fusion.act == "swiglu" else _stored(b, b_t)
    added = [] if fusion.residual is None else [_stored(fusion.residual)]
    wide, sm = max(m, k, b.shape[-1]) > LONGEST_NARROW, ptx.capability()

    knobs["LOADS"] = loads = "pointers" if wide else load_style(knobs["LOADS"], x, w, y, *added)
    bm, bn, bk = knobs["BLOCK_M"], knobs["BLOCK_N"], knobs["BLOCK_K"]
    programs = batch * (splits or 1) * cdiv(m, bm) * cdiv(n, bn)
    if per_core := knobs.pop("PERSISTENT"):
        programs = min(programs, per_core * hardware_of(device).cores)
    knobs.setdefault("APPROX", 0)
    stacked = fusion.act == "swiglu" and loads == "tma" and b_t
    # The kernel has one spare sum, and a swiglu that is not stacked needs it.
    bands = ptx.bands(knobs, ALL_NAMES[a.dtype], str(sm)) if stacked or fusion.act != "swiglu" else 1
    rows = bm // bands
    part = rows, bn // knobs["SUBTILE"]
    start(gemm_kernel, programs, device, loads)(
        *x.tiled(loads, *((bk, rows) if a_t else (rows, bk))),
        *w.tiled(loads, *((bn, bk) if b_t else (bk, bn)), heads=1 + stacked),
        *y.tiled(loads, *part),
        *_vectors(fusion),
        *(added[0].tiled(loads, *part) if added else (None, None)),
        batch if batch > 1 else None, splits, m, n, k,
        A_T=a_t, B_T=b_t, PRE=fusion.pre, ACT=_act(fusion), SUM=_sum_type(a),
        PRECISION="tf32" if fusion.tf32 else "ieee", WIDE=wide, SM=sm,
        # Only loads along m gain by its alignment, so otherwise one binary serves every token count.
        M_STEP=16 if a_t and m % 16 == 0 else 1,
        FLATTEN=bool(per_core), STACKED=stacked, BANDS=bands, **knobs,
    )  # fmt: skip


def _stored(x: Tensor, by_columns: bool = False) -> Operand:
    batch = 0 if x.dim() == 3 else None
    return Operand(x, (batch, None, -1, -2) if by_columns else (batch, None, -2, -1))


def _gate_and_up(b: Tensor, by_columns: bool) -> Operand:
    batch = 0 if b.dim() == 3 else None
    return Operand(b.unflatten(-1, (2, -1)), (batch, -2, -1, -3) if by_columns else (batch, -2, -3, -1))


def _vectors(fusion: Fusion) -> tuple[Any, ...]:
    bias = None if fusion.bias is None else fusion.bias.contiguous()
    return *_scales(fusion.scale_a, -2), *_scales(fusion.scale_b, -1), bias


def _scales(x: Tensor | None, along: int) -> tuple[Any, Any]:
    """The tensor, and its strides between batches and between elements. Those that are broadcast are 0."""
    if x is None:
        return None, None
    return x, tuple(x.stride(axis) if x.dim() >= -axis and x.size(axis) > 1 else 0 for axis in (-3, along))


def _act(fusion: Fusion) -> str:
    return "raw" if fusion.out_dtype == torch.int32 else fusion.act


def _whole(a: Tensor) -> bool:
    return a.dtype == torch.int8


def _sum_type(a: Tensor) -> Any:
    return tl.int32 if _whole(a) else tl.float32
