"""Block layouts for `attn-sparse` shapes: a local band, and every so many columns, as in Phi-3-small."""

import bisect
import math

import torch
from torch import Tensor

from tuner_kernels.common.operands import cdiv
from tuner_kernels.template import Shape

_PHI_3_SMALL = {"local": 16, "stride": 8}
# A pattern stands in for any layout of about its density.
_NEAR = 0.05
# Enough for a pattern near any density.
_AMPLE_BLOCKS = 64


def density(blocks: int, most_listed: int) -> float:
    """The fullest layout's share of the causal blocks, which the index tensors' shapes give away."""
    return round(most_listed / (blocks * (blocks + 1) // 2), 2)


def derive(given: Shape) -> Shape:
    """Fills in the density from a pattern, or a pattern from the density."""
    if (sk := given.get("sk", given.get("s"))) is None or "h" not in given:
        return given
    shape = {"blocks": cdiv(sk, given.get("block", 64)), "layouts": math.gcd(given["h"], 8)} | given
    if sought := "density" in given and not given.keys() & _PHI_3_SMALL.keys():
        shape["stride"] = math.ceil(2 / max(given["density"], 0.01))
        widths = range(1, shape["blocks"])
        shape["local"] = 1 + bisect.bisect_left(widths, given["density"], key=lambda n: _density(shape | {"local": n}))
    shape = _PHI_3_SMALL | shape
    found = _density(shape)
    if abs(given.get("density", found) - found) > _NEAR:
        if sought and "blocks" not in given and shape["blocks"] < _AMPLE_BLOCKS:
            # A short sequence uses only the first rows of a layout, and the density is that of the whole.
            return derive(given | {"blocks": _AMPLE_BLOCKS})
        raise ValueError(
            f"density={given['density']} is far from the pattern's {found}: drop it, or change the pattern"
        )
    return shape | {"density": round(given.get("density", found), 2)}


def masks(shape: Shape) -> Tensor:
    """[layouts, blocks, blocks]."""
    blocks, layouts = torch.arange(shape["blocks"]), torch.arange(shape["layouts"])[:, None, None]
    r, c, step = blocks[:, None], blocks[None, :], max(shape["stride"] // shape["layouts"], 1)
    return (c <= r) & ((r - c < shape["local"]) | ((c + layouts * step + 1) % shape["stride"] == 0))


def csr(listed: Tensor) -> tuple[Tensor, Tensor]:
    """Row offsets, and columns padded with -1."""
    offsets = torch.nn.functional.pad(listed.sum(2).cumsum(1), (1, 0))
    columns = torch.nn.utils.rnn.pad_sequence([mask.nonzero()[:, 1] for mask in listed], True, -1)
    return offsets.int(), columns.int()


def _density(shape: Shape) -> float:
    return density(shape["blocks"], int(masks(shape).sum((1, 2)).max()))
