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
from tuner.backends.triton_hooks import intercepted
from tuner.benchmark.accuracy import nan_filled_allocations
from tuner.errors import BadInput
from tuner.workloads import shapes
from tuner_kernels import flash_attn_varlen_func, segment_attention
from tuner_kernels.attention import reference
from tuner_kernels.attention.inputs import KVCache, Packing, ScoreOptions, Tags
from tuner_kernels.attention.shapes import lengths_of
from tuner_kernels.attention.templates import attn_varlen, indices, normal, paged_cache

SMALL = {"h": 2, "hkv": 1, "d": 16, "dv": 16, "dtype": "fp16"}


def packed(shape, device, q_lengths, k_lengths):
    q = normal(shape, device, sum(q_lengths), "h", "d")
    k, v = (normal(shape, device, sum(k_lengths), "hkv", size) for size in ("d", "dv"))
    return q, k, v, *(indices([0, *itertools.accumulate(each)], device) for each in (q_lengths, k_lengths))


def random_lengths(rng):
    q_lengths = [*rng.choices([0, 1, 17, 64, 150], k=2), 40]
    return q_lengths, rng.choice([q_lengths, [*rng.choices([0, 1, 33, 128, 200], k=2), 70]])


@pytest.mark.parametrize("seed", seeds(24))
def test_random_lengths_options_and_configs(device, seed):
    rng = random.Random(seed)
    shape = random_heads(rng) | {"page": rng.choice([0, 0, 0, 1, 24, 64])}
    q_lengths, k_lengths = random_lengths(rng)
    q, k, v, cu_q, cu_k = packed(shape, device, q_lengths, k_lengths)
    q, cache, used_q, used_k = scattered(rng, q), KVCache(k, v), None, None
    if rng.random() < 0.5:
        used_q, used_k = (indices([n - n // 3 for n in each], device) for each in (q_lengths, k_lengths))
        for start, end in zip(cu_k[:-1] + used_k, cu_k[1:], strict=True):
            k[start:end] = v[start:end] = torch.nan
    if shape["page"]:
        cache, cu_k = paged_cache(shape, device, k_lengths), cu_k if used_k is None else None
    score_options, options = random_score_options(rng, shape["d"])

    with nan_filled_allocations():
        out, lse = flash_attn_varlen_func(
            q, cache.k, cache.v, cu_q, cu_k, 150, 200, seqused_q=used_q, seqused_k=used_k, page_table=cache.pages,
            **options, return_attn_probs=True,
            config=random_config(rng, attn_varlen, shape | {"lengths": 9}, device),
        )  # fmt: skip

    exact, exact_lse = reference.varlen(*wide(q, cache), Packing(cu_q, used_q, cu_k, used_k), None, score_options)
    assert_matches(out, exact)
    assert_lse_matches(lse, exact_lse)


def random_tags(rng, count, device):
    run, choices = rng.choice([1, 40, 100]), rng.choice([[0], [0, 1, 2], [-5, 3, 3 + 2**32], [7]])
    return torch.tensor(rng.choices(choices, k=count // run + 1), device=device).repeat_interleave(run)[:count]


@pytest.mark.parametrize("seed", seeds(24))
def test_random_tags_and_configs(device, seed):
    rng = random.Random(seed)
    shape = random_heads(rng) | {"mask": rng.choice(["tags-upper", "tags-lower"])}
    q, k, v, cu_q, cu_k = packed(shape, device, *random_lengths(rng))
    q_tags = random_tags(rng, len(q), device)
    k_tags = q_tags if len(q) == len(k) else random_tags(rng, len(k), device)

    with nan_filled_allocations():
        config = random_config(rng, attn_varlen, shape | {"lengths": 9}, device)
        out, lse = segment_attention(
            q, k, v, q_tags, k_tags, cu_q, cu_k, 150, mask=shape["mask"], return_lse=True, config=config
        )

    tags = Tags(q_tags, k_tags, shape["mask"] == "tags-upper")
    exact = reference.varlen(
        *wide(q, KVCache(k, v)), Packing(cu_q, None, cu_k, None), tags, ScoreOptions(shape["d"] ** -0.5)
    )
    assert_matches(out, exact[0])
    assert_lse_matches(lse, exact[1].T)


@pytest.mark.parametrize(
    ("mask", "seen"), [(1, ["1010", "0111", "0010", "0001"]), (2, ["1000", "0100", "1010", "0111"])]
)
def test_tags_worked_by_hand(device, mask, seen):
    q, v = torch.zeros(4, 1, 16, device=device), torch.eye(4, 16, device=device)[:, None]
    q_tags, k_tags, cu = (indices(values, device) for values in ([1, 2, 1, 2], [1, 2, 0, 2], [0, 4]))
    out = segment_attention(q, q, v, q_tags, k_tags, cu, cu, 4, mask=mask)
    assert ["".join(str(int(weight > 0)) for weight in row[:4]) for row in out[:, 0]] == seen


@pytest.mark.parametrize("mask", ["tags-upper", "tags-lower"])
def test_tiles_of_other_tags_are_never_read(device, mask):
    q, k, v, cu, _ = packed(SMALL, device, [192], [192])
    tags = torch.arange(192, device=device) // 64 + 1
    v[64:128] = torch.nan
    out = segment_attention(q, k, v, tags, tags, cu, cu, 192, mask=mask, config={"BLOCK_M": 64, "BLOCK_N": 32})
    assert out[:64].isfinite().all()
    assert out[128:].isfinite().all()


@pytest.mark.parametrize("swap", [False, True])
def test_empty_sequences(device, swap):
    sizes = [[150, 0, 150], [100, 100, 100]][:: -1 if swap else 1]
    q, k, v, cu_q, cu_k = packed(SMALL, device, *sizes)
    with nan_filled_allocations():
        out = flash_attn_varlen_func(q, k, v, cu_q, cu_k, 150, 150)
    for b in (0, 2):
        mine, theirs = slice(*cu_q[b : b + 2].tolist()), slice(*cu_k[b : b + 2].tolist())
        assert_matches(
            out[None, mine],
            reference.dense(*wide(q[None, mine], k[None, theirs], v[None, theirs]), ScoreOptions(0.25))[0],
        )
    assert (out[cu_q[1] : cu_q[2]] == 0).all()


@pytest.mark.parametrize("offsets", [[0, 4, 9], [3, 4, 9], [0, 0, 0]])
@pytest.mark.parametrize("tagged", [False, True])
def test_rows_outside_every_sequence_are_zero(device, offsets, tagged):
    q, k, v, *_ = packed(SMALL, device, [80], [80])
    cu, tags, used = indices(offsets, device), indices([0] * 80, device), slice(offsets[0], offsets[-1])
    with nan_filled_allocations():
        if tagged:
            out, lse = segment_attention(q, k, v, tags, tags, cu, cu, 5, mask=2, return_lse=True)
        else:
            out, lse = flash_attn_varlen_func(q, k, v, cu, cu, 5, 5, causal=True, return_attn_probs=True)
    exact = reference.varlen(*wide(q, KVCache(k, v)), Packing(cu, None, cu, None), None, ScoreOptions(0.25, right=0))
    assert_matches(out, exact[0])
    assert_lse_matches(lse.T if tagged else lse, exact[1])
    assert out.count_nonzero() == out[used].count_nonzero()


def test_skewed_lengths_launch_few_empty_tiles(device):
    sizes, grids = [6400] + [1] * 50, []
    q, k, v, cu, _ = packed(SMALL, device, sizes, sizes)
    with intercepted(lambda kernel, kwargs, run: grids.append(run.keywords["grid"])):
        flash_attn_varlen_func(q, k, v, cu, cu, 6400, 6400, config={"BLOCK_M": 64})
    # The second launch looks for rows that no sequence uses.
    assert grids == [(2 * (100 + 51),), (101,)]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda cu: {"mask": 0}, ValueError, "tags-upper"),
        (lambda cu: {"q_tags": None}, TypeError, "q_tags must be a tensor"),
        (lambda cu: {"mask": 3}, ValueError, "tags-upper"),
        (lambda cu: {"k_tags": cu}, ValueError, r"k_tags is \[2\]: it must be \[8\]"),
        (lambda cu: {"cu_seqlens_k": cu[:1]}, ValueError, "cu_seqlens_k"),
        (lambda cu: {"cu_seqlens_q": cu.float()}, TypeError, "integers"),
    ],
)
def test_bad_arguments_raise(device, change, error, words):
    q, k, v, cu, _ = packed(SMALL, device, [8], [8])
    tags = dict.fromkeys(("q_tags", "k_tags"), torch.zeros(8, dtype=torch.int64, device=device))
    with pytest.raises(error, match=words):
        segment_attention(
            q, k, v, **tags | {"cu_seqlens_q": cu, "cu_seqlens_k": cu, "max_seqlen_q": 8, "mask": 1} | change(cu)
        )


def sizes_of(text):
    shape = shapes.parse(attn_varlen, f"h=1,d=16,{text}")
    sizes = lengths_of(shape)
    assert (shape["tokens"], shape["seqs"], shape["max"]) == (sum(sizes), len(sizes), max(sizes))
    return sizes


def test_the_key_is_derived_from_the_sample():
    assert sizes_of("lengths=5/0/7") == [5, 0, 7]
    assert sizes_of("tokens=100,seqs=4,max=70") == [70, 10, 10, 10]
    assert sizes_of("tokens=100,seqs=4") == [25] * 4
    skewed = torch.tensor(sizes_of("tokens=100000,seqs=200,cv=2"), dtype=torch.float64)
    assert (skewed.sum(), skewed.std(correction=0) / skewed.mean()) == pytest.approx((100000, 2), rel=0.01)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tokens=100", "give tokens and seqs"),
        ("tokens=100,seqs=2,max=10", "cannot make"),
        ("lengths=5/7,seqs=3", "disagrees"),
    ],
)
def test_bad_lengths(text, words):
    with pytest.raises(BadInput, match=words):
        sizes_of(text)


def test_the_library_reads_no_lengths_file(tmp_path):
    (tmp_path / "sizes").write_text("5")
    with pytest.raises(ValueError, match="not a list of lengths"):
        attn_varlen.derive({"lengths": str(tmp_path / "sizes")})
