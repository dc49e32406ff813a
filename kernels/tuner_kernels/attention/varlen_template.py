"""The `attn-varlen` template: packed sequences, under a band or a tag mask."""

import itertools
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import cost, launch, lengths, peers, reference
from tuner_kernels.attention import shapes as keys
from tuner_kernels.attention.cache import Cache
from tuner_kernels.attention.launch import Packing, Tags
from tuner_kernels.attention.samples import indices, normal, paged_cache
from tuner_kernels.backends import Planner
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.hardware import Hardware
from tuner_kernels.sampling import sampled_rows
from tuner_kernels.template import Config, Key, Shape
from tuner_kernels.version import BuiltinTemplate


def _tagged(shape: Shape) -> bool:
    return shape["mask"].startswith("tags")


def _check(shape: Shape) -> None:
    keys.check_heads(shape)
    if _tagged(shape) and (shape["window"] or shape["softcap"] or shape["page"]):
        raise ValueError(f"mask={shape['mask']} takes no window, softcap or page: drop them")


def _legal(config: Config, shape: Shape, hardware: Hardware) -> bool:
    # Tiles that tags mask always run in a loop of their own.
    return keys.aligned(config, shape, hardware) and (config["PEEL"] or not _tagged(shape))


def _inputs(shape: Shape, device: torch.device) -> tuple[Any, ...]:
    sizes = lengths.of(shape)
    cu = indices([0, *itertools.accumulate(sizes)], device)
    if shape["page"]:
        cache = paged_cache(shape, device, sizes)
    else:
        cache = Cache(normal(shape, device, "tokens", "hkv", "d"), normal(shape, device, "tokens", "hkv", "dv"))
    tags = None
    if _tagged(shape):
        values = torch.cat([_tags(size, shape["groups"]) for size in sizes]).to(device)
        tags = Tags(values, values, shape["mask"] == "tags-upper")
    scoring = keys.scoring_of(shape, shape["mask"] == "causal")
    return normal(shape, device, "tokens", "h", "d"), cache, Packing(cu, None, cu, None), tags, scoring


def _tags(length: int, groups: int) -> Tensor:
    """Equal runs tagged 0 to `groups`; or with no groups, as in Intel's benchmark, a 1 and then all 0."""
    positions = torch.arange(length)
    return positions * (groups + 1) // max(length, 1) if groups else (positions == 0).long()


def _sample(q: Tensor, *others: Any) -> tuple[tuple[Any, ...], Any]:
    rows = sampled_rows(len(q), q.device)
    return (q, *others, rows), lambda out: out[rows]


attn_varlen = BuiltinTemplate(
    name="attn-varlen",
    version=1,
    revisions={"xpu": 1, "hip": 1},
    shape={
        "tokens": int,
        "seqs": int,
        "max": int,
        **keys.HEADS,
        **keys.HEAD_SIZES,
        "mask": Key(str, "none", choices=("none", "causal", "tags-upper", "tags-lower")),
        **keys.SCORES,
        **keys.PAGE,
        **keys.DTYPE,
        "cv": Key(float, 0.0, minimum=0, sample=True),
        "groups": Key(int, 0, minimum=0, sample=True),
        "lengths": Key(str, sample=True),
    },
    derive=lengths.derive,
    example={"lengths": "70/0/33", "h": 2, "hkv": 1, "d": 32, "mask": "causal"},
    check_shape=_check,
    **Planner("attention", _legal, cost.varlen).fields(),
    inputs=_inputs,
    launch=launch.varlen,
    reference=lambda *inputs: reference.varlen(*inputs)[0],
    sample=_sample,
    flops=lambda s: sum(keys.flops(s, size, size, s["mask"] != "none") for size in lengths.of(s)),
    bytes=lambda s: s["tokens"] * (s["h"] + s["hkv"]) * (s["d"] + s["dv"]) * itemsize(s["dtype"]),
    peers=peers.flash_varlen,
)
