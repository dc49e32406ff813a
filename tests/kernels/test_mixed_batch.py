"""Packed queries over a KV cache, with sinks, ALiBi and fp8, against float64."""

import itertools
import math
import random

import pytest
import torch

from tests.kernels.support import (
    assert_lse_matches,
    assert_matches,
    random_config,
    random_heads,
    random_score_options,
    seeds,
    wide,
)
from tuner.backends.triton_hooks import intercepted
from tuner.benchmark.accuracy import nan_filled_allocations
from tuner_kernels import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tuner_kernels.attention import launch, reference
from tuner_kernels.attention.inputs import KVCache, Packing, Rotary, ScoreOptions
from tuner_kernels.attention.templates import attn, attn_decode, attn_varlen, indices, normal, paged_cache
from tuner_kernels.backends import hardware_of
from tuner_kernels.runtime import dispatch

E4M3 = torch.float8_e4m3fn
SMALL = {"h": 4, "hkv": 1, "d": 16, "dv": 16, "dtype": "fp16", "page": 16}


def offsets(lengths, device):
    return indices([0, *itertools.accumulate(lengths)], device)


def has_fp8(device):
    hardware = hardware_of(device)
    return hardware.backend != "cuda" or int(hardware.arch) >= 89


def random_options(rng, shape, b, device, fp8):
    """A ScoreOptions with any of its tensors, and the keyword arguments that ask an op for it."""
    scores, options = random_score_options(rng, shape["d"])
    tensors = {}
    if rng.random() < 0.5:
        sinks = (2 * torch.randn(shape["h"], device=device)).to(rng.choice([torch.float32, torch.bfloat16]))
        sinks[0] = rng.choice([0.0, -math.inf])
        tensors["sinks"] = options[rng.choice(["sinks", "s_aux"])] = sinks
    if rng.random() < 0.4:
        sizes = rng.choice([(shape["h"],), (b, shape["h"])])
        tensors["slopes"] = options["alibi_slopes"] = torch.rand(sizes, device=device) / 4
    for name in fp8:
        descale = torch.rand(rng.choice([(), (b, 1), (b, shape["hkv"])]), device=device) + 0.3
        descale = rng.choice([descale, descale.expand(b, shape["hkv"])])
        tensors[f"{name}_descale"] = options[f"{name}_descale"] = descale
    return scores._replace(**tensors), options


@pytest.mark.parametrize("seed", seeds(32))
def test_random_batches_options_and_configs(device, seed, monkeypatch):
    rng = random.Random(seed)
    shape = random_heads(rng) | {"page": rng.choice([1, 16, 32, 48])}
    fp8 = rng.choice(["", "kv", "qkv"]) if shape["dtype"] != "fp32" and has_fp8(device) else ""
    q_lengths = [*rng.choices(rng.choice([[1], [0, 1, 2, 5], [0, 1, 1, 3, 17, 70]]), k=3), rng.choice([1, 1, 20])]
    k_lengths = [max(length + rng.choice([-1, 0, 33, 100]), 0) for length in q_lengths]
    q, cu = normal(shape, device, sum(q_lengths) + rng.choice([0, 0, 3]), "h", "d"), offsets(q_lengths, device)
    cache = paged_cache(shape, device, [length + 1 for length in k_lengths])
    for row, length in enumerate(k_lengths):
        place = cache.pages[row, length // shape["page"]], slice(length % shape["page"], None)
        cache.k[place] = cache.v[place] = torch.nan
    if fp8:
        dtype = rng.choice([E4M3, E4M3, torch.float8_e5m2])
        q, cache = q.to(dtype) if "q" in fp8 else q, KVCache(cache.k.to(dtype), cache.v.to(dtype), cache.pages)
    scores, options = random_options(rng, shape, 4, device, fp8)
    tuned = shape | ({"dtype": "fp8"} if fp8 else {})
    configs = {
        attn_varlen: random_config(rng, attn_varlen, tuned | {"lengths": 9}, device),
        attn_decode: random_config(rng, attn_decode, tuned | {"sk": 96}, device),
    }
    configs[attn_decode]["SPLITS"] = min(configs[attn_decode]["SPLITS"], 3)
    monkeypatch.setattr(dispatch, "config_for", lambda template, *_: configs[template])
    # The longest length is a hint, so a wrong one must change nothing.
    options |= {"max_seqlen_q": rng.choice([max(q_lengths)] * 3 + [None, 1, 500]), "page_table": cache.pages}
    lengths, used_q = indices(k_lengths, device), None

    with nan_filled_allocations():
        if seed % 2:
            used_q = rng.choice([None, indices([length - length // 3 for length in q_lengths], device)])
            keys = rng.choice([{"seqused_k": lengths}, {"cu_seqlens_k": offsets(k_lengths, device)}])
            out, lse = flash_attn_varlen_func(
                q, cache.k, cache.v, cu, seqused_q=used_q, return_softmax_lse=True, **keys, **options
            )
        else:
            out, lse, *_ = flash_attn_with_kvcache(
                q, cache.k, cache.v, cache_seqlens=lengths, cu_seqlens_q=cu, return_softmax_lse=True, **options
            )

    exact, exact_lse = reference.varlen(*wide(q, cache), Packing(cu, used_q, None, lengths), None, *wide(scores))
    assert out.dtype == (torch.bfloat16 if "q" in fp8 else q.dtype)
    assert_matches(out, exact)
    assert_lse_matches(lse, exact_lse)


@pytest.mark.parametrize("lengths", [[1, 15, 32, 0, 1, 33, 14], [16, 17, 1, 2, 3, 40], [47, 1]])
def test_prefills_beside_decodes_may_start_anywhere_in_a_tile(device, lengths):
    shape, starts = SMALL | {"h": 2}, [3, *(3 + end for end in itertools.accumulate(lengths))]
    q, keys = normal(shape, device, starts[-1] + 16, "h", "d"), [length + 5 for length in lengths]
    cache, packing = (
        paged_cache(shape, device, keys),
        Packing(indices(starts, device), None, None, indices(keys, device)),
    )
    config = {"BLOCK_M": 16, "BLOCK_N": 32, "LOADS": "pointers", "PEEL": 0, "num_warps": 4, "num_stages": 2}
    options, out = ScoreOptions(0.25, right=0), torch.zeros_like(q)
    launch.varlen(config, q, cache, packing, None, options, out=out, decoded=1)
    expected = reference.varlen(*wide(q, cache), packing, None, options)[0]
    expected[[start for start, length in zip(starts, lengths, strict=False) if length == 1]] = 0
    assert_matches(out, expected)


@pytest.mark.parametrize("hint", [1, 2, 3, 7])
def test_every_query_is_computed_whatever_the_longest_length_is_said_to_be(device, hint):
    # The empty sequences keep the average length at 1, so that the op believes each hint.
    shape = SMALL | {"h": 1}
    cu, q = indices([2, 2, 9, 10, 12, 12, 18] + [18] * 13, device), normal(shape, device, 19, "h", "d")
    cache, lengths = paged_cache(shape, device, [16] * 19), indices([9, 16, 3, 5, 1, 12] + [0] * 13, device)
    with nan_filled_allocations():
        out = flash_attn_varlen_func(
            q, cache.k, cache.v, cu, None, hint, seqused_k=lengths, page_table=cache.pages, causal=True
        )
    packing = Packing(cu, None, None, lengths)
    assert_matches(out, reference.varlen(*wide(q, cache), packing, None, ScoreOptions(0.25, right=0))[0])


@pytest.mark.parametrize("seed", seeds(12))
def test_sinks_alibi_and_fp8_in_a_dense_batch(device, seed):
    rng = random.Random(seed)
    shape = random_heads(rng) | {"b": 2, "sq": rng.choice([1, 20, 40]), "sk": rng.choice([30, 100])}
    fp8 = rng.choice(["", "kv", "qkv"]) if shape["dtype"] != "fp32" and has_fp8(device) else ""
    sizes = {"q": ("sq", "h", "d"), "k": ("sk", "hkv", "d"), "v": ("sk", "hkv", "dv")}
    q, k, v = (normal(shape, device, "b", *each) for each in sizes.values())
    q, k, v = (x.to(E4M3) if name in fp8 else x for name, x in zip(sizes, (q, k, v), strict=True))
    scores, options = random_options(rng, shape, 2, device, fp8)
    options["return_softmax_lse"] = True

    if seed % 3 == 0:
        out, lse = flash_attn_func(q, k, v, config=random_config(rng, attn, shape, device), **options)
    elif seed % 3 == 1:
        config = random_config(rng, attn_decode, shape | ({"dtype": "fp8"} if fp8 else {}), device)
        out, lse, *_ = flash_attn_with_kvcache(q, k, v, config=config | {"SPLITS": 1 + seed % 2}, **options)
    else:
        cu = (offsets([shape[name]] * 2, device) for name in ("sq", "sk"))
        out, lse = flash_attn_varlen_func(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *cu, **options)
        out, lse = out.unflatten(0, (2, -1)), lse.unflatten(1, (2, -1)).transpose(0, 1)

    exact, exact_lse = reference.dense(*wide(q, k, v, scores))
    assert_matches(out, exact)
    assert_lse_matches(lse, exact_lse)


def test_the_reference_agrees_with_torch_on_sinks_alibi_and_descales():
    q, k, v = (torch.randn(2, s, h, 8, dtype=torch.float64) for s, h in ((3, 4), (5, 2), (5, 2)))
    sinks, slopes, descales = (torch.rand(sizes, dtype=torch.float64) for sizes in ((4,), (2, 4), (3, 2, 2)))
    ours = reference.dense(q, k, v, ScoreOptions(8**-0.5, -1, -1, 0.0, 0, sinks, slopes, *descales))[0]

    # A sink is one more key and value of zeros, whose score is all bias.
    distance = (torch.arange(2, 5)[:, None] - torch.arange(5)).abs()
    bias = torch.cat([-slopes[:, :, None, None] * distance, sinks[:, None, None].expand(2, 4, 3, 1)], -1)
    q = q * descales[0].repeat_interleave(2, 1)[:, None, :, None]
    k, v = (torch.cat([x * d[:, None, :, None], 0 * x[:, :1]], 1) for x, d in ((k, descales[1]), (v, descales[2])))
    theirs = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), bias, enable_gqa=True
    )
    torch.testing.assert_close(ours, theirs.transpose(1, 2))


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2])
def test_every_finite_fp8_value_is_read_exactly(device, dtype):
    if not has_fp8(device):
        pytest.skip("needs fp8")
    values = torch.arange(256, device=device).to(torch.uint8).view(dtype).float().nan_to_num(0, 0, 0).view(1, 1, 1, 256)
    q = torch.ones(1, 1, 1, 256, dtype=torch.bfloat16, device=device)
    assert torch.equal(flash_attn_with_kvcache(q, q.to(dtype), values.to(dtype)).float(), values)
    # With one key, the log-sum-exp is its score, and query head i picks channel i.
    q = torch.eye(256, dtype=torch.bfloat16, device=device)[None, None]
    lse = flash_attn_with_kvcache(q, *[values.to(dtype)] * 2, softmax_scale=1.0, return_softmax_lse=True)[1]
    torch.testing.assert_close(lse.flatten(), values.flatten(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("exponent", [-100, -30, 30, 100])
def test_bf16_queries_outside_fp16s_range_meet_fp8_keys(device, exponent):
    if not has_fp8(device):
        pytest.skip("needs fp8")
    q = torch.randn(1, 1, 4, 32, device=device).bfloat16()
    k, v = (torch.randn(1, 40, 1, 32, device=device).to(E4M3) for _ in "kv")
    expected = flash_attn_with_kvcache(q, k.bfloat16(), v.bfloat16(), softmax_scale=0.25)
    q *= 2.0**exponent
    # The heads share a tile, and one that has overflowed must not affect the others.
    q[0, 0, 0, 0] = torch.inf
    out = flash_attn_with_kvcache(q, k, v, softmax_scale=0.25 * 2.0**-exponent)
    torch.testing.assert_close(out[:, :, 1:], expected[:, :, 1:], rtol=2e-2, atol=5e-3)


@pytest.mark.parametrize("descale", [1.0, 1e-12 / 448])
def test_zero_queries_weigh_fp8_keys_equally(device, descale):
    """The small descale is what quantising zeros gives, if their maximum is clamped to 1e-12."""
    if not has_fp8(device):
        pytest.skip("needs fp8")
    q, descale = torch.zeros(1, 1, 4, 32, device=device).to(E4M3), torch.tensor(descale, device=device)
    k, v = (torch.randn(1, 40, 1, 32, device=device).to(E4M3) for _ in "kv")
    out = flash_attn_with_kvcache(q, k, v, q_descale=descale, k_descale=descale)
    torch.testing.assert_close(out, v.float().mean(1).expand_as(q).bfloat16(), rtol=2e-2, atol=5e-3)


@pytest.mark.parametrize("seed", seeds(12))
def test_random_packed_appends(device, seed):
    rng = random.Random(seed)
    shape = SMALL | {"hkv": rng.choice([1, 2]), "page": rng.choice([0, 16])}
    fp8 = "kv" if seed % 2 and has_fp8(device) else ""
    q_lengths, before = [*rng.choices([0, 1, 3, 20], k=2), 18], rng.choices([0, 7, 40], k=3)
    new_lengths = rng.choice([q_lengths, [2, 0, 17], [2, 2, 2]])
    cu, cu_new = offsets(q_lengths, device), offsets(new_lengths, device)
    q = normal(shape, device, sum(q_lengths), "h", "d")
    k, v = (normal(shape, device, sum(new_lengths), "hkv", "d") for _ in range(2))
    cache = paged_cache(shape | {"page": shape["page"] or 64}, device, [64] * 3)
    if fp8:
        cache = KVCache(cache.k.to(E4M3), cache.v.to(E4M3), cache.pages)
    scores, options = random_options(rng, shape, 3, device, fp8)
    scores, options = scores._replace(right=0), options | {"causal": True}
    options |= {"page_table": cache.pages} if shape["page"] else {"cache_batch_idx": cache.pages[:, 0]}
    rotary, angles = None, torch.randn(64, 8, device=device)
    if rng.random() < 0.6:
        rotary = Rotary(angles.cos(), angles.sin(), rng.random() < 0.5)
        options |= dict(zip(("rotary_cos", "rotary_sin", "rotary_interleaved"), rotary, strict=True))
    if new_lengths == [2, 2, 2]:
        options |= {"k": k.unflatten(0, (3, 2)), "v": v.unflatten(0, (3, 2))}
    else:
        options |= {"k": k, "v": v, "cu_seqlens_k_new": cu_new}
    exact_q, exact_cache, exact_k, exact_v, exact_rotary = wide(q, cache, k, v, rotary)

    with nan_filled_allocations():
        out = flash_attn_with_kvcache(
            q, cache.k, cache.v, cache_seqlens=indices(before, device), cu_seqlens_q=cu, max_seqlen_q=20, **options
        )

    for b in range(3):
        queries, new = slice(*cu[b : b + 2].tolist()), slice(*cu_new[b : b + 2].tolist())
        slots, positions = (before[b] + torch.arange(each[b], device=device) for each in (new_lengths, q_lengths))
        place = cache.pages[b, slots // cache.page_size], slots % cache.page_size
        descales = (x.expand(3, shape["hkv"])[b, :, None] if fp8 else 1 for x in (scores.k_descale, scores.v_descale))
        exact_cache.k[place] = reference.rotate(exact_k[new], slots, exact_rotary) / next(descales)
        exact_cache.v[place] = exact_v[new] / next(descales)
        exact_q[queries] = reference.rotate(exact_q[queries], positions, exact_rotary)
    for stored, exact in zip(cache[:2], exact_cache[:2], strict=True):
        # e4m3 rounds to 3 bits, after a rounding to fp16.
        torch.testing.assert_close(stored.double(), exact, rtol=2**-4 + 2**-10 if fp8 else 2**-10, atol=2**-10)
    lengths = indices(before, device) + cu_new.diff()
    assert_matches(out, reference.varlen(exact_q, *wide(cache), Packing(cu, None, None, lengths), None, scores)[0])


@pytest.mark.parametrize("lengths", [None, 32, [40, 33]])
def test_both_kernels_stop_at_the_end_of_a_full_cache(device, lengths):
    q, cache, cu = normal(SMALL, device, 19, "h", "d"), paged_cache(SMALL, device, [32, 32]), offsets([18, 1], device)
    lengths = indices(lengths, device) if isinstance(lengths, list) else lengths
    out = flash_attn_with_kvcache(q, *cache[:2], cache_seqlens=lengths, page_table=cache.pages, cu_seqlens_q=cu)
    packing = Packing(cu, None, None, indices([32, 32], device))
    assert_matches(out, reference.varlen(*wide(q, cache), packing, None, ScoreOptions(0.25))[0])


def test_an_append_to_an_fp8_cache_saturates(device):
    if not has_fp8(device):
        pytest.skip("needs fp8")
    new = torch.tensor([1e4, -1e4, 3.0, 0.0] * 4, dtype=torch.bfloat16, device=device).view(1, 1, 1, 16)
    k, v = (torch.zeros(1, 2, 1, 16, device=device).to(E4M3) for _ in range(2))
    flash_attn_with_kvcache(new * 0, k, v, new, new, cache_seqlens=0, v_descale=torch.tensor(2.0, device=device))
    assert (k[0, 0, 0, :4].tolist(), v[0, 0, 0, :4].tolist()) == ([448, -448, 3, 0], [448, -448, 1.5, 0])
    flash_attn_with_kvcache(new * 0, k, v, v[:, :1].clone(), k[:, :1].clone(), cache_seqlens=1)
    assert k[0, 1, 0, :4].tolist() == [448, -448, 1.5, 0]


@pytest.mark.parametrize(
    ("q_lengths", "kernels"),
    [
        ([1] * 6, {"decode"}),
        ([4] * 6, {"decode"}),
        ([1] * 4 + [200] * 2, {"decode", "varlen"}),
        ([200, 200, 150], {"varlen"}),
    ],
)
def test_decodes_go_to_the_decode_kernel_and_prefills_to_the_other(device, q_lengths, kernels, monkeypatch):
    q, cache = normal(SMALL, device, sum(q_lengths), "h", "d"), paged_cache(SMALL, device, [4096] * len(q_lengths))
    lengths, shapes, launched, config_for = indices([300] * len(q_lengths), device), {}, [], dispatch.config_for

    def recorded(template, shape, hardware):
        shapes[template.name] = shape
        return config_for(template, shape, hardware)

    monkeypatch.setattr(dispatch, "config_for", recorded)
    with intercepted(lambda kernel, kwargs, run: launched.append((kernel.fn.__name__, kwargs))):
        flash_attn_varlen_func(
            q, cache.k, cache.v, offsets(q_lengths, device), None, max(q_lengths), 300, None, lengths,
            page_table=cache.pages, num_splits=2,
        )  # fmt: skip
    arguments = {name.partition("_")[0]: kwargs for name, kwargs in launched if name.endswith("attention_kernel")}
    assert arguments.keys() == kernels
    if "varlen" in kernels:
        shape, long = shapes["attn-varlen"], [length for length in q_lengths if length > 4]
        assert (shape["tokens"], shape["seqs"], shape["max"]) == (sum(long), len(long), 200)
    if "decode" in kernels:
        shape, short = shapes["attn-decode"], [length for length in q_lengths if length < 200]
        assert (shape["b"], shape["sq"], shape["sk"]) == (len(short), short[0], 304)
        assert arguments["decode"]["packed_heads"] == 4
        assert arguments["decode"]["splits"] <= 2


@pytest.mark.parametrize("config", [{"BLOCK_N": 16}, {"BLOCK_N": 64, "PEEL": 0}, {"BLOCK_N": 64, "LOADS": "tma"}])
def test_nan_in_a_masked_key_or_outside_the_sequence_has_no_effect(device, config):
    """A masked value that is not finite may spread within its tile. docs/attention.md says so."""
    if "LOADS" in config and not hardware_of(device).descriptors:
        pytest.skip("needs descriptors")
    q, k, v = (normal(SMALL, device, 1, s, h, 16) for s, h in ((1, 4), (128, 1), (128, 1)))
    exact = reference.dense(*wide(q, k[:, 5:100], v[:, 5:100]), ScoreOptions(0.25, left=20))[0]
    k[:, :79] = v[:, :5] = k[:, 100:] = v[:, 100:] = torch.nan
    bounds = {"cache_leftpad": indices([5], device), "cache_seqlens": 100, "window_size": (20, -1)}
    assert_matches(flash_attn_with_kvcache(q, k, v, **bounds, config=config), exact)
