import itertools
import random

import pytest
import torch

from tests.kernels.support import (
    assert_lse_matches,
    assert_matches,
    random_config,
    random_heads,
    random_score_options,
    scattered,
    seeds,
    wide,
)
from tuner.benchmark.accuracy import nan_filled_allocations
from tuner_kernels import flash_attn_func
from tuner_kernels.attention import reference
from tuner_kernels.attention.inputs import ScoreOptions
from tuner_kernels.attention.shapes import visible_pairs
from tuner_kernels.attention.templates import attn
from tuner_kernels.backends import hardware_of
from tuner_kernels.common.dtypes import DTYPES


def qkv(device, b=1, sq=20, sk=20, h=2, hkv=1, d=16, dv=None, dtype=torch.float16):
    sizes = (b, sq, h, d), (b, sk, hkv, d), (b, sk, hkv, dv or d)
    return [torch.randn(size, device=device).to(dtype) for size in sizes]


@pytest.mark.parametrize("seed", seeds(30))
def test_random_shapes_options_and_configs(device, seed):
    rng = random.Random(seed)
    shape = random_heads(rng) | {"b": rng.choice([1, 2])}
    shape |= {"sq": rng.choice([1, 17, 64, 131]), "sk": rng.choice([1, 33, 128, 201])}
    q, k, v = (scattered(rng, x) for x in qkv(device, **shape | {"dtype": DTYPES[shape["dtype"]]}))
    score_options, options = random_score_options(rng, shape["d"])

    with nan_filled_allocations():
        config = random_config(rng, attn, shape, device)
        out, lse = flash_attn_func(q, k, v, **options, return_attn_probs=True, config=config)

    exact, exact_lse = reference.dense(*wide(q, k, v), score_options)
    assert_matches(out, exact)
    assert_lse_matches(lse, exact_lse)


@pytest.mark.parametrize("causal", [False, True])
def test_reference_agrees_with_torch(causal):
    q, k, v = qkv("cpu", b=2, h=4, hkv=2, dv=24, dtype=torch.float64)
    theirs = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal, enable_gqa=True
    )
    ours, _ = reference.dense(q, k, v, ScoreOptions(0.25, right=0 if causal else -1))
    torch.testing.assert_close(ours, theirs.transpose(1, 2))


@pytest.mark.parametrize("peel", [0, 1])
def test_window_that_misses_whole_key_tiles(device, peel):
    q, k, v = qkv(device, sq=256, sk=256)
    config = {"BLOCK_M": 128, "BLOCK_N": 32, "PEEL": peel}
    out = flash_attn_func(q, k, v, causal=True, window_size=(15, 0), config=config)
    assert_matches(out, reference.dense(*wide(q, k, v), ScoreOptions(0.25, 15, 0))[0])


@pytest.mark.parametrize("extra", [4, 8])
@pytest.mark.parametrize("axis", range(3))
def test_descriptors_with_one_padded_stride(device, axis, extra):
    if not hardware_of(device).descriptors:
        pytest.skip("needs descriptors")
    # With descriptors, the kernel rounds each stride to 8 elements. A stride that this would change must get pointers.
    strides = [8192, 256, 80, 1]
    strides[axis] += extra
    q, k, v = (torch.randn(2**14, device=device).half().as_strided((2, 20, 2, 72), strides) for _ in range(3))
    out = flash_attn_func(q, k, v, config={"LOADS": "descriptors", "BLOCK_M": 32, "BLOCK_N": 32})
    assert_matches(out, reference.dense(*wide(q, k, v), ScoreOptions(72**-0.5))[0])


def test_causal_mask_aligns_bottom_right(device):
    q, k, v = qkv(device, sq=8, sk=4)
    out, lse = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert (out[:, :4] == 0).all()
    assert (lse[..., :4] == -torch.inf).all()
    torch.testing.assert_close(out[0, 4], v[0, 0].expand(2, -1))


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_fp32_is_not_tf32(device, draw):
    q, k, v = (draw(1, 256, 1, 64, device=device) for _ in range(3))
    assert_matches(flash_attn_func(q, k, v), reference.dense(*wide(q, k, v), ScoreOptions(0.125))[0])


def test_nothing_to_attend_to(device):
    out, lse = flash_attn_func(*qkv(device, sk=0), return_attn_probs=True)
    assert (out == 0).all()
    assert (lse == -torch.inf).all()
    assert flash_attn_func(*qkv(device, sq=0)).shape == (1, 0, 2, 16)


def test_visible_pairs_are_counted_exactly():
    for sq, sk, left, right in itertools.product([1, 5, 9], [1, 5, 9], [-1, 0, 3, 20], [-1, 0, 2, 20]):
        ahead = [j - (i + sk - sq) for i in range(sq) for j in range(sk)]
        count = sum((right < 0 or a <= right) and (left < 0 or -a <= left) for a in ahead)
        assert visible_pairs(sq, sk, ScoreOptions(1.0, left, right)) == count


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda q, k, v: {"dropout_p": 0.1}, NotImplementedError, "dropout_p"),
        (lambda q, k, v: {"qv": q}, NotImplementedError, "qv"),
        (lambda q, k, v: {"casual": True}, TypeError, "casual"),
        (lambda q, k, v: {"k": k.float()}, TypeError, "must match"),
        (lambda q, k, v: {"q": q.double()}, TypeError, "float64"),
        (lambda q, k, v: {"q": q[0]}, ValueError, "4 dimensions"),
        (lambda q, k, v: {"v": v[:, 1:]}, ValueError, "only their head sizes"),
        (lambda q, k, v: {"q": q[..., :8]}, ValueError, "head size"),
        (lambda q, k, v: {"q": q[:, :, :3]}, ValueError, "multiple of hkv"),
        (lambda q, k, v: {"q": torch.cat([q, q])}, ValueError, "batch size"),
        (lambda q, k, v: {"softcap": -1.0}, ValueError, "softcap"),
        (lambda q, k, v: {"config": {"BLOCK": 64}}, ValueError, "no such knob"),
    ],
)
def test_bad_arguments_raise(device, change, error, words):
    q, k, v = qkv(device, h=4, hkv=2)
    with pytest.raises(error, match=words):
        flash_attn_func(**{"q": q, "k": k, "v": v} | change(q, k, v))


@pytest.mark.parametrize(("d", "dv"), [(64, 32), (32, 64), (32, 16), (128, 16), (128, 64)])
def test_keys_and_values_of_unlike_widths_take_turns_in_shared_memory(device, d, dv):
    q, k, v = qkv(device, sq=128, sk=128, d=d, dv=dv)
    out = flash_attn_func(q, k, v, config={"BLOCK_M": 128, "BLOCK_N": 64, "num_stages": 1, "num_warps": 8, "PEEL": 0})
    assert_matches(out, reference.dense(*wide(q, k, v), ScoreOptions(d**-0.5))[0])


@pytest.mark.gpu
@pytest.mark.parametrize("loads", ["pointers", "tma"])
def test_offsets_past_two_to_the_31(gpu, loads):
    room = torch.empty(3, 2**30 + 2**20, dtype=torch.float16, device=gpu)
    q, k, v = (room[:, at : at + 8192].view(3, 64, 2, 64).normal_() for at in (0, 8192, 16384))
    config = {"LOADS": loads} if gpu.type == "cuda" else None
    assert_matches(flash_attn_func(q, k, v, config=config), reference.dense(*wide(q, k, v), ScoreOptions(0.125))[0])
