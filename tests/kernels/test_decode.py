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
from tuner_kernels import flash_attn_with_kvcache
from tuner_kernels.attention import reference
from tuner_kernels.attention.inputs import KVCache, Positions, Rotary, ScoreOptions
from tuner_kernels.attention.templates import attn_decode, indices, normal, paged_cache


def slots(cache, row, first, end):
    j = torch.arange(first, end, device=cache.k.device)
    return (row, j) if cache.pages is None else (cache.pages[row, j // cache.page_size], j % cache.page_size)


@pytest.mark.parametrize("seed", seeds(36))
def test_random_caches_options_and_configs(device, seed):
    rng = random.Random(seed)
    shape = random_heads(rng) | {"b": 2, "sq": rng.choice([1, 1, 3, 20]), "sk": 240}
    shape["page"] = rng.choice([0, 0, 0, 1, 16, 120])
    q, (score_options, options) = (
        scattered(rng, normal(shape, device, "b", "sq", "h", "d")),
        random_score_options(rng, shape["d"]),
    )
    contiguous = KVCache(*(normal(shape, device, 3, "sk", "hkv", size) for size in ("d", "dv")))
    cache = paged_cache(shape, device, [240] * 3) if shape["page"] else contiguous
    rows, before = rng.choice([[0, 1], [2, 0]]), rng.choices([0, 1, 64, 131, 220], k=2)
    leftpad = indices([length // 3 for length in before], device) if rng.random() < 0.3 else None
    cache = cache._replace(rows=None if rows == [0, 1] else indices(rows, device))
    for row, length in zip(rows, before, strict=True):
        cache.k[slots(cache, row, length, 240)] = cache.v[slots(cache, row, length, 240)] = torch.nan
    added, new, rotary, angle_starts = rng.choice([0, shape["sq"], shape["sq"]]), (), None, before
    if added:
        new = [normal(shape, device, "b", added, "hkv", size) for size in ("d", "dv")]
    if added and rng.random() < 0.7:
        angles = torch.randn(300, rng.choice([4, shape["d"] // 2]), device=device)
        rotary = Rotary(angles.cos().to(q.dtype), angles.sin().to(q.dtype), rng.random() < 0.5)
        options |= dict(zip(("rotary_cos", "rotary_sin", "rotary_interleaved"), rotary, strict=True))
        if rng.random() < 0.3:
            options["rotary_seqlens"] = indices(angle_starts := [250, 3], device)
    exact_q, exact_cache, exact_new, exact_rotary = wide(q, cache, new, rotary)

    with nan_filled_allocations():
        out, lse, *_ = flash_attn_with_kvcache(
            q, cache.k, cache.v, *new, cache_seqlens=before[0] if before[0] == before[1] else indices(before, device),
            cache_batch_idx=cache.rows, cache_leftpad=leftpad, page_table=cache.pages, **options,
            return_softmax_lse=True, config=random_config(rng, attn_decode, shape, device),
        )  # fmt: skip

    masked = score_options.left >= 0 or score_options.right >= 0 or score_options.chunk > 0
    for b, row in enumerate(rows if added else ()):
        place, t = slots(cache, row, before[b], before[b] + added), torch.arange(added, device=device)
        exact_cache.k[place] = reference.rotate(exact_new[0][b], angle_starts[b] + t, exact_rotary)
        exact_cache.v[place] = exact_new[1][b]
        exact_q[b] = reference.rotate(exact_q[b], angle_starts[b] + t * masked, exact_rotary)
    for actual, exact in zip(cache[:2], exact_cache[:2], strict=True):
        assert_matches(actual.nan_to_num(torch.inf), exact.nan_to_num(torch.inf))
    exact, exact_lse = reference.decode(
        exact_q, exact_cache, Positions(indices(before, device), added), leftpad, score_options
    )
    assert_matches(out, exact)
    if rotary is None or q.dtype == torch.float32:
        assert_lse_matches(lse, exact_lse)


@pytest.fixture
def inputs(device):
    return [torch.randn(size, device=device) for size in ((2, 1, 4, 16), (2, 100, 2, 16), (2, 100, 2, 16))]


def test_the_whole_cache_and_its_split_accumulators(inputs):
    out, lse, parts, part_lse = flash_attn_with_kvcache(*inputs, num_splits=3, pack_gqa=False, return_softmax_lse=True)
    assert_matches(out, reference.dense(*wide(*inputs), ScoreOptions(0.25))[0])
    assert (parts.shape, part_lse.shape) == ((3, 2, 4, 1, 16), (3, 2, 4, 1))
    torch.testing.assert_close(((part_lse - lse).exp()[..., None] * parts).sum(0).transpose(1, 2), out)


def test_a_full_cache_is_never_written_past(inputs, device):
    q, k, v = inputs
    before = k.clone()
    flash_attn_with_kvcache(q, k[:, :50], v[:, :50], k[:, :1] + 1, v[:, :1], cache_seqlens=indices([50, 70], device))
    assert torch.equal(k, before)


def test_an_append_traces_whole(inputs, device):
    def step(q, k, v, lengths):
        table = torch.ones(100, 8, device=device)
        return flash_attn_with_kvcache(
            q, k, v, q[:, :, :2], q[:, :, 2:], cache_seqlens=lengths, rotary_cos=table, rotary_sin=table
        )

    copies, lengths = [x.clone() for x in inputs], indices([5, 70], device)
    assert torch.equal(
        torch.compile(step, fullgraph=True, backend="aot_eager")(*inputs, lengths), step(*copies, lengths)
    )
    assert torch.equal(inputs[1], copies[1])


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda k: {"k": k[:, :1]}, ValueError, "both or neither"),
        (lambda k: {"k": k[:, :1], "v": k[:, :1]}, ValueError, "do not fit"),
        (lambda k: {"k": k[:, :1, :1], "v": k[:, :1, :1], "cache_seqlens": 0}, ValueError, "their cache"),
        (lambda k: {"rotary_cos": k[0, :, 0, :8], "rotary_sin": k[0, :, 0, :8]}, ValueError, "without new"),
        (
            lambda k: {
                "k": k[:, :1],
                "v": k[:, :1],
                "cache_seqlens": 0,
                "rotary_cos": k[0, :, 0],
                "rotary_sin": k[0, :, 0],
            },
            ValueError,
            "1 to 8 columns",
        ),
        (lambda k: {"cache_seqlens": k[0, :3, 0, 0].int()}, ValueError, r"must be \[2\]"),
        (lambda k: {"config": {"SPLITS": 300}}, ValueError, "1 to 256"),
        (
            lambda k: (
                {"k": k[:, :1], "v": k[:, :1], "cache_seqlens": k[0, :2, 0, 0].int() * 0 + 20}
                | dict.fromkeys(("rotary_cos", "rotary_sin"), k[0, :8, 0, :8])
            ),
            ValueError,
            "needs 100 rows",
        ),
        *(
            (lambda k, bad=bad: {"k": k[:, :1] + 1, "v": k[:, :1], "cache_seqlens": 0} | bad, TypeError, "an int")
            for bad in ({"max_seqlen_k": 3.0}, {"window_size": (3.0, 0)}, {"num_splits": 2.0}, {"attention_chunk": 8.0})
        ),
        (lambda k: {"num_splits": 257}, ValueError, "num_splits"),
        (lambda k: {"cu_seqlens_q": k}, ValueError, "q must have 3 dimensions"),
        (lambda k: {"page_table": k, "block_table": k}, ValueError, "only one"),
    ],
)
def test_bad_arguments_raise_before_the_cache_is_touched(inputs, change, error, words):
    before = inputs[1].clone()
    with pytest.raises(error, match=words):
        flash_attn_with_kvcache(*inputs, **change(before))
    assert torch.equal(inputs[1], before)


@pytest.mark.parametrize("scores_at_once", [2**27, 1000])
def test_the_reference_gives_one_result_for_a_batch_and_for_each_sequence(monkeypatch, scores_at_once):
    monkeypatch.setattr(reference, "_MAX_SCORES_AT_ONCE", scores_at_once)
    q, cache = torch.randn(5, 2, 6, 8).double(), KVCache(*torch.randn(2, 7, 30, 3, 8).double())
    lengths, options = Positions(torch.full((5,), 17), 2), ScoreOptions(0.3, left=9, right=0, softcap=5.0)
    # Any left padding makes it loop over the sequences.
    together, apart = (reference.decode(q, cache, lengths, pad, options) for pad in (None, torch.zeros(5)))
    torch.testing.assert_close(together, apart)
