"""The shape keys and rules that attention templates share."""

import torch

from tuner_kernels.attention.scoring import Scoring
from tuner_kernels.common.dtypes import DTYPES, NAMES, itemsize
from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config, Key, Shape

MAX_HEAD_SIZE = 256

HEADS = {"h": Key(int), "hkv": Key(int, same_as="h")}
HEAD_SIZES = {"d": Key(int, exact=True), "dv": Key(int, same_as="d", exact=True)}
SCORES = {"window": Key(int, 0, minimum=0), "softcap": Key(float, 0.0, minimum=0)}
PAGE = {"page": Key(int, 0, minimum=0)}
DTYPE = {"dtype": Key(str, "bf16", choices=tuple(DTYPES))}


def check_heads(shape: Shape) -> None:
    if shape["hkv"] < 1 or shape["h"] % shape["hkv"]:
        raise ValueError(f"h={shape['h']} is not a multiple of hkv={shape['hkv']}: choose an hkv that divides it")
    for name in HEAD_SIZES:
        if not 1 <= shape.get(name, 1) <= MAX_HEAD_SIZE:
            raise ValueError(f"head size {name}={shape[name]} is not supported: use 1 to {MAX_HEAD_SIZE}")


def aligned(config: Config, shape: Shape, hardware: Hardware) -> bool:
    """Descriptors need rows that are a multiple of 16 bytes. In a paged cache, each key tile needs its own."""
    if config["LOADS"] == "pointers":
        return True
    if shape.get("page") and (config["LOADS"] == "tma" or shape["page"] % config["BLOCK_N"]):
        return False
    return all(shape.get(name, 0) * itemsize(shape["dtype"]) % 16 == 0 for name in HEAD_SIZES)


def scoring_of(shape: Shape, causal: bool) -> Scoring:
    """A window of w is w keys ending at the query's own, and without `causal` as many that start at it."""
    reach = shape["window"] - 1
    return Scoring(shape["d"] ** -0.5, reach, 0 if causal else reach, shape["softcap"])


def key_of(q: torch.Tensor, v: torch.Tensor, scoring: Scoring) -> Shape:
    """The keys that the flash ops share."""
    (h, d), (hkv, dv) = q.shape[-2:], v.shape[-2:]
    scores = {"window": max(scoring.left + 1, 0), "softcap": scoring.softcap}
    return {"h": h, "hkv": hkv, "d": d, "dv": dv, **scores, "dtype": NAMES[q.dtype]}


def flops(shape: Shape, sq: int, sk: int, causal: bool) -> int:
    """Of one sequence."""
    return 2 * shape["h"] * pairs(sq, sk, scoring_of(shape, causal)) * (shape["d"] + shape["dv"])


def pairs(sq: int, sk: int, scoring: Scoring) -> int:
    """How many query-key pairs are visible."""

    def up_to(offset: int) -> int:
        # The sum over queries of clamp(p + offset + 1, 0, sk), for p from sk - sq to sk - 1.
        def ramp(n: int) -> int:
            return max(n, 0) * (n + 1) // 2

        top = sk + offset
        return ramp(top) - ramp(top - sq) - ramp(top - sk) + ramp(top - sq - sk)

    ahead = up_to(scoring.right) if scoring.right >= 0 else sq * sk
    return ahead - (up_to(-scoring.left - 1) if scoring.left >= 0 else 0)
