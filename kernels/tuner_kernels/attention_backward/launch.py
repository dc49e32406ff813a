"""Launches attention's backward pass with a given config. `backward` is the `launch` of both templates."""

from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention.inputs import Packing, ScoreOptions, Tags
from tuner_kernels.attention.launch import L2_BYTES, tag_summary, zero_unused_rows
from tuner_kernels.attention.launch_arguments import broadcast_strides, score_arguments
from tuner_kernels.attention.shapes import head_blocks
from tuner_kernels.attention_backward.inputs import Outputs
from tuner_kernels.attention_backward.kernels.gradients import (
    STATS_ALIGNMENT,
    attention_dkdv_kernel,
    attention_dq_kernel,
)
from tuner_kernels.attention_backward.kernels.sum_splits import sum_splits_kernel
from tuner_kernels.common.operands import BSHD, THD, Operand, cdiv, launcher, load_style
from tuner_kernels.runtime.launch_options import LAUNCH_OPTIONS
from tuner_kernels.template import Config

# The elements in one program's tile, in the kernels that only move memory.
_COPY_TILE = 4096
# Each stage of a TMA load must start at a multiple of 128 bytes in shared memory, which is this many fp32 values.
_MIN_TMA_STATS = 32
_BHSD = (0, 1, 2, 3)


def backward(
    config: Config,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    outputs: Outputs,
    packing: Packing | None,
    tags: Tags | None,
    options: ScoreOptions,
    deterministic: bool = False,
    delta: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v, which are [b, s, heads, _], or with `packing` [tokens, heads, _].

    `deterministic` overrides the config's ATOMIC. If `delta` is given, contiguous and of the log-sum-exp's shape, it
    receives each query's sum(dout * out) - dlse. Sinks need nothing here, since the log-sum-exp includes them.
    """
    atomic, splits = bool(config["ATOMIC"]) and not deterministic, min(config["SPLITS"], q.shape[-2] // k.shape[-2])
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    # What several programs add to is kept in fp32 until they have all ended.
    dq_sum = q.new_empty(q.shape, dtype=torch.float32) if atomic else dq
    dk_parts, dv_parts = (_new_parts(x, splits) for x in (dk, dv))

    tensors = {"Q": q, "K": k, "V": v, "Out": outputs.out, "DOut": outputs.dout}
    tensors |= {"DQ": dq_sum, "DK": dk_parts, "DVal": dv_parts}
    call = _Call(config, tensors, packing, tags)
    arguments = _mask_arguments(packing, tags, options, q.shape[-3], k.shape[-3])
    call.launch_dq(arguments, outputs, delta, atomic)
    call.launch_dkdv(arguments, splits, atomic)

    if atomic:
        _sum_splits(dq_sum, dq, 1, options.scale)
    if splits > 1:
        _sum_splits(dk_parts, dk, splits, 1.0)
        _sum_splits(dv_parts, dv, splits, 1.0)
    if packing:
        assert packing.cu_k is not None
        zero_unused_rows(dq, None, packing.cu_q, packing.used_q)
        zero_unused_rows(dk, None, packing.cu_k, packing.used_k)
        zero_unused_rows(dv, None, packing.cu_k, packing.used_k)
    return dq, dk, dv


class _Call:
    """One call's operands, sizes and load styles, from which both kernels' arguments follow."""

    def __init__(self, config: Config, tensors: dict[str, Tensor], packing: Packing | None, tags: Tags | None) -> None:
        q, v = tensors["Q"], tensors["V"]
        self.config, self.packing, self.tags, self.device = config, packing, tags, q.device
        (self.sq, self.h, d), (self.sk, self.hkv, dv) = q.shape[-3:], v.shape[-3:]
        self.seqs, self.row_bytes = len(packing.cu_q) - 1 if packing else len(q), (d + dv) * q.element_size()
        self.operands = {name: Operand(x, THD if packing else BSHD) for name, x in tensors.items()}
        self.loads = load_style(config["LOADS"], *self.operands.values())
        # A TMA descriptor spans all packed sequences, so a program's own tiles would run on into the next one.
        self.stores = "pointers" if packing and self.loads == "tma" else self.loads
        # Outside a loop, Triton waits for each TMA load before it starts the next. Pointer loads overlap.
        self.row_loads = "pointers" if self.loads == "tma" else self.loads
        self.block_d, self.block_dv = head_blocks(d, dv)
        units = self.sq // STATS_ALIGNMENT.value + self.seqs if packing else cdiv(self.sq, STATS_ALIGNMENT.value)
        stats_shape = 1 if packing else self.seqs, self.h, 1, units * STATS_ALIGNMENT.value
        self.lse2, self.delta = (q.new_empty(stats_shape, dtype=torch.float32) for _ in range(2))
        self.common: dict[str, Any] = {
            **{name: config[name] for name in (*LAUNCH_OPTIONS, "PEEL") if name in config},
            "seqs": self.seqs,
            "heads": self.h,
            "group": self.h // self.hkv,
            "sq": self.sq,
            "sk": self.sk,
            "stats_units": units,
            "D": d,
            "DV": dv,
            "BLOCK_D": self.block_d,
            "BLOCK_DV": self.block_dv,
            "LOADS": self.loads,
            "STORES": self.stores,
        }

    def launch_dq(self, arguments: dict[str, Any], outputs: Outputs, delta: Tensor | None, atomic: bool) -> None:
        """Launch the kernel that computes delta and dQ, or with `atomic` clears dQ."""
        m, n, common = self.config["DQ_BLOCK_M"], self.config["DQ_BLOCK_N"], self.common
        if atomic:
            # It then only moves memory, and one binary serves every config.
            m, n = _COPY_TILE // max(self.block_d, self.block_dv), 0
            common = {name: value for name, value in common.items() if name not in LAUNCH_OPTIONS}
            common |= {"LOADS": "pointers", "STORES": "pointers", "PEEL": 0}
        launcher(attention_dq_kernel, self._tiles(self.sq, m) * self.h, self.device, self.loads)(
            **common,
            **arguments,
            **self._tensors(("Q", "Out", "DOut"), self.row_loads, m),
            **self._tensors(("DQ",), common["STORES"], m),
            **self._tensors(("K", "V"), common["LOADS"], n),
            Lse2=self.lse2,
            Delta=self.delta,
            DeltaOut=delta,
            Lse=outputs.lse,
            DLse=outputs.dlse,
            lse_head_stride=outputs.lse.stride(0) if self.packing else self.sq,
            lse_row_stride=outputs.lse.stride(-1),
            Summary=tag_summary(self.tags.k, self.packing.cu_k, self.seqs, n)
            if self.tags and self.packing and n
            else None,
            heads_in_l2=self._heads_in_l2(self.sk * self.row_bytes, self.h // self.hkv, self.h),
            ZERO_DQ=atomic,
            ROW_LOADS=self.row_loads,
            DQ_BLOCK_M=m,
            DQ_BLOCK_N=n,
        )

    def launch_dkdv(self, arguments: dict[str, Any], splits: int, atomic: bool) -> None:
        """Launch the kernel that computes dK and dV, and with `atomic` adds to dQ."""
        m, n, parts = self.config["BLOCK_M"], self.config["BLOCK_N"], self.hkv * splits
        dq = self._tensors(("DQ",), self.loads, m) if atomic else {"DQ": None, "dq_strides": None}
        # With atomics, keys that come through pointers would take shared memory twice.
        row_loads = self.stores if atomic else self.row_loads
        stats_loads = self.loads if m >= _MIN_TMA_STATS else "pointers"
        # A head's programs share its Q and dO, and with atomics also its dQ in fp32.
        shared_bytes = self.sq * (self.row_bytes + 4 * self.common["D"] * atomic)
        launcher(attention_dkdv_kernel, self._tiles(self.sk, n) * parts, self.device, self.loads)(
            **self.common,
            **arguments,
            **self._tensors(("K", "V"), row_loads, n),
            **self._tensors(("DK", "DVal"), self.stores, n),
            **self._tensors(("Q", "DOut"), self.loads, m),
            **dq,
            Lse2=Operand(self.lse2, _BHSD).argument(stats_loads, 1, m),
            Delta=Operand(self.delta, _BHSD).argument(stats_loads, 1, m),
            STATS_TMA=stats_loads == "tma",
            Summary=tag_summary(self.tags.q, self.packing.cu_q, self.seqs, m) if self.tags and self.packing else None,
            splits=splits,
            heads_in_l2=self._heads_in_l2(shared_bytes, 1, parts),
            ATOMIC=atomic,
            ROW_LOADS=row_loads,
            BLOCK_M=m,
            BLOCK_N=n,
        )

    def _tensors(self, names: tuple[str, ...], loads: str, rows: int) -> dict[str, Any]:
        """Return the kernel arguments of these operands, for tiles of this many rows."""
        found = {}
        for name in names:
            strides, has_dv = _OPERANDS[name]
            found[name] = self.operands[name].argument(loads, rows, self.block_dv if has_dv else self.block_d)
            found[strides] = self.operands[name].strides
        return found

    def _tiles(self, length: int, rows: int) -> int:
        return length // rows + self.seqs if self.packing else cdiv(length, rows) * self.seqs

    def _heads_in_l2(self, shared_bytes: int, sharing: int, heads: int) -> int:
        """Return how many heads run at the same time, if each `sharing` of them read the same `shared_bytes`."""
        return min(max(L2_BYTES // shared_bytes, 1) * sharing, self.seqs * heads)


# By each operand's argument: the argument for its strides, and whether it has the values' head size.
_OPERANDS = {
    "Q": ("q_strides", False),
    "K": ("k_strides", False),
    "V": ("v_strides", True),
    "Out": ("o_strides", True),
    "DOut": ("do_strides", True),
    "DQ": ("dq_strides", False),
    "DK": ("dk_strides", False),
    "DVal": ("dv_strides", True),
}


def _mask_arguments(
    packing: Packing | None, tags: Tags | None, options: ScoreOptions, sq: int, sk: int
) -> dict[str, Any]:
    """Return the kernel arguments that say which keys a query sees, and how its scores are scaled."""
    slope_strides = None if options.slopes is None else broadcast_strides(options.slopes)
    arguments = score_arguments(options, sq, sk) | {"Slopes": options.slopes, "slope_strides": slope_strides}
    arguments |= zip(("CuQ", "UsedQ", "CuK", "UsedK"), packing or (None,) * 4, strict=True)
    if tags is None:
        return arguments | {"QTags": None, "KTags": None, "UPPER": False}
    triangle = {"left": 0, "right": sk} if tags.upper else {"right": 0}
    return arguments | triangle | {"QTags": tags.q, "KTags": tags.k, "UPPER": tags.upper}


def _new_parts(x: Tensor, splits: int) -> Tensor:
    """Return a tensor with `splits` fp32 heads for each of x's, or x itself if there is one split."""
    return x if splits == 1 else x.new_empty((*x.shape[:-2], x.shape[-2] * splits, x.shape[-1]), dtype=torch.float32)


def _sum_splits(parts: Tensor, out: Tensor, splits: int, scale: float) -> None:
    d = out.shape[-1]
    rows, block_d = out.numel() // d, head_blocks(d, d)[0]
    launcher(sum_splits_kernel, cdiv(rows, _COPY_TILE // block_d), out.device)(
        Parts=parts, Out=out, rows=rows, splits=splits, scale=scale, D=d, BLOCK_D=block_d, ROWS=_COPY_TILE // block_d
    )
