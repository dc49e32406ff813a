"""The structured input that the backward pass's launcher, reference and baselines all take."""

from typing import NamedTuple

from torch import Tensor


class Outputs(NamedTuple):
    """What the forward pass returned, and the gradient of each."""

    out: Tensor
    lse: Tensor  # [b, h, sq] and contiguous, or for packed sequences [h, tokens] with any strides
    dout: Tensor
    dlse: Tensor | None = None  # with the strides of `lse`
