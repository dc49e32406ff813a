import random

import pytest
import torch

from tests.kernels.support import assert_matches, random_config, scattered, wide
from tuner import shapes
from tuner.measure.problem import poisoned
from tuner_kernels import fused_gemm
from tuner_kernels.dtypes import DTYPES
from tuner_kernels.gemm.reference import ACTIVATIONS, reference
from tuner_kernels.gemm.template import gemm


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes_epilogues_and_configs(device, seed):
    chance = random.Random(seed)
    sizes = chance.choice([[1, 7, 33, 130, 257], [8, 72, 136, 264]])
    given = {name: chance.choice(sizes) for name in "mnk"} | {"b": chance.choice([1, 1, 3])}
    given |= {"layout": chance.choice(["nt", "nn", "tn", "tt"]), "bias": chance.choice([0, 1])}
    given |= {"act": chance.choice(list(ACTIVATIONS)), "dtype": chance.choice(list(DTYPES))}
    a, b, bias, act = gemm.inputs(shapes.complete(gemm, given), device)
    a = scattered(chance, a)

    with poisoned():
        out = fused_gemm(a, b, bias=bias, act=act, config=random_config(chance, gemm, given, device))

    assert_matches(out, reference(*wide(a, b, bias), act))


@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (0,)])
def test_leading_dimensions_as_in_linear(device, leading):
    x, layer = torch.randn(*leading, 24, device=device), torch.nn.Linear(24, 40, device=device)
    with torch.no_grad():
        assert_matches(fused_gemm(x, layer.weight.T, bias=layer.bias), layer.double()(x.double()))


def test_any_strides(device):
    a, b = torch.randn(20, 48, device=device)[:, ::2], torch.randn(24, 1, device=device).expand(24, 40)
    bias = torch.randn(80, device=device)[::2]
    assert_matches(fused_gemm(a, b, bias=bias), reference(*wide(a, b, bias), "none"))


def test_empty_sum_leaves_the_bias(device):
    a, b, bias = (torch.randn(size, device=device) for size in ((3, 0), (0, 4), (4,)))
    assert torch.equal(fused_gemm(a, b, bias=bias, act="relu"), bias.relu().expand(3, 4))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"act": "gleu"}, "gelu_tanh"),
        ({"b": torch.ones(5, 4)}, "must be"),
        ({"b": torch.ones(2, 3, 4)}, "leading dimensions"),
        ({"bias": torch.ones(3)}, "one value for each column"),
        ({"bias": torch.ones(4, device="meta")}, "must match"),
    ],
)
def test_bad_arguments_raise(change, words):
    with pytest.raises(ValueError, match=words):
        fused_gemm(**{"a": torch.ones(2, 3), "b": torch.ones(3, 4)} | change)
