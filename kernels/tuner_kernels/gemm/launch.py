"""Launches the GEMM kernels with a given config. Any tile sizes give the right result on any shape."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tuner_kernels.backends import hardware_of, nvidia
from tuner_kernels.common.dtypes import ALL_NAMES
from tuner_kernels.common.operands import Operand, cdiv, launcher, load_style
from tuner_kernels.gemm import scales
from tuner_kernels.gemm.kernel import gemm_kernel, splitk_reduce_kernel
from tuner_kernels.template import Config

# Past this size an index could overflow 32 bits. The kernel then uses 64-bit indices, which descriptors cannot take.
MAX_INT32_SIZE = 2**30

# The value of SPLIT_K that splits only the last wave.
TAIL = "tail"

_REDUCE_ROWS, _REDUCE_COLS = 4, 128
_MAX_TAIL_SPLITS = 8
# Storing one split's partial sums and reading them back takes about as long as this many terms of the product.
_PARTIAL_SUM_TERMS = 512
# With more registers, ptxas overlaps the MMAs of two block-scaled subtiles, and spills to hold both products.
_BLOCK_SUBTILE_REGISTERS = 216


class Fusion(NamedTuple):
    """The options of a GEMM besides its two operands: what is fused before and after the matmul."""

    out_dtype: torch.dtype
    act: str = "none"
    pre: str = "none"
    tf32: bool = False
    bias: Tensor | None = None
    residual: Tensor | None = None  # of the output's shape
    scale_a: Tensor | None = None  # broadcasts to [..., m, 1]
    scale_b: Tensor | None = None  # broadcasts to [..., 1, b's columns]
    block_scales: bool = False  # the two are block scales instead, as scales.py describes


def columns_per_output(act: str) -> int:
    """Return how many columns of b make one column of the output: 2 for swiglu, or else 1."""
    return 2 if act == "swiglu" else 1


def is_transposed(x: Tensor) -> bool:
    """Return whether a matrix is stored column by column."""
    return x.stride(-2) == 1 and x.stride(-1) != 1


def extra_columns(block_n: int) -> int:
    """Return what a tile's width has beyond a power of two, such as 64 for 192."""
    return block_n - (1 << block_n.bit_length() - 1)


def m_subtiles(config: Config, dtype: str, arch: str, block_scales: bool, separate_up: bool = False) -> int:
    """Return how many parts along M a tile is computed in: 1 or 2.

    On Hopper, ptxas serialises an fp8 MMA that covers more than 16 rows for each warp, so such a tile is halved.
    With block scales it is halved only from 128 columns up, where a whole tile's product would not fit in registers.
    `separate_up` says that a swiglu's up projection is not stacked with its gate, and so takes the second accumulator.
    """
    if separate_up:
        return 1
    serialised = (dtype, arch) == ("fp8", "90") and 4 <= config["num_warps"] <= config["BLOCK_M"] // 32
    return 2 if serialised and (not block_scales or config["BLOCK_N"] >= 128) else 1


@functools.lru_cache(256)
def tail_columns_and_splits(
    block_m: int, block_n: int, batch: int, m: int, n: int, k: int, cores: int
) -> tuple[int, int]:
    """Return how many of the last columns SPLIT_K="tail" computes apart, and in how many splits along K.

    They are the columns whose tiles would not fill a whole wave. It is (0, 1) if splitting them saves nothing.
    """
    rows, cols = batch * cdiv(m, block_m), cdiv(n, block_n)
    waves, left_over = divmod(rows * cols, cores)
    whole_cols = waves * cores // rows
    if not (left_over and whole_cols):
        return 0, 1

    def terms(splits: int) -> int:
        return cdiv(rows * (cols - whole_cols) * splits, cores) * (cdiv(k, splits) + _PARTIAL_SUM_TERMS)

    splits = min(range(2, _MAX_TAIL_SPLITS + 1), key=terms)
    return (n - whole_cols * block_n, splits) if terms(splits) < k else (0, 1)


def launch(config: Config, a: Tensor, b: Tensor, fusion: Fusion) -> Tensor:
    """Return the fused product [m, n] of a [m, k] and b [k, n]. All three may have a batch axis in front."""
    (*batch, m, k), n = a.shape, b.shape[-1] // columns_per_output(fusion.act)
    out = a.new_empty((*batch, m, n), dtype=fusion.out_dtype)
    if config["SPLIT_K"] != TAIL:
        _launch_into(out, dict(config), a, b, fusion)
        return out

    block_m, block_n = config["BLOCK_M"], config["BLOCK_N"]
    # The columns of a gate, or of block scales, cannot be cut at any tile.
    can_cut = fusion.act != "swiglu" and not fusion.block_scales and n > block_n
    tail, splits = tail_columns_and_splits(block_m, block_n, math.prod(batch), m, n, k, hardware_of(a.device).cores)
    if can_cut and a.is_meta:
        # This call only compiles, for a device and token counts that may have a tail or none. So it does both.
        _launch_with_tail(out, config, a, b, fusion, tail=n - block_n, splits=2)
    elif can_cut and tail:
        _launch_with_tail(out, config, a, b, fusion, tail, splits)
        return out
    _launch_into(out, config | {"SPLIT_K": 1}, a, b, fusion)
    return out


def _launch_with_tail(
    out: Tensor, config: Config, a: Tensor, b: Tensor, fusion: Fusion, tail: int, splits: int
) -> None:
    """Compute all but the last `tail` columns without split-K, and then those columns with it."""

    def columns(x: Any, part: int) -> Any:
        broadcasts = x is None or not x.dim() or x.shape[-1] == 1
        return x if broadcasts else x.split([out.shape[-1] - tail, tail], -1)[part]

    for part, split_k in enumerate((1, splits)):
        cut = {name: columns(getattr(fusion, name), part) for name in ("bias", "residual", "scale_b")}
        _launch_into(columns(out, part), config | {"SPLIT_K": split_k}, a, columns(b, part), fusion._replace(**cut))


def _launch_into(out: Tensor, knobs: Config, a: Tensor, b: Tensor, fusion: Fusion) -> None:
    """Launch the main kernel, and with split-K the reduction. It changes `knobs`."""
    (*batch, m, k), width, n = a.shape, b.shape[-1], out.shape[-1]
    if fusion.block_scales:
        knobs["BLOCK_K"] = min(knobs["BLOCK_K"], scales.BLOCK)
    # Use SPLIT_K splits, or fewer if some would be empty.
    steps = cdiv(k, knobs["BLOCK_K"])
    splits = cdiv(steps, cdiv(steps, knobs.pop("SPLIT_K")))
    if splits == 1:
        _launch_matmul(knobs, a, b, matrix_operand(out), fusion, splits=None)
        return

    is_int8, sm = a.dtype == torch.int8, nvidia.target_capability()
    workspace = a.new_empty((*(batch or [1]), splits, m, width), dtype=torch.int32 if is_int8 else torch.float32)
    partials, c = Operand(workspace, (0, 1, 2, 3)), matrix_operand(out)
    # These may copy tensors, so they come first: the reduction prefetches them before the previous kernel has ended.
    bias = None if fusion.bias is None else fusion.bias.contiguous()
    residual = None if fusion.residual is None else matrix_operand(fusion.residual)
    in_loop = Fusion(workspace.dtype, "raw", fusion.pre, fusion.tf32)
    if fusion.block_scales:
        in_loop = in_loop._replace(scale_a=fusion.scale_a, scale_b=fusion.scale_b, block_scales=True)
        fusion = fusion._replace(scale_a=None, scale_b=None)
    _launch_matmul(knobs, a, b, partials, in_loop, splits)
    launcher(splitk_reduce_kernel, len(workspace) * cdiv(m, _REDUCE_ROWS) * cdiv(n, _REDUCE_COLS), a.device)(
        Partials=partials.tensor,
        p_strides=partials.strides,
        C=c.tensor,
        c_strides=c.strides,
        **scales.epilogue_arguments(fusion.scale_a, fusion.scale_b),
        Bias=bias,
        Residual=residual and residual.tensor,
        r_strides=residual and residual.strides,
        splits=splits,
        M=m,
        N=n,
        ACT=_activation(fusion),
        ACC_DTYPE=_acc_dtype(a),
        INT64_INDEX=max(m, width) > MAX_INT32_SIZE,
        SM=sm,
        ROWS=_REDUCE_ROWS,
        COLS=_REDUCE_COLS,
        **nvidia.pdl_options(sm),
    )


def _launch_matmul(knobs: Config, a: Tensor, b: Tensor, c: Operand, fusion: Fusion, splits: int | None) -> None:
    """Launch the main kernel, which writes c. It changes `knobs` into the kernel's arguments."""
    (batch, _, m, n), k, device = c.layout.sizes, a.shape[-1], a.device
    a_t, b_t, swiglu = is_transposed(a), is_transposed(b), fusion.act == "swiglu"
    x, w = matrix_operand(a, a_t), gate_and_up(b, b_t) if swiglu else matrix_operand(b, b_t)
    residual = None if fusion.residual is None else matrix_operand(fusion.residual)
    int64_index, sm = max(m, k, b.shape[-1]) > MAX_INT32_SIZE, nvidia.target_capability()

    operands = (x, w, c, residual) if residual else (x, w, c)
    knobs["LOADS"] = loads = "pointers" if int64_index else load_style(knobs["LOADS"], *operands)
    stacked = swiglu and loads == "tma" and b_t and not fusion.block_scales
    subtiles = m_subtiles(knobs, ALL_NAMES[a.dtype], str(sm), fusion.block_scales, separate_up=swiglu and not stacked)
    # More than eight warps could not each have this many registers.
    if subtiles > 1 and fusion.block_scales and knobs["num_warps"] <= 8 and not knobs.get("maxnreg"):
        knobs["maxnreg"] = _BLOCK_SUBTILE_REGISTERS
    if swiglu or subtiles > 1 or fusion.block_scales:
        knobs["BLOCK_N"] -= extra_columns(knobs["BLOCK_N"])
    block_m, block_n, block_k = knobs["BLOCK_M"], knobs["BLOCK_N"], knobs["BLOCK_K"]
    programs = batch * (splits or 1) * cdiv(m, block_m) * cdiv(n, block_n)
    if programs_per_core := knobs.pop("PERSISTENT"):
        programs = min(programs, programs_per_core * hardware_of(device).cores)
    knobs.setdefault("APPROX", 0)
    extra = extra_columns(block_n)
    rows, cols = block_m // subtiles, (block_n - extra) // knobs["SUBTILE"]
    a_tile = (block_k, rows) if a_t else (rows, block_k)
    b_tile = (block_n - extra, block_k) if b_t else (block_k, block_n - extra)
    extra_tile = (extra, block_k) if b_t else (block_k, extra)
    launcher(gemm_kernel, programs, device, loads)(
        A=x.argument(loads, *a_tile),
        a_strides=x.strides,
        B=w.argument(loads, *b_tile, heads=2 if stacked else 1),
        b_strides=w.strides,
        C=c.argument(loads, rows, cols),
        c_strides=c.strides,
        **scales.arguments(fusion.scale_a, fusion.scale_b, fusion.block_scales, n, knobs),
        Bias=None if fusion.bias is None else fusion.bias.contiguous(),
        Residual=residual and residual.argument(loads, rows, cols),
        r_strides=residual and residual.strides,
        ExtraB=w.argument(loads, *extra_tile) if extra else None,
        ExtraC=c.argument(loads, rows, extra) if extra else None,
        ExtraResidual=residual.argument(loads, rows, extra) if extra and residual else None,
        batch=batch if batch > 1 else None,
        splits=splits,
        M=m,
        N=n,
        K=k,
        A_T=a_t,
        B_T=b_t,
        PRE=fusion.pre,
        ACT=_activation(fusion),
        ACC_DTYPE=_acc_dtype(a),
        PRECISION="tf32" if fusion.tf32 else "ieee",
        INT64_INDEX=int64_index,
        # Only a transposed A gains from knowing m's alignment. Otherwise one binary serves every token count.
        M_DIVISOR=16 if a_t and m % 16 == 0 else 1,
        SM=sm,
        FLATTEN=bool(programs_per_core),
        STACKED=stacked,
        M_SUBTILES=subtiles,
        EXTRA_N=extra,
        **knobs,
    )


def matrix_operand(x: Tensor, transposed: bool = False) -> Operand:
    """Return a matrix, or a batch of them, as an operand."""
    batch = 0 if x.dim() == 3 else None
    return Operand(x, (batch, None, -1, -2) if transposed else (batch, None, -2, -1))


def gate_and_up(b: Tensor, transposed: bool) -> Operand:
    """Return swiglu's b as an operand with two heads: the gate and the up projection."""
    batch = 0 if b.dim() == 3 else None
    return Operand(b.unflatten(-1, (2, -1)), (batch, -2, -1, -3) if transposed else (batch, -2, -3, -1))


def _activation(fusion: Fusion) -> str:
    return "raw" if fusion.out_dtype == torch.int32 else fusion.act


def _acc_dtype(a: Tensor) -> Any:
    return tl.int32 if a.dtype == torch.int8 else tl.float32
