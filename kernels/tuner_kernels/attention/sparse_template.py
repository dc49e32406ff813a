"""The `attn-sparse` template: block-sparse causal attention, with its cache append."""

from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import cost, flex, launch, patterns, reference, splits
from tuner_kernels.attention import shapes as keys
from tuner_kernels.attention.cache import Cache, Rotary
from tuner_kernels.attention.launch import Layouts
from tuner_kernels.attention.samples import indices, normal
from tuner_kernels.backends import Planner
from tuner_kernels.common.dtypes import DTYPES, itemsize
from tuner_kernels.common.operands import cdiv
from tuner_kernels.hardware import Hardware
from tuner_kernels.sampling import sampled_rows
from tuner_kernels.template import Config, Key, Shape, Space
from tuner_kernels.version import BuiltinTemplate


def check_block(block: int) -> None:
    if block < 16 or block % 16:
        raise ValueError(f"the sparse block size is {block}: use a multiple of 16")


def _check(shape: Shape) -> None:
    keys.check_heads(shape)
    check_block(shape["block"])
    if not shape["sq"] <= shape["sk"] <= shape["blocks"] * shape["block"]:
        raise ValueError(f"sk={shape['sk']} counts the new tokens too: keep it from sq up to blocks x block")
    if shape["h"] % shape["layouts"] or (shape["rotary"] and shape["d"] % 2):
        raise ValueError("h must be a multiple of layouts, and with rotary d must be even: change one of them")


def _legal(config: Config, shape: Shape, hardware: Hardware) -> bool:
    whole = all(shape["block"] % config[name] == 0 for name in ("BLOCK_M", "BLOCK_N"))
    return whole and keys.aligned(config, shape, hardware)


def _host_knobs(shape: Shape, hardware: Hardware) -> Space:
    programs = shape["b"] * shape["h"] * cdiv(shape["sq"], shape["block"])
    return {"SPLITS": splits.counts(programs, int(shape["sk"] * shape["density"]), hardware)}


def _inputs(shape: Shape, device: torch.device) -> tuple[Any, ...]:
    q, k, v = (normal(shape, device, "b", "sq", heads, "d") for heads in ("h", "hkv", "hkv"))
    cache = Cache(*(normal(shape, device, "b", "hkv", "sk", "d").transpose(1, 2) for _ in range(2)))
    offsets, columns = patterns.csr(patterns.masks(shape))
    rotary = None
    if shape["rotary"]:
        angles = 2 * torch.pi * torch.rand(shape["sk"], shape["d"] // 2)
        cos, sin = (table.to(device, DTYPES[shape["dtype"]]) for table in (angles.cos(), angles.sin()))
        rotary = Rotary(cos, sin, interleaved=False)
    layouts, lengths = Layouts(offsets.to(device), columns.to(device), shape["block"]), [shape["sk"]] * shape["b"]
    return q, k, v, cache, layouts, indices(lengths, device), shape["sq"] == shape["sk"], rotary, shape["d"] ** -0.5


def _sample(q: Tensor, *others: Any) -> tuple[tuple[Any, ...], Any]:
    rows = sampled_rows(q.shape[1], q.device)
    return (q, *others, rows), lambda result: (result[0][:, rows], *result[1:])


def _flops(s: Shape) -> float:
    p = torch.arange(s["sk"] - s["sq"], s["sk"])
    # Of the diagonal block a query sees only the keys up to its own.
    seen = patterns.masks(s).sum(2)[:, p // s["block"]] * s["block"] - (s["block"] - 1 - p % s["block"])
    return 4 * s["b"] * s["h"] * s["d"] * seen.sum().item() / s["layouts"]


def _bytes(s: Shape) -> float:
    """Queries and outputs, the append, and the cached blocks that some head of each group lists."""
    past = s["sk"] - s["sq"]
    listed = patterns.masks(s)[:, past // s["block"] : cdiv(s["sk"], s["block"]), : cdiv(past, s["block"])].any(1)
    blocks = listed[torch.arange(s["h"]) % s["layouts"]].unflatten(0, (s["hkv"], -1)).any(1).sum().item()
    return 2 * s["b"] * (s["sq"] * (s["h"] + 2 * s["hkv"]) + blocks * s["block"]) * s["d"] * itemsize(s["dtype"])


attn_sparse = BuiltinTemplate(
    name="attn-sparse",
    version=1,
    revisions={"xpu": 1, "hip": 1},
    shape={
        "b": Key(int, 1),
        **keys.HEADS,
        "sq": Key(int, same_as="s"),
        "sk": Key(int, same_as="s"),
        "d": Key(int, exact=True),
        "block": Key(int, 64, exact=True),
        "density": Key(float, minimum=0),
        "rotary": Key(int, 0, choices=(0, 1)),
        **keys.DTYPE,
        **{name: Key(int, sample=True) for name in ("blocks", "layouts", "local", "stride")},
    },
    derive=patterns.derive,
    example={"h": 2, "hkv": 1, "s": 96, "d": 32, "block": 32, "local": 1, "stride": 2, "rotary": 1},
    check_shape=_check,
    **Planner("attention", _legal, cost.sparse, _host_knobs).fields(),
    host_knobs=("SPLITS",),
    inputs=_inputs,
    launch=launch.sparse,
    reference=reference.sparse,
    sample=_sample,
    flops=_flops,
    bytes=_bytes,
    peers=flex.peers,
)
