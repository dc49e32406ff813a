"""The `attn-decode` template: a few new queries over a KV cache."""

from typing import Any

import torch

from tuner_kernels.attention import cost, launch, peers, reference, splits
from tuner_kernels.attention import shapes as keys
from tuner_kernels.attention.cache import Cache, Start
from tuner_kernels.attention.samples import indices, normal, paged_cache
from tuner_kernels.backends import Planner
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.common.operands import cdiv
from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Key, Shape, Space
from tuner_kernels.version import BuiltinTemplate


def _filled(shape: Shape) -> int:
    return max(round(shape["fill"] * shape["sk"]), 1)


def _check(shape: Shape) -> None:
    keys.check_heads(shape)
    if not 0 < shape["fill"] <= 1:
        raise ValueError(f"fill={shape['fill']} is not a share of the cache: give a number above 0, up to 1")
    if shape["page"] and shape["sk"] % shape["page"]:
        raise ValueError(f"sk={shape['sk']} is a paged cache's capacity: make it a multiple of page={shape['page']}")


def _host_knobs(shape: Shape, hardware: Hardware) -> Space:
    group = shape["h"] // shape["hkv"]
    programs = shape["b"] * shape["hkv"] * cdiv(shape["sq"] * group, 64)
    seen = min(shape["window"] or shape["sk"], shape["sk"])
    # Intel's decode configs have one or two warps, and an Xe core runs 32 of them.
    per_core = 8 if hardware.backend == "xpu" else 1
    return {"PACK": [1, 0] if group > 1 else [1], "SPLITS": splits.counts(programs, seen, hardware, per_core)}


def _inputs(shape: Shape, device: torch.device) -> tuple[Any, ...]:
    if shape["page"]:
        cache = paged_cache(shape, device, [shape["sk"]] * shape["b"])
    else:
        cache = Cache(normal(shape, device, "b", "sk", "hkv", "d"), normal(shape, device, "b", "sk", "hkv", "dv"))
    lengths = Start(indices([_filled(shape)] * shape["b"], device))
    return normal(shape, device, "b", "sq", "h", "d"), cache, lengths, None, keys.scoring_of(shape, causal=True)


def _bytes(s: Shape) -> int:
    seen = min(_filled(s), s["window"] + s["sq"] - 1) if s["window"] else _filled(s)
    return s["b"] * (s["sq"] * s["h"] + seen * s["hkv"]) * (s["d"] + s["dv"]) * itemsize(s["dtype"])


attn_decode = BuiltinTemplate(
    name="attn-decode",
    version=1,
    revisions={"xpu": 1, "hip": 1},
    shape={
        "b": Key(int, 1),
        **keys.HEADS,
        "sq": Key(int, 1),
        "sk": int,
        **keys.HEAD_SIZES,
        **keys.PAGE,
        **keys.SCORES,
        **keys.DTYPE,
        "fill": Key(float, 1.0, sample=True),
    },
    short_form=("b", "h", "sk", "d"),
    example={"b": 1, "h": 4, "hkv": 1, "sk": 192, "d": 32},
    check_shape=_check,
    **Planner("decode", keys.aligned, cost.decode, _host_knobs).fields(),
    host_knobs=("PACK", "SPLITS"),
    inputs=_inputs,
    launch=launch.decode,
    reference=lambda *inputs: reference.decode(*inputs)[0],
    flops=lambda s: s["b"] * keys.flops(s, s["sq"], _filled(s), causal=True),
    bytes=_bytes,
    peers=peers.decode,
)
