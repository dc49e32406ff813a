"""Random legal configs, and a comparison that owes nothing to the tuner's own check."""

import torch

from tuner import shapes
from tuner_kernels.vendors import hardware_of

# The worst error allowed, as a share of the output's largest value.
LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def random_config(chance, template, given, device):
    shape, hardware = shapes.complete(template, given), hardware_of(device)
    space = dict(template.space_for(shape, hardware))
    if "tma" in space["LOADS"]:
        # Intel's load style runs on any GPU that has descriptors, which is as near as it gets to a real test.
        space["LOADS"] = ["pointers", "descriptors", "tma"]
    while True:
        config = {name: chance.choice(values) for name, values in space.items()}
        if template.allows(config, shape, hardware):
            return config


def assert_matches(actual, exact, dtype=None):
    assert actual.shape == exact.shape
    finite = exact.isfinite()
    assert torch.equal(actual.double()[~finite], exact[~finite])
    if finite.any():
        error = (actual.double() - exact)[finite].abs().max()
        assert error <= LIMITS[dtype or actual.dtype] * exact[finite].abs().max()


def wide(*tensors):
    return [x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in tensors]


def scattered(chance, x):
    """The same values, often with unusual strides or a misaligned start, and with NaN all around them."""
    pad = chance.choice([0, 0, 8, 3])
    if not pad:
        return x
    room = torch.full([size + pad for size in x.shape], torch.nan, device=x.device).to(x.dtype)
    view = room[tuple(slice(pad, None) for _ in x.shape)]
    view.copy_(x)
    return view
