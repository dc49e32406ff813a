"""Random legal configs, and a comparison that owes nothing to the tuner's own check."""

import dataclasses

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tuner.workloads import shapes
from tuner_kernels.attention.inputs import ScoreOptions
from tuner_kernels.attention.warp_specialized import KNOBS_WHEN_OFF
from tuner_kernels.backends import hardware_of
from tuner_kernels.gemm.configs import GEMM

# The worst error allowed, as a share of the output's largest value.
LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def seeds(count):
    """A property test's seeds. The interpreter is slow, so only the first quarter are among the quick tests."""
    return [pytest.param(seed, marks=[pytest.mark.service] * (4 * seed >= count)) for seed in range(count)]


def random_config(rng, template, given, device):
    shape, hardware = shapes.complete(template, given), hardware_of(device)
    # Legality only estimates shared memory, and a config that turns out not to fit says nothing about results.
    hardware = dataclasses.replace(hardware, shared_bytes=hardware.shared_bytes * 3 // 4)
    space = dict(template.space_for(shape, hardware))
    if template.name == "gemm":
        # The nearest-shape fallback runs configs on shapes whose own space leaves their values out.
        space |= GEMM.unpruned_space(hardware)
    # `config=` cannot select the warp-specialised kernel, which has tests of its own.
    if "WARP_SPECIALIZE" in space:
        space |= {name: [value] for name, value in KNOBS_WHEN_OFF.items()}
    if "SPLITS" in space:
        space["SPLITS"] = [1, 1, 2, 5, 19]
    if "tma" in space["LOADS"]:
        # Intel's load style runs on any GPU that has descriptors, which is as near as it gets to a real test.
        space["LOADS"] = ["pointers", "descriptors", "tma"]
    while True:
        config = {name: rng.choice(values) for name, values in space.items()}
        if template.allows(config, shape, hardware):
            return config


def assert_matches(actual, exact, dtype=None):
    assert actual.shape == exact.shape
    finite = exact.isfinite()
    assert torch.equal(actual.double()[~finite], exact[~finite])
    if finite.any():
        error = (actual.double() - exact)[finite].abs().max()
        assert error <= LIMITS[dtype or actual.dtype] * exact[finite].abs().max()


def wide(*values):
    """Copies, in float64."""
    return tree_map_only(
        torch.Tensor, lambda x: x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True), values
    )


def assert_lse_matches(actual, exact):
    torch.testing.assert_close(actual.double(), exact, rtol=1e-4, atol=1e-4)


def random_score_options(rng, d):
    """A ScoreOptions, and the options that ask a flash op for it."""
    window = rng.choice([(-1, -1), (-1, 0), (-1, 0), (0, 0), (70, 0), (5, 40), (-1, 9), (30, -1), (2**40, 2**40)])
    scale = rng.choice([d**-0.5] * 6 + [-0.1, 0.0])
    softcap, chunk = rng.choice([0.0, 0.0, 2.0, 50.0]), rng.choice([0, 0, 0, 24])
    options = {"softmax_scale": scale, "window_size": window, "softcap": softcap, "attention_chunk": chunk}
    return ScoreOptions(scale, *window, softcap, chunk), options


def random_heads(rng):
    hkv, d = rng.choice([1, 2]), rng.choice([16, 20, 40, 64, 64, 96, 128, 128, 256])
    dtype = rng.choice(["bf16", "fp16", "fp16", "fp32"])
    return {"h": hkv * rng.choice([1, 3]), "hkv": hkv, "d": d, "dv": rng.choice([d, d, 24, 64]), "dtype": dtype}


def scattered(rng, x):
    """The same values, often with unusual strides or a misaligned start, and with NaN all around them."""
    pad = rng.choice([0, 0, 8, 3])
    if not pad:
        return x
    room = torch.full([size + pad for size in x.shape], torch.nan, device=x.device).to(x.dtype)
    view = room[tuple(slice(pad, None) for _ in x.shape)]
    view.copy_(x)
    return view


def spread(scale, x, rows):
    """Each element's block scale, in float64. A block is `rows` x 128."""
    i, j = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return scale.double()[..., i[:, None] // rows, j // 128]
