"""The attention ops' outputs and gradients, against torch's autograd in float64."""

import itertools
import random

import pytest
import torch

from tests.kernels.backward_support import assert_gradients_match, attend, attend_batch, attend_packed, forced_config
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
from tuner.workloads import shapes
from tuner_kernels import flash_attn_func, flash_attn_varlen_func, segment_attention
from tuner_kernels.attention.inputs import ScoreOptions, Tags
from tuner_kernels.attention_backward.templates import attn_bwd, attn_varlen_bwd
from tuner_kernels.backends import hardware_of
from tuner_kernels.common.dtypes import DTYPES

TILES = "BLOCK_M", "BLOCK_N", "DQ_BLOCK_M", "DQ_BLOCK_N"


def random_qkv(rng, heads, q_sizes, k_sizes, device):
    sizes = (*q_sizes, heads["h"], heads["d"]), *((*k_sizes, heads["hkv"], heads[d]) for d in ("d", "dv"))
    return [scattered(rng, torch.randn(size, device=device).to(DTYPES[heads["dtype"]])) for size in sizes]


def random_sinks_and_slopes(rng, h, seqs, device):
    sinks = rng.choice([None, torch.randn(h, device=device) * 2])
    return sinks, rng.choice([None, None, torch.rand(h, device=device) / 8, torch.rand(seqs, h, device=device) / 8])


def random_backward_config(rng, template, shape, device):
    config = random_config(rng, template, shape, device)
    # Few of the legal configs have atomics, which leave no choice of dQ's tiles.
    while rng.random() < 0.6 and not config["ATOMIC"]:
        config = random_config(rng, template, shape, device)
    return config


def check(rng, op, reference, inputs, config, used=None, lse_used=None):
    """Compare `op` with `reference`. Each maps the inputs to the output and log-sum-exp. Unused rows are given NaN."""
    inputs, dtype = [x.detach().requires_grad_() for x in inputs if x is not None], inputs[0].dtype
    wide = [x.detach().double().nan_to_num().requires_grad_() for x in inputs]
    results, exact = op(*inputs), reference(*wide)
    assert_matches(results[0], exact[0].detach())
    assert_lse_matches(
        results[1], exact[1].detach().masked_fill(~lse_used, -torch.inf) if used is not None else exact[1]
    )

    dout = rng.choice([torch.randn_like(results[0])] * 3 + [results[0].new_ones(()).expand_as(results[0])])
    grads = [dout, torch.randn_like(results[1])][: rng.choice([1, 2])]
    expected = torch.autograd.grad(exact[: len(grads)], wide, [x.double() for x in grads])
    if used is not None:
        grads = [x.masked_fill(~mask, torch.nan) for x, mask in zip(grads, (used, lse_used), strict=False)]
    with forced_config(config), nan_filled_allocations(), pytest.MonkeyPatch.context() as patch:
        # torch fills new tensors with NaN only in its deterministic mode, which would turn the atomics off.
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
        actual = torch.autograd.grad(results[: len(grads)], inputs, [scattered(rng, x) for x in grads])
    assert_gradients_match(actual, expected, dtype)
    for x, gradient in zip(inputs, actual, strict=True):
        assert gradient.dtype == x.dtype and not gradient[x.isnan()].any()


@pytest.mark.parametrize("seed", seeds(12))
def test_random_batches(device, seed):
    rng = random.Random(seed)
    heads, b, sq = random_heads(rng), rng.choice([1, 1, 2]), rng.choice([1, 7, 33, 64, 90])
    sk = rng.choice([sq, sq, 1, 40, 128])
    scores, options = random_score_options(rng, heads["d"])
    sinks, slopes = random_sinks_and_slopes(rng, heads["h"], b, device)
    check(
        rng,
        lambda q, k, v, sinks=None: flash_attn_func(
            q, k, v, sinks=sinks, alibi_slopes=slopes, return_attn_probs=True, **options
        ),
        lambda q, k, v, sinks=None: attend_batch(q, k, v, scores, sinks, slopes),
        [*random_qkv(rng, heads, (b, sq), (b, sk), device), sinks],
        random_backward_config(rng, attn_bwd, heads | {"b": b, "sq": sq, "sk": sk}, device),
    )


class Side:
    """The queries or the keys of packed sequences, often with unused rows before, between and after them."""

    def __init__(self, rng, lengths, gaps, device):
        room = [length + rng.choice([0, 5]) * gaps for length in lengths]
        starts = list(itertools.accumulate(room, initial=rng.choice([0, 0, 3])))
        self.tokens, self.cu = starts[-1] + rng.choice([0, 0, 9]), torch.tensor(starts, device=device)
        self.seqused = torch.tensor(lengths, device=device) if gaps else None
        self.slices = [slice(start, start + length) for start, length in zip(starts, lengths, strict=False)]
        self.used = torch.zeros(self.tokens, 1, 1, dtype=torch.bool, device=device)
        for rows in self.slices:
            self.used[rows] = True


def packed_qkv(rng, heads, queries, keys, device):
    qkv = random_qkv(rng, heads, (queries.tokens,), (keys.tokens,), device)
    return [x.masked_fill_(~side.used, torch.nan) for x, side in zip(qkv, (queries, keys, keys), strict=True)]


@pytest.mark.parametrize("seed", seeds(12))
def test_random_packed_sequences(device, seed):
    rng = random.Random(seed)
    heads, lengths = random_heads(rng), rng.sample([rng.choice([33, 70]), rng.choice([0, 1]), rng.choice([5, 32])], 3)
    queries = Side(rng, lengths, rng.random() < 0.4, device)
    keys = Side(rng, rng.choice([lengths, rng.sample([0, 17, 64, 75], 3)]), rng.random() < 0.4, device)
    scores, options = random_score_options(rng, heads["d"])
    sinks, slopes = random_sinks_and_slopes(rng, heads["h"], 3, device)
    options |= {"seqused_q": queries.seqused, "seqused_k": keys.seqused, "alibi_slopes": slopes}
    sequences = list(zip(queries.slices, keys.slices, strict=True))
    check(
        rng,
        lambda q, k, v, sinks=None: flash_attn_varlen_func(
            q, k, v, queries.cu, keys.cu, 75, 75, sinks=sinks, return_attn_probs=True, **options
        ),
        lambda q, k, v, sinks=None: attend_packed(q, k, v, sequences, scores, None, sinks, slopes),
        [*packed_qkv(rng, heads, queries, keys, device), sinks],
        random_backward_config(rng, attn_varlen_bwd, heads | {"lengths": "70/5"}, device),
        queries.used,
        queries.used[:, 0].T,
    )


def random_tags(rng, tokens, device):
    """Runs of one tag, long enough to fill whole tiles or short enough to mix in them."""
    run, tags = rng.choice([1, 40, 70]), rng.choice([[0], [0, 1, 2], [1, 2, -3], [5]])
    runs = torch.tensor([rng.choice(tags) for _ in range(tokens)], device=device)
    return runs.repeat_interleave(run)[:tokens]


@pytest.mark.parametrize("seed", seeds(12))
def test_random_segments(device, seed):
    rng = random.Random(seed)
    heads, lengths = (
        random_heads(rng) | {"hkv": 1, "h": rng.choice([1, 2])},
        [rng.choice([100, 160]), rng.choice([0, 20])],
    )
    queries, keys = Side(rng, lengths, False, device), Side(rng, rng.choice([lengths, [70, 45]]), False, device)
    q_tags, k_tags = (random_tags(random.Random(seed), side.tokens, device) for side in (queries, keys))
    k_tags, upper = rng.choice([k_tags, random_tags(rng, keys.tokens, device)]), rng.random() < 0.5
    sequences, options = list(zip(queries.slices, keys.slices, strict=True)), ScoreOptions(heads["d"] ** -0.5)

    def reference(q, k, v):
        out, lse = attend_packed(q, k, v, sequences, options, (q_tags, k_tags, upper))
        return out, lse.T

    check(
        rng,
        lambda q, k, v: segment_attention(
            q, k, v, q_tags, k_tags, queries.cu, keys.cu, 160, mask="upper" if upper else "lower", return_lse=True
        ),
        reference,
        packed_qkv(rng, heads, queries, keys, device),
        random_backward_config(rng, attn_varlen_bwd, heads | {"lengths": "70/5"}, device),
        queries.used,
        queries.used[:, 0],
    )


@pytest.mark.parametrize("atomic", [0, 1])
def test_nan_in_one_sequence_does_not_reach_its_neighbours(device, atomic):
    """TMA reads and adds whole tiles, which run on into the next sequence."""
    shape = shapes.parse(attn_varlen_bwd, "lengths=20/9/20,h=1,d=64,dtype=fp16")
    config = attn_varlen_bwd.default_for(shape, hardware_of(device)) | {"LOADS": "tma", "ATOMIC": atomic}
    if not hardware_of(device).descriptors:
        pytest.skip("this GPU has no descriptors")
    q, k, v, outputs, *others = inputs = attn_varlen_bwd.inputs(shape, device)
    exact, kept = attn_varlen_bwd.reference(*wide(*inputs)), [*range(20), *range(29, 49)]
    for x in (q, k, v, outputs.out, outputs.dout, outputs.lse.T):
        x[20:29] = torch.nan
    with nan_filled_allocations():
        found = attn_varlen_bwd.launch(config, q, k, v, outputs, *others)
    assert_gradients_match([x[kept] for x in found], [x[kept] for x in exact], torch.float16)


@pytest.mark.parametrize("upper", [False, True])
def test_tiles_that_the_tags_hide_are_never_read(device, upper):
    """Each half has its own tag, so NaN in the second would reach the first only through a tile that was read."""
    shape = shapes.parse(attn_varlen_bwd, "lengths=128,h=1,d=16,mask=tags-lower,dtype=fp16")
    config = attn_varlen_bwd.default_for(shape, hardware_of(device))
    config |= dict.fromkeys(TILES, 64)
    q, k, v, outputs, packing, _, options = attn_varlen_bwd.inputs(shape, device)
    tags = torch.arange(128, device=device) // 64 + 1
    inputs = q, k, v, outputs, packing, Tags(tags, tags, upper), options
    expected = attn_varlen_bwd.launch(config, *inputs)
    q[64:] = k[64:] = torch.nan
    for x, wanted in zip(attn_varlen_bwd.launch(config, *inputs), expected, strict=True):
        assert torch.equal(x[:64], wanted[:64])


def test_a_query_tagged_0_among_others_does_not_see_their_keys(device):
    q_tags, k_tags = torch.ones(2, 128, dtype=torch.int32, device=device)
    q_tags[100], cu, options = 0, torch.tensor([0, 128], device=device), ScoreOptions(0.25)
    config = attn_varlen_bwd.default_for(shapes.parse(attn_varlen_bwd, "lengths=128,h=1,d=16"), hardware_of(device))
    check(
        random.Random(0),
        lambda q, k, v: segment_attention(q, k, v, q_tags, k_tags, cu, cu, 128, mask="lower", return_lse=True),
        lambda q, k, v: [x.transpose(0, at) for at, x in enumerate(attend(q, k, v, options, (q_tags, k_tags, False)))],
        [*torch.randn(3, 128, 1, 16, device=device).half()],
        config | dict.fromkeys(TILES, 64),
    )


def test_the_padding_of_a_key_tile_adds_nothing_to_dq_when_every_score_is_far_below_zero(device):
    """The padding's score is 0, and exp(0 - lse) overflows."""
    q, k, v = torch.randn(3, 1, 64, 1, 16, device=device).half()
    q[..., 0], k[..., 0] = 8, -8
    config = attn_bwd.default_for(shapes.parse(attn_bwd, "h=1,s=64,d=16"), hardware_of(device))
    check(
        random.Random(0),
        lambda q, k, v: flash_attn_func(q, k, v, return_attn_probs=True),
        lambda q, k, v: attend_batch(q, k, v, ScoreOptions(0.25)),
        [q, k[:, :20], v[:, :20]],
        config | dict.fromkeys(TILES, 64) | {"ATOMIC": 1},
    )
