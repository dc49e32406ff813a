"""What the kernels and their configs do for Intel's compiler. Nothing here needs that compiler."""

import itertools

import pytest
import torch

from tests.kernels.support import assert_matches, wide
from tuner.backends import typical_card
from tuner.backends.triton_hooks import intercepted
from tuner.benchmark.accuracy import nan_filled_allocations
from tuner.benchmark.compile_worker import meta_inputs
from tuner.workloads import shapes
from tuner_kernels.attention import cost as attention_cost
from tuner_kernels.attention.inputs import Positions
from tuner_kernels.attention.templates import indices
from tuner_kernels.backends import hardware_of
from tuner_kernels.common.operands import cdiv
from tuner_kernels.gemm import cost as gemm_cost
from tuner_kernels.registry import TEMPLATES

PVC = typical_card("xpu:pvc")


def parsed(name, text):
    return TEMPLATES[name], shapes.parse(TEMPLATES[name], text)


def launches(template, config, inputs):
    seen = []
    with intercepted(lambda kernel, kwargs, run: seen.append(kwargs)):
        template.launch(config, *inputs)
    return seen


@pytest.mark.parametrize("target", ["xpu:pvc", "xpu:bmg"])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_no_defaults_accumulators_take_over_half_the_registers(target, dtype):
    sizes = itertools.product((1, 100, 4096), (64, 4096, 65536), (4096, 4097), ("none", "swiglu"))
    cases = [("gemm", f"{m}x{n}x{k},act={act}") for m, n, k, act in sizes]
    for d, s in itertools.product((20, 64, 128, 256), (512, 8192)):
        cases += [("attn", f"h=8,s={s},d={d}"), ("attn-sparse", f"h=8,s={s},d={d},block=16")]
        cases += [("attn-varlen", f"tokens={s},seqs=1,h=8,d={d},page={page}") for page in (0, 1, 16)]
        cases += [("attn-decode", f"h=8,hkv=2,sq={sq},sk={s},d={d},page=16") for sq in (1, 8)]
    for name, text in cases:
        template, shape = parsed(name, f"{text},dtype={dtype}")
        config = template.default_for(shape, typical_card(target))
        tiles = (gemm_cost if name == "gemm" else attention_cost).footprint(config, shape)
        assert 4 * tiles.accumulators <= int(config["grf_mode"]) * 64 * config["num_warps"] / 2, text


def test_a_single_row_has_a_tile_for_each_core():
    template, shape = parsed("gemm", "1x4096x4096")
    assert cdiv(4096, template.default_for(shape, PVC)["BLOCK_N"]) >= PVC.cores


@pytest.mark.parametrize(
    ("name", "text", "config", "within"),
    [
        ("attn", "1x16x4096x128", {"BLOCK_M": 256, "BLOCK_N": 32, "num_warps": 16, "num_stages": 2}, 1),
        ("attn", "1x16x16384x64", {"BLOCK_M": 256, "BLOCK_N": 64, "num_warps": 16, "num_stages": 2}, 1),
        ("attn-decode", "8x8x4096x128", {"num_warps": 1}, 1),
        ("gemm", "64x4096x4096", {"BLOCK_K": 128}, 3),
    ],
)
def test_published_winners_are_among_the_first_picks(name, text, config, within):
    template, shape = parsed(name, text)
    assert any(config.items() <= pick.items() for pick in template.picks(shape, PVC)[:within])


@pytest.mark.parametrize(
    ("text", "loads"),
    [
        (f"{2**24}x64x64", "descriptors"),
        (f"{2**24 + 1}x64x64", "pointers"),
        (f"64x64x{2**23 - 32}", "descriptors"),
        (f"64x64x{2**23}", "pointers"),
        (f"64x{2**23}x64", "pointers"),
        (f"64x64x{2**24 + 64},layout=tn", "pointers"),
    ],
)
def test_sizes_at_which_block_loads_would_wrap_use_pointers(text, loads):
    template, shape = parsed("gemm", text)
    default, inputs = template.default_for(shape, PVC), meta_inputs(template.inputs, shape)
    assert default["LOADS"] == launches(template, default | {"LOADS": "descriptors"}, inputs)[0]["LOADS"] == loads


@pytest.mark.parametrize(("pitch", "loads"), [(2**22, "descriptors"), (2**23, "pointers")])
def test_a_pitch_at_which_block_loads_would_wrap_uses_pointers(pitch, loads):
    template, shape = parsed("attn", "1x1x64x64")
    q, k, v, score_options = meta_inputs(template.inputs, shape)
    k = k.new_empty_strided(k.shape, (64, pitch, 64, 1))
    assert launches(template, template.default_for(shape, PVC), (q, k, v, score_options))[0]["LOADS"] == loads


@pytest.mark.parametrize("page", [16, 48, 64])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("attn-varlen", "lengths=70/0/33/192,h=2,hkv=1,d=40,dv=64,mask=causal"),
        ("attn-varlen", "lengths=150/17,h=1,d=32,window=40"),
        ("attn-decode", "b=2,h=6,hkv=2,sk=192,fill=0.53,d=64"),
        ("attn-decode", "b=2,h=2,sq=3,sk=192,fill=0.3,d=32"),
        ("attn-decode", "h=4,hkv=2,sq=5,sk=192,d=32,window=50"),
    ],
)
def test_a_paged_cache_is_read_through_descriptors(device, name, text, page):
    template, shape = parsed(name, f"{text},page={page},dtype=fp16")
    if not hardware_of(device).descriptors:
        pytest.skip("this GPU has no descriptors")
    inputs = template.inputs(shape, device)
    cache, lengths = inputs[1], inputs[2].table if name == "attn-decode" else inputs[2].cu_k.diff()
    for pages, length in zip(cache.pages, lengths.tolist(), strict=True):
        # What lies past a sequence must not be read.
        if length % page:
            cache.k[pages[length // page], length % page :] = cache.v[pages[length // page], length % page :] = (
                torch.nan
            )
        pages[cdiv(length, page) :] = 2**30
    config = template.default_for(shape, hardware_of(device)) | {"LOADS": "descriptors", "BLOCK_N": 16}
    config["num_stages"] = 1
    assert launches(template, config, inputs)[0]["LOADS"] == "descriptors"
    with nan_filled_allocations():
        assert_matches(template.launch(config, *inputs), template.reference(*wide(*inputs)))


@pytest.mark.parametrize(("capability", "loads"), [(0, "descriptors"), (90, "pointers")])
def test_a_pipelined_loop_over_pages_uses_pointers_on_nvidia(monkeypatch, capability, loads):
    monkeypatch.setattr("tuner_kernels.backends.nvidia.target_capability", lambda: capability)
    template, shape = parsed("attn-decode", "h=2,sk=192,d=64,page=48")
    config = template.default_for(shape, PVC) | {"num_stages": 2}
    assert launches(template, config, meta_inputs(template.inputs, shape))[0]["LOADS"] == loads


def test_key_tiles_that_could_span_two_pages_use_pointers():
    template, shape = parsed("attn-decode", "h=2,sk=192,d=64,page=48")
    q, cache, _, _, score_options = meta_inputs(template.inputs, shape)
    default, leftpad = template.default_for(shape, PVC), indices([5], q.device)
    assert (default["LOADS"], default["BLOCK_N"]) == ("descriptors", 16)
    for config, padding in ((default | {"BLOCK_N": 32}, None), (default, leftpad)):
        assert (
            launches(template, config, (q, cache, Positions(None, 9), padding, score_options))[0]["LOADS"] == "pointers"
        )


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_every_launch_asks_for_fma_fusion(template):
    shape = shapes.complete(template, template.example)
    config = template.default_for(shape, PVC)
    config |= {name: 2 for name in ("SPLITS", "SPLIT_K") if name in config}
    assert {each["enable_fp_fusion"] for each in launches(template, config, meta_inputs(template.inputs, shape))} == {
        True
    }
