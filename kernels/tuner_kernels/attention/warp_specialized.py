"""Launches the warp-specialised Hopper kernel, which WARP_SPECIALIZE=1 selects. Gluon is imported only then."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner_kernels.attention.inputs import Packing
from tuner_kernels.attention.shapes import head_blocks
from tuner_kernels.backends import hardware_of
from tuner_kernels.common.operands import Operand, cdiv, descriptor, launcher, load_style, recorder
from tuner_kernels.template import Config


class Registers(NamedTuple):
    """The registers of each thread: as a program starts, and in a consumer once the producer has given up its own."""

    at_start: int
    consumer: int


REGISTERS = {2: Registers(168, 232), 3: Registers(128, 160)}  # by the number of consumers
# The knobs that only this kernel has, at the values that the portable kernel's configs give them.
KNOBS_WHEN_OFF: Config = {"WARP_SPECIALIZE": 0, "CONSUMERS": 2, "PERSISTENT": 0, "L2_MIB": 16}

_ITEMSIZE = 2
_CONSUMER_ROWS = 64
# What one program may use on Hopper, less room for the barriers.
_MAX_SHARED_BYTES = 226 * 2**10
_SWIZZLE_BYTES = 128
_MAX_CACHED_LAYOUTS = 4096


def fixed_knobs(consumers: int) -> Config:
    """Return the knobs that this kernel has only one value of. BLOCK_M and num_warps are those of one consumer."""
    maxnreg = REGISTERS[consumers].at_start
    return {"BLOCK_M": _CONSUMER_ROWS, "num_warps": 4, "LOADS": "tma", "PEEL": 1, "maxnreg": maxnreg}


def supports_heads(d: int, dv: int, itemsize: int) -> bool:
    """Return whether the kernel takes these head sizes, in a dtype of this many bytes."""
    block_d, block_dv = head_blocks(d, dv)
    # The output is stored through the queries' buffer, so their tiles must be equally wide.
    tiles_suit = block_d == block_dv and block_d * itemsize >= _SWIZZLE_BYTES
    return itemsize == _ITEMSIZE and tiles_suit and d * itemsize % 16 == dv * itemsize % 16 == 0


def can_run(config: Config, q: Operand, k: Operand, v: Operand, out: Operand) -> bool:
    """Return whether a config selects this kernel, and the kernel takes these operands."""
    return (
        bool(config.get("WARP_SPECIALIZE"))
        and supports_heads(q.layout.sizes[3], v.layout.sizes[3], q.tensor.element_size())
        and load_style("tma", q, k, v, out) == "tma"
    )


def portable_config(config: Config) -> Config:
    """Return a config for the portable kernel. In place of this kernel, each program runs one consumer's tile."""
    portable = {name: value for name, value in config.items() if name not in KNOBS_WHEN_OFF}
    return portable | {"maxnreg": None} if config.get("WARP_SPECIALIZE") else portable


def query_stages(config: Config, block_d: int) -> int:
    """Return how many query tiles, up to two, fit in shared memory beside the keys and values. It may be none."""
    kv_bytes = 2 * config["num_stages"] * config["BLOCK_N"] * block_d * _ITEMSIZE
    return min(max(_MAX_SHARED_BYTES - kv_bytes, 0) // (config["CONSUMERS"] * _CONSUMER_ROWS * block_d * _ITEMSIZE), 2)


def launch(
    config: Config,
    q: Operand,
    k: Operand,
    v: Operand,
    out: Operand,
    lse: Tensor | None,
    packing: Packing | None,
    score_arguments: dict[str, Any],
) -> None:
    """Fill `out` and `lse`, for a dense batch if there is no `packing`."""
    from tuner_kernels.attention.kernels.warp_specialized import warp_specialized_attention_kernel

    config, device = KNOBS_WHEN_OFF | config, q.tensor.device
    (b, h, sq, d), (_, hkv, sk, dv) = q.layout.sizes, v.layout.sizes
    block_m, block_n, block_d = config["CONSUMERS"] * _CONSUMER_ROWS, config["BLOCK_N"], head_blocks(d, dv)[0]
    fixed = fixed_knobs(config["CONSUMERS"])
    seqs, ragged = len(packing.cu_q) - 1 if packing else b, packing is not None
    tiles = h * (sq // block_m + seqs if ragged else b * cdiv(sq, block_m))
    programs = min(tiles, hardware_of(device).cores) if config["PERSISTENT"] else tiles
    launcher(warp_specialized_attention_kernel, programs, device, "tma")(
        Q=_descriptor(q, _CONSUMER_ROWS, block_d, ragged),
        K=_descriptor(k, block_n, block_d, ragged),
        V=_descriptor(v, block_n, block_d, ragged),
        Out=_descriptor(out, _CONSUMER_ROWS, block_d, ragged),
        Lse=lse,
        **dict(zip(("CuQ", "UsedQ", "CuK", "UsedK"), packing or (None,) * 4, strict=True)),
        tiles=tiles,
        seqs=seqs,
        heads=h,
        group=h // hkv,
        sq=sq,
        sk=sk,
        keys_in_l2=config["L2_MIB"] * 2**20 // ((d + dv) * _ITEMSIZE),
        **score_arguments,
        BLOCK_N=block_n,
        BLOCK_D=block_d,
        CONSUMERS=config["CONSUMERS"],
        # A config that is too large gets Triton's own error.
        Q_STAGES=max(query_stages(config, block_d), 1),
        KV_STAGES=max(config["num_stages"], 1),
        num_stages=config["num_stages"],
        num_warps=fixed["num_warps"],
        maxnreg=fixed["maxnreg"],
    )


def _descriptor(x: Operand, rows: int, cols: int, ragged: bool) -> Any:
    """Return Gluon's TMA descriptor for tiles of this size."""
    fields_of = _descriptor_fields.__wrapped__ if recorder.get() else _descriptor_fields
    kind, fields = fields_of(x.layout.sizes, x.strides, x.tensor.dtype, rows, cols, ragged)
    return descriptor(fields, x.tensor, kind)


@functools.lru_cache(_MAX_CACHED_LAYOUTS)
def _descriptor_fields(
    sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, rows: int, cols: int, ragged: bool
) -> tuple[type, dict[str, Any]]:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
    from triton.tools.ragged_tma import create_ragged_descriptor

    shape, steps, block = [*sizes], [*strides, 1], [1, 1, rows, cols]
    if ragged:
        # Its coordinates say where a sequence ends. Past that lies another sequence, or memory that may hold NaN.
        heads = torch.empty_strided(shape[1:], steps[1:], dtype=dtype, device="meta")
        plain = create_ragged_descriptor(heads, block[1:], ragged_dim=1)
        shape, steps, block = plain.shape, plain.strides, plain.block_shape
    layout = NVMMASharedLayout(_SWIZZLE_BYTES, 8 * _ITEMSIZE, rank=len(block))
    base = torch.empty(0, dtype=dtype, device="meta")
    return TensorDescriptor, vars(TensorDescriptor(base, shape, steps, block, layout))
