"""What holds for every built-in template."""

import pytest
import torch

from tests.kernels.support import assert_matches, wide
from tests.support import store_winner, tuner
from tuner.backends import choose_target
from tuner.benchmark.accuracy import AccuracyCheck, nan_filled_allocations
from tuner.benchmark.compile_worker import as_tuple
from tuner.search import space
from tuner.workloads import shapes
from tuner.workloads.suites import random_suites, suites
from tuner_kernels import Hardware, flash_attn_varlen_func, flash_attn_with_kvcache, sparse_attention, use_table
from tuner_kernels.backends import hardware_of
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import dispatch

every_template = pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)

CARDS = [choose_target(name).hardware for name in ("cuda:86", "cuda:90", "hip:gfx942")]
CARDS += [Hardware("xpu", "xpu:bmg", "bmg", 20, 128 * 1024, 64, grf_modes=("128", "256"))]

CALLS = {
    "attn-varlen": lambda q, cache, packing, *_: flash_attn_varlen_func(
        q, cache.k, cache.v, packing.cu_q, packing.cu_k, 70, 70, causal=True
    ),
    "attn-decode": lambda q, cache, lengths, *_: flash_attn_with_kvcache(
        q, cache.k, cache.v, cache_seqlens=lengths.table
    ),
    "attn-sparse": lambda q, k, v, cache, layouts, lengths, prompt, rotary, _: sparse_attention(
        *(x.flatten(2) for x in (q, k, v)),
        cache.k.transpose(1, 2),
        cache.v.transpose(1, 2),
        *layouts[:2],
        lengths,
        total_sequence_length=96,
        sparse_block_size=32,
        rotary_cos=rotary.cos,
        rotary_sin=rotary.sin,
    ),
}


def example(template, device):
    shape = shapes.complete(template, template.example)
    return shape, template.inputs(shape, device), template.default_for(shape, hardware_of(device))


@every_template
def test_the_default_passes_the_tuners_check(template, device):
    shape, _, config = example(template, device)
    problem = AccuracyCheck(template, shape, device, seed=0, float64=True)
    with nan_filled_allocations():
        assert problem.mismatch(template.launch(config, *problem.inputs)) is None


@pytest.mark.parametrize("name", [name for name, template in TEMPLATES.items() if template.sample])
def test_sampled_rows_are_those_of_the_whole(name, monkeypatch):
    monkeypatch.setattr("tuner_kernels.template._SAMPLED_END_ROWS", 4)
    monkeypatch.setattr("tuner_kernels.template._SAMPLED_RANDOM_ROWS", 4)
    template = TEMPLATES[name]
    inputs = wide(*example(template, torch.device("cpu"))[1])
    sampled, pick = template.sample(*inputs)
    torch.testing.assert_close(template.reference(*sampled), pick(template.reference(*inputs)))


@pytest.mark.parametrize("name", CALLS)
def test_an_op_finds_the_row_of_the_shape_that_was_searched(name, device, tmp_path, monkeypatch):
    template = TEMPLATES[name]
    shape, inputs, default = example(template, device)
    pinned, rules = default | {"BLOCK_N": 16}, shapes.key_rules(template)
    store_winner(tmp_path / "t.db", shape, pinned, rules=rules, kernel=name, device=hardware_of(device).name)
    tuner("export", "--db", tmp_path / "t.db", "--out", tmp_path / "t.py", "--device", "none")
    use_table(tmp_path / "t.py")
    chosen, choose = [], dispatch.config_for
    monkeypatch.setattr(dispatch, "config_for", lambda *args: chosen.append(choose(*args)) or chosen[-1])
    CALLS[name](*inputs)
    assert chosen == [pinned] != [default]


@pytest.mark.parametrize("name", CALLS)
def test_an_op_traces_whole(name, device):
    inputs = example(TEMPLATES[name], device)[1]
    assert torch.equal(torch.compile(CALLS[name], fullgraph=True, backend="aot_eager")(*inputs), CALLS[name](*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_an_op_never_synchronises_so_a_graph_can_capture_it(name, gpu):
    inputs, backend = example(TEMPLATES[name], gpu)[1], torch.get_device_module(gpu)
    eager, graph = CALLS[name](*inputs), backend.CUDAGraph() if gpu.type == "cuda" else backend.XPUGraph()
    with backend.graph(graph):
        captured = CALLS[name](*inputs)
    graph.replay()
    assert torch.equal(captured, eager)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("attn", "h=4,hkv=2,s=256,d=64,causal=1"),
        ("attn-varlen", "lengths=200/9/70,h=2,d=64,mask=causal"),
        ("attn-decode", "b=2,h=8,hkv=2,sk=512,d=64,page=16"),
        ("gemm", "64x256x128,bias=1,act=gelu_tanh,residual=1"),
        ("gemm", "64x256x128,bias=1,act=swiglu"),
        ("gemm", "64x256x128,dtype=fp8,scales=row"),
        ("gemm", "64x256x512,dtype=fp8,scales=block"),
        ("attn-sparse", "h=4,hkv=2,s=512,d=64,local=2,stride=3"),
        ("attn-sparse", "h=4,hkv=2,sq=1,sk=512,d=64,local=2,stride=3"),
    ],
)
def test_peers_compute_the_same(name, text, gpu):
    if gpu.type != "cuda":
        pytest.skip("these peers are NVIDIA's")
    template = TEMPLATES[name]
    inputs = template.inputs(shapes.parse(template, text), gpu)
    exact = as_tuple(template.reference(*wide(*inputs)))[0]
    peers = [call for peer, call in template.peers(*inputs).items() if peer != "copy"]
    assert peers
    for call in peers[: 3 if name == "gemm" else 2]:
        assert_matches(call().view_as(exact), exact)


def test_every_suites_shapes_are_valid():
    counts = {
        name: len([shapes.parse(TEMPLATES[kernel], s) for s in texts]) for name, (kernel, texts) in suites().items()
    }
    assert counts == {"attn": 12, "varlen": 10, "decode": 9, "sparse": 3, "gemm": 8, "swiglu": 5, "gemm-fp8": 8} | {
        "attn-bwd": 12,
        "decode-fp8": 9,
        "gemm-block": 8,
        "moe": 15,
    }


@pytest.mark.service
@every_template
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("hardware", CARDS, ids=lambda card: card.name)
def test_every_card_has_a_default_for_the_largest_heads_and_it_lies_in_the_space(template, dtype, hardware):
    largest = {name: value for name, value in {"dtype": dtype, "d": 256}.items() if name in template.shape}
    shape = shapes.complete(template, template.example | largest)
    built = space.build(template, shape, hardware, {})
    assert built.default in built.legal


def test_no_random_attention_has_one_key_which_cudnn_would_refuse():
    for seed in range(40):
        name, texts = random_suites(seed)["attn-random"]
        assert shapes.parse(TEMPLATES[name], texts[0])["sk"] > 1


@pytest.mark.parametrize("seed", range(5))
def test_a_random_suite_is_fixed_by_its_seed_and_covers_the_range(seed):
    assert random_suites(seed) == random_suites(seed) != random_suites(seed + 1)
    gemms, attns = (
        [shapes.parse(TEMPLATES[name], text) for text in texts] for name, texts in random_suites(seed).values()
    )
    for counts in ([shape["m"] for shape in gemms], [shape["sq"] for shape in attns]):
        assert len(set(counts)) == 16 and min(counts) <= 4 and 13_000 < max(counts) <= 16_384
    assert {shape["act"] for shape in gemms} == {"none"}
    assert {(shape["d"], shape["causal"]) for shape in attns} == {(d, c) for d in (64, 128, 256) for c in (0, 1)}
