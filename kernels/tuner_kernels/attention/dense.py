"""The `attn` template: sequences of one length."""

from typing import Any

import torch

from tuner_kernels.attention import keys, peers, reference
from tuner_kernels.attention.scoring import Scoring, band, positive_scale
from tuner_kernels.dtypes import DTYPES, itemsize
from tuner_kernels.jit.dense import dense_attention_kernel
from tuner_kernels.operands import Operand, cdiv, head_blocks, load_style, start
from tuner_kernels.sampling import sampled_rows
from tuner_kernels.template import Config, Key, Shape, Template
from tuner_kernels.vendors import Planner

Tensor = torch.Tensor

BSHD = (0, 2, 1, 3)

# Heads run together while their keys and values fit this much cache.
_CACHE_BYTES = 16 * 2**20


def launch(config: Config, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, lse: Tensor | None = None) -> Tensor:
    """q [b, sq, h, d], k [b, sk, hkv, d] and v [b, sk, hkv, dv] give [b, sq, h, dv], and fill `lse` [b, h, sq]."""
    (b, sq, h, d), (_, sk, hkv, dv) = q.shape, v.shape
    out = q.new_empty((b, sq, h, dv))
    q, scale = positive_scale(q, scoring.scale)
    queries, keys_, values, outputs = (Operand(x, BSHD) for x in (q, k, v, out))
    m, n, loads = config["BLOCK_M"], config["BLOCK_N"], load_style(config["LOADS"], queries, keys_, values, outputs)
    wide, v_wide = head_blocks(d, dv)
    together = min(max(_CACHE_BYTES // max(sk * (d + dv) * k.element_size(), 1), 1) * (h // hkv), b * h)
    start(dense_attention_kernel, b * h * cdiv(sq, m), q.device, loads)(
        *queries.tiled(loads, m, wide), *keys_.tiled(loads, n, wide),
        *values.tiled(loads, n, v_wide), *outputs.tiled(loads, m, v_wide),
        lse, b, h, h // hkv, sq, sk, *band(scoring, sq, sk), together, scale, scoring.softcap or None,
        d, dv, wide, v_wide, **config | {"LOADS": loads},
    )  # fmt: skip
    return out


def _inputs(shape: Shape, device: torch.device) -> tuple[Any, ...]:
    def normal(*names: str) -> Tensor:
        return torch.randn([shape[name] for name in names], dtype=DTYPES[shape["dtype"]], device=device)

    q, k, v = normal("b", "sq", "h", "d"), normal("b", "sk", "hkv", "d"), normal("b", "sk", "hkv", "dv")
    return q, k, v, keys.scoring_of(shape, shape["causal"])


def _sample(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[tuple[Any, ...], Any]:
    rows = sampled_rows(q.shape[1], q.device)
    return (q, k, v, scoring, rows), lambda out: out[:, rows]


def _flops(s: Shape) -> int:
    return 2 * s["b"] * s["h"] * keys.pairs(s["sq"], s["sk"], keys.scoring_of(s, s["causal"])) * (s["d"] + s["dv"])


def _bytes(s: Shape) -> int:
    return s["b"] * (s["sq"] * s["h"] + s["sk"] * s["hkv"]) * (s["d"] + s["dv"]) * itemsize(s["dtype"])


_planner = Planner("attention", keys.aligned)

attn = Template(
    name="attn",
    shape={
        "b": Key(int, 1),
        **keys.HEADS,
        "sq": Key(int, same_as="s"),
        "sk": Key(int, same_as="s"),
        **keys.HEAD_SIZES,
        "causal": Key(int, 0, choices=(0, 1)),
        **keys.SCORES,
        **keys.DTYPE,
    },
    short_form=("b", "h", "s", "d"),
    example={"h": 2, "hkv": 1, "s": 96, "d": 32, "causal": 1},
    check_shape=keys.check_heads,
    space=_planner.space,
    default=_planner.default,
    legal=_planner.legal,
    picks=_planner.picks,
    inputs=_inputs,
    launch=launch,
    reference=lambda *inputs: reference.dense(*inputs)[0],
    sample=_sample,
    flops=_flops,
    bytes=_bytes,
    peers=peers.sdpa,
)
