"""`grouped_gemm` and `fused_moe`, against their formulas in float64."""

import random

import pytest
import torch
from torch.nn import functional

from tests.kernels.support import LIMITS, assert_matches, random_config, scattered, seeds, spread, wide
from tests.kernels.test_templates import CARDS
from tests.support import store_winner, tuner
from tuner.benchmark.accuracy import AccuracyCheck, nan_filled_allocations
from tuner.errors import BadInput
from tuner.search import space
from tuner.workloads import shapes
from tuner.workloads.suites import suites
from tuner_kernels import fused_moe, grouped_gemm, stats, use_table
from tuner_kernels.backends import hardware_of
from tuner_kernels.gemm.quantize import fake_quantize, quantize
from tuner_kernels.gemm.reference import compiled
from tuner_kernels.moe import inputs, launch, routing
from tuner_kernels.moe.templates import grouped, layer

FP8 = torch.float8_e4m3fn
GATES = {
    "swiglu": functional.silu,
    "geglu": functional.gelu,
    "geglu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
KINDS = [{"dtype": "bf16"}, {"dtype": "fp16"}, {"dtype": "fp32"}]
KINDS += [{"dtype": "fp8", "scales": scales, "out": "fp16"} for scales in ("tensor", "row", "block")]
# A seed chooses the kind. Odd sizes and strides fall back to pointer loads, so these seeds have a model's aligned
# tensors, with enough steps along K to fill the pipeline. That is too slow for the interpreter.
ALIGNED_SEEDS = range(12, 30)
SEEDS = [*seeds(12), *(pytest.param(seed, marks=pytest.mark.gpu) for seed in ALIGNED_SEEDS)]


def scaled(x, scale, rows):
    """A matrix, or a batch of them, times its scales in float64. A block is `rows` x 128."""
    if scale is None:
        return x.double()
    by_block = any(1 < count < size for count, size in zip(scale.shape[-2:], x.shape[-2:], strict=False))
    return x.double() * (spread(scale, x, rows) if by_block else scale.double())


def in_fp8(x, width):
    """Round to fp8 in groups of `width` columns, each scaled so that its largest value is 448."""
    parts = [(part, part.abs().amax(-1, keepdim=True)) for part in x.float().split(width, -1)]
    rounded = [(part * (torch.full_like(top, 448) / top)).to(FP8).double() * top / 448 for part, top in parts]
    return torch.cat(rounded, -1)


def exact_layer(
    x, w_gate_up, w_down, weights, ids, act="swiglu", scale_gate_up=None, scale_down=None, block=False, swap=None
):
    """The documented formula, with every expert run on every token, and nothing taken from the template's reference.

    `swap` may replace the hidden values, which are [experts, tokens, i].
    """

    def product(a, w, scale):
        a = a.double() if scale is None else in_fp8(a.to(x.dtype), 128 if block else a.shape[-1])
        return a @ scaled(w, scale, 128).mT

    gate, up = product(x, w_gate_up, scale_gate_up).chunk(2, -1)
    hidden = GATES[act](gate) * up
    y = product(swap(hidden) if swap else hidden, w_down, scale_down)
    chosen = ids[None] == torch.arange(len(w_down), device=x.device)[:, None, None]
    return (y * weights.double().where(chosen, 0).sum(-1, keepdim=True)).sum(0)


def layer_call(given, device):
    x, gate_up, down, weights, ids, act = layer.inputs(shapes.complete(layer, given), device)
    scales = [None if each.scale is None else each.scale.mT for each in (gate_up, down)]
    return [x, gate_up.b.mT, down.b.mT, weights, ids], {"act": act, "scale_gate_up": scales[0], "scale_down": scales[1]}


def small(device, **changes):
    return layer_call({"tokens": 9, "h": 32, "i": 16, "experts": 4, "top_k": 2, "dtype": "fp32"} | changes, device)


def config_for(seed, rng, template, given, device):
    """A random legal config. Aligned seeds take the default once for each kind, and after that its load style."""
    default = template.default_for(shapes.complete(template, given), hardware_of(device))
    if seed in ALIGNED_SEEDS[: len(KINDS)]:
        return default
    return random_config(rng, template, given, device) | ({"LOADS": default["LOADS"]} if seed in ALIGNED_SEEDS else {})


@pytest.mark.parametrize("seed", SEEDS)
def test_random_groups_and_configs(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    given = {"m": rng.choice([1, 37, 150]), "n": rng.choice([24, 130, 144]), "k": rng.choice([144, 131, 272])}
    given |= {"experts": rng.choice([1, 3, 5]), "layout": rng.choice(["nt", "nn"]), "skew": rng.choice([0.0, 4.0])}
    given |= KINDS[seed % len(KINDS)]
    if seed in ALIGNED_SEEDS:
        given |= {"m": rng.choice([15, 700, 700]), "n": rng.choice([256, 400]), "k": rng.choice([1024, 1680])}
    a, (b, scale_b, _), offsets, scale_a, out_dtype = grouped.inputs(shapes.complete(grouped, given), device)
    options = {"scale_a": scale_a, "scale_b": scale_b, "out_dtype": out_dtype}
    config = config_for(seed, rng, grouped, given, device)
    a = a if seed in ALIGNED_SEEDS else scattered(rng, a)
    with nan_filled_allocations():
        out = grouped_gemm(a, b, offsets.long() if seed % 2 else offsets, **options, config=config)
    rows = torch.arange(len(a), device=device)
    every = scaled(a, scale_a, 1) @ scaled(b, scale_b, 128)
    assert_matches(out, every[torch.bucketize(rows, offsets.long(), right=True), rows])


@pytest.mark.parametrize("seed", SEEDS)
def test_random_layers_and_configs(device, monkeypatch, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    given = {"tokens": rng.choice([1, 7, 45]), "h": rng.choice([144, 131, 160]), "i": rng.choice([144, 130])}
    given |= {"experts": rng.choice([2, 3]), "top_k": rng.choice([1, 2]), "act": rng.choice(list(GATES))}
    given |= {"skew": rng.choice([0.0, 4.0]), "ep": rng.choice([1, 2])} | KINDS[seed % len(KINDS)]
    if seed in ALIGNED_SEEDS:
        given |= {"tokens": rng.choice([7, 400, 400]), "h": rng.choice([1024, 1680]), "i": rng.choice([768, 912])}
    (x, *weights, topk_weights, ids), options = layer_call(given, device)
    x = x if seed in ALIGNED_SEEDS else scattered(rng, x)
    call, quantised = (x, *weights, scattered(rng, topk_weights), ids.int() if seed % 2 else ids), []
    monkeypatch.setattr(launch, "quantize", lambda a, by_block: quantised.append(a) or quantize(a, by_block))
    with nan_filled_allocations():
        out = fused_moe(*call, **options, config=config_for(seed, rng, layer, given, device))

    def kernels_hidden(exact):
        """Check the kernel's hidden values, and go on from them. Their last bit can move them by a whole fp8 step."""
        experts, slots = ids.flatten().sort(stable=True)
        chosen = experts[experts >= 0], slots[experts >= 0] // given["top_k"]
        assert_matches(actual := quantised[1][: len(chosen[0])], exact[chosen])
        return exact.index_put(chosen, actual.double())

    swap = kernels_hidden if given["dtype"] == "fp8" else None
    assert_matches(out, exact_layer(*call, **options, block=given.get("scales") == "block", swap=swap))


@pytest.mark.parametrize("by_block", [False, True])
def test_activations_are_quantised_as_torch_rounds_them(device, by_block):
    torch.manual_seed(0)
    x = (torch.randn(19, 1100) * torch.randn(19, 1100).mul(3).exp()).to(device, torch.bfloat16)
    x[3] = 0
    values, scale = quantize(x, by_block)
    expected = in_fp8(x, 128 if by_block else 1100).nan_to_num()
    torch.testing.assert_close(scaled(values, scale, 1), expected, rtol=1e-6, atol=0)
    torch.testing.assert_close(fake_quantize(x.double(), by_block), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("tokens", [1, 171, 1500])
def test_the_sort_is_stable_and_skips_other_ranks(device, tokens):
    torch.manual_seed(tokens)
    ids = torch.randint(-1, 5, (tokens, 3), device=device)
    order, flat = routing.sort_by_expert(ids, 4), ids.flatten()
    slots = torch.cat([(flat == expert).nonzero().flatten() for expert in range(4)])
    assert order.offsets.tolist() == [((flat >= 0) & (flat <= expert)).sum() for expert in range(4)]
    assert order.tokens[: len(slots)].tolist() == (slots // 3).tolist()
    assert order.rows[slots].tolist() == list(range(len(slots)))


@pytest.mark.parametrize("config", [{"GATHER": 1}, {"GATHER": 0}])
def test_idle_experts_and_other_ranks_slots_add_nothing_even_if_they_hold_nan(device, config):
    (x, w_gate_up, w_down, weights, ids), _ = small(device)
    ids[:, 0], ids[:, 1], ids[0], ids[1, 1] = 2, -1, -1, 4
    exact = exact_layer(x, w_gate_up, w_down, weights, ids)
    w_gate_up[[0, 1, 3]], w_down[[0, 1, 3]], weights[:, 1] = torch.nan, torch.nan, torch.nan
    with nan_filled_allocations():
        assert_matches(fused_moe(x, w_gate_up, w_down, weights, ids, config=config), exact)
        assert not fused_moe(x, w_gate_up, w_down, weights, torch.full_like(ids, -1), config=config).any()


def test_a_token_may_choose_one_expert_twice(device):
    call, _ = small(device)
    call[4][:] = 3
    assert_matches(fused_moe(*call), exact_layer(*call))


@pytest.mark.service
def test_512_experts(device):
    call, _ = small(device, experts=512, tokens=2, top_k=3)
    call[4][0, :2] = torch.tensor([0, 511])
    assert_matches(fused_moe(*call), exact_layer(*call))


@pytest.mark.parametrize("offsets", [[0, 5, 5], [-7, 2**31 - 1, 3], [9, 2, 6]])
def test_offsets_never_reach_outside_the_rows(device, offsets):
    a, b = torch.ones(9, 16, device=device), torch.ones(3, 16, 16, device=device)
    with nan_filled_allocations():
        out = grouped_gemm(a, b, torch.tensor(offsets, dtype=torch.int32, device=device))
    written = min(max(offsets), 9)
    assert (out[:written] == 16).all() and out[written:].isnan().all()


def test_no_tokens_and_no_terms(device):
    (x, w_gate_up, w_down, weights, ids), _ = small(device)
    assert fused_moe(x[:0], w_gate_up, w_down, weights[:0], ids[:0]).shape == (0, 32)
    assert torch.equal(fused_moe(x, w_gate_up, w_down, weights[:, :0], ids[:, :0]), torch.zeros_like(x))
    assert torch.equal(grouped_gemm(x[:, :0], w_gate_up[:, :0], ids.new_full((4,), 9)), torch.zeros_like(x))


@pytest.mark.service
@pytest.mark.parametrize("form", [(), (4,), (4, 1, 1), (4, 32), (4, 32, 1)])
def test_each_form_of_scale_means_the_same(device, form):
    call, _ = small(device, tokens=1, dtype="fp8", out="fp32")
    scale, each = torch.full(form, 0.01, device=device), torch.full((4, 1, 1), 0.01, device=device)
    exact = exact_layer(*call, scale_gate_up=each, scale_down=each)
    assert_matches(fused_moe(*call, scale_gate_up=scale, scale_down=scale), exact, torch.bfloat16)


def test_it_follows_autocast(device):
    call, _ = small(device, tokens=2)
    with torch.autocast(device.type, torch.float16):
        out = fused_moe(*call)
    assert out.dtype == torch.float16
    assert (out - exact_layer(*call)).abs().max() < 2 * LIMITS[torch.float16] * out.abs().max()


@pytest.mark.service
def test_both_ops_trace_whole_for_any_token_count(device):
    def both(x, w_gate_up, w_down, weights, ids):
        ends = torch.full((4,), x.shape[0], device=x.device)
        return grouped_gemm(fused_moe(x, w_gate_up, w_down, weights, ids), w_down, ends)

    traced = torch.compile(both, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens, stance in ((9, "default"), (5, "fail_on_recompile")):
        call, _ = small(device, tokens=tokens)
        with torch.compiler.set_stance(stance):
            assert torch.equal(traced(*call), both(*call))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [KINDS[0], KINDS[-1]], ids=["bf16", "block"])
def test_a_graph_captures_the_layer_and_replays_it_on_new_routing(gpu, kind):
    call, options = layer_call({"tokens": 700, "h": 512, "i": 256, "experts": 64, "top_k": 4} | kind, gpu)
    backend = torch.get_device_module(gpu)
    graph = backend.CUDAGraph() if gpu.type == "cuda" else backend.XPUGraph()
    fused_moe(*call, **options)
    with backend.graph(graph):
        captured = fused_moe(*call, **options)
    call[4].copy_(inputs.routing(700, 64, 4, 2.0, 2, gpu)[1])
    graph.replay()
    assert all(torch.equal(captured, fused_moe(*call, **options)) for _ in range(50))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"act": "relu"}, ValueError, "act is 'relu': use one of swiglu, geglu, geglu_tanh"),
        ({"x": torch.ones(1, 9, 32)}, ValueError, r"x is \[1, 9, 32\] and w_down"),
        ({"w_gate_up": torch.ones(4, 16, 32)}, ValueError, r"it must be \[experts, 2i, h\], \[4, 32, 32\]"),
        ({"topk_weights": torch.ones(9, 3)}, ValueError, r"both must be \[9, top_k\]"),
        ({"topk_ids": torch.ones(9, 2)}, TypeError, "topk_ids is torch.float32: use int32 or int64"),
        ({"topk_ids": None}, TypeError, "topk_ids must be a tensor"),
        ({"w_down": torch.ones(4, 32, 16).half()}, TypeError, "both must be x's torch.float32, or fp8"),
        ({"scale_down": torch.ones(4)}, ValueError, "scale_down is for fp8"),
        ({"w_gate_up": torch.ones(4, 32, 32).to(FP8), "w_down": torch.ones(4, 32, 16).to(FP8)}, ValueError, "missing"),
        ({"topk_weights": torch.ones(9, 65), "topk_ids": torch.ones(9, 65).int()}, ValueError, "use at most 64"),
        ({"x": torch.ones(9, 32, requires_grad=True)}, NotImplementedError, "x requires a gradient"),
        ({"config": {"DOWN_WARPS": 3}}, ValueError, "DOWN_WARPS is 3: use a power of two"),
    ],
)
def test_a_bad_call_is_refused(changes, error, message):
    call, _ = small(torch.device("cpu"))
    with pytest.raises(error, match=message):
        fused_moe(**dict(zip(("x", "w_gate_up", "w_down", "topk_weights", "topk_ids"), call, strict=True)) | changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("8x32x16x2x5,ep=2", "from top_k to 4096"),
        ("8x32x16x5000x2", "use 1 to 4096"),
        ("8x32x16x4x2,scales=block", "no other dtype takes them"),
        ("8x32x16x4x2,out=fp16", "only with dtype=fp8"),
        ("1000000x32x16x512x2", "tune fewer tokens"),
        ("8x32x16x4x2,skew=1000", "use at most 16"),
    ],
)
def test_a_bad_shape_is_refused(text, message):
    with pytest.raises(BadInput, match=message):
        shapes.parse(layer, text)


def test_a_row_with_more_choices_than_local_experts_has_inputs_without_its_sample():
    assert shapes.parse(layer, "8x32x16x2x5")["ep"] == 3


def test_skew_concentrates_the_tokens_and_ep_sends_most_to_other_ranks():
    torch.manual_seed(0)
    uniform, skewed, shared = (
        inputs.routing(4000, 16, 2, skew, ep, torch.device("cpu"))[1] for skew, ep in ((0, 1), (1.5, 1), (0, 4))
    )
    assert uniform.flatten().bincount().max() < 600 and skewed.flatten().bincount().max() > 2500
    assert (uniform[:, 0] != uniform[:, 1]).all()
    assert 0.7 < (shared == -1).float().mean() <= 0.75 and shared.max() == 15


@pytest.mark.service
@pytest.mark.parametrize("kind", [KINDS[0], KINDS[-1]], ids=["bf16", "block"])
def test_the_tuners_check_passes_the_layer_and_fails_a_lost_slot(device, kind):
    shape = shapes.complete(layer, {"tokens": 8, "h": 144, "i": 144, "experts": 2, "top_k": 2} | kind)
    check, config = AccuracyCheck(layer, shape, device, 0, True), layer.default_for(shape, hardware_of(device))
    *others, ids, act = check.inputs
    assert check.mismatch(layer.launch(config, *others, ids, act)) is None
    ids = ids.clone()
    ids[5, 1] = -1
    assert check.mismatch(layer.launch(config, *others, ids, act))


@pytest.mark.service
@pytest.mark.parametrize(("template", "text"), [(layer, "40x64x32x4x2,ep=2"), (grouped, "40x64x32x4")])
def test_torchs_baselines_compute_the_same(device, template, text):
    call = template.inputs(shapes.parse(template, text), device)
    peers = template.peers(*call)
    assert peers
    for name, peer in peers.items():
        if device.type != "cpu" or name != "compiled":
            assert_matches(peer(), template.reference(*wide(*call)))


@pytest.mark.service
def test_a_compiled_baseline_stays_compiled_after_many_shapes(monkeypatch):
    graphs, compile_with = [], torch.compile

    def backend(graph, example):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_with(function, backend=backend, **options)
    )
    for size in range(2, 14):
        compiled(lambda x: x + 1)(torch.ones(size))
    assert len(graphs) == 12


@pytest.mark.service
@pytest.mark.parametrize("kind", [KINDS[0], *KINDS[3:]], ids=["bf16", "tensor", "row", "block"])
def test_a_call_finds_the_row_of_the_shape_that_was_searched(device, tmp_path, kind):
    given = {"tokens": 1, "h": 144, "i": 16, "experts": 2, "top_k": 1, "skew": 1.0} | kind
    shape, hardware = shapes.complete(layer, given), hardware_of(device)
    config = layer.default_for(shape, hardware)
    store_winner(tmp_path / "t.db", shape, config, rules=shapes.key_rules(layer), kernel="moe", device=hardware.name)
    tuner("export", "--db", tmp_path / "t.db", "--out", tmp_path / "t.py", "--device", "none")
    use_table(tmp_path / "t.py")
    call, options = layer_call(given, device)
    fused_moe(*call, **options)
    assert stats() == {"exact": 1, "near": 0, "default": 0}


@pytest.mark.parametrize("hardware", CARDS, ids=lambda card: card.name)
def test_every_card_has_a_default_inside_a_space_that_can_be_listed(hardware):
    for text in (*suites()["moe"][1], "4096x72x40x8x2,dtype=fp32", "64x4096x512x16x8,dtype=fp8,ep=8"):
        shape = shapes.parse(layer, text)
        knobs, default = layer.space_for(shape, hardware), layer.default_for(shape, hardware)
        assert space.within({name: list(values) for name, values in knobs.items()}, default)
        assert layer.allows(default, shape, hardware) and layer.default_for(shape | {"ep": 1}, hardware) == default
        assert torch.tensor(list(map(len, knobs.values()))).prod() <= space.MAX_CONFIGS
