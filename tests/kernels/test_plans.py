import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tuner_kernels as tk
from tests.kernels import random_calls
from tests.kernels.random_calls import ordinary_calls
from tests.support import python, store_winner, tuner
from tuner.workloads import shapes
from tuner_kernels.backends import hardware_of
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import direct_launch, key_lengths, lookup, plans


@pytest.fixture(autouse=True)
def with_plans(monkeypatch):
    monkeypatch.setattr(plans, "enabled", True)


def warm(call):
    """Calls until the plan serves, and returns its result."""
    call(), call()
    with ordinary_calls() as seen:
        result = call()
    assert not seen
    return result


def operands(device, dtype=torch.float16):
    return torch.randn(2, 16, 16, device=device, dtype=dtype).unbind()


def decode_over(length, device):
    q, cache = (torch.randn(1, 1, tokens, 16, device=device).half().transpose(1, 2) for tokens in (1, length))
    return tk.flash_attn_with_kvcache(q, cache, cache)


def use_row(tmp_path, device, kernel, text, change):
    template, hardware = TEMPLATES[kernel], hardware_of(device)
    shape = shapes.parse(template, text)
    config, rules = template.default_for(shape, hardware) | change, shapes.key_rules(template)
    store_winner(tmp_path / "t.db", shape, config, rules=rules, kernel=kernel, device=hardware.name)
    tuner("export", "--db", tmp_path / "t.db", "--out", tmp_path / "t.json", "--device", "none")
    tk.use_table(tmp_path / "t.json")


@pytest.mark.service
def test_a_plan_hands_the_c_launcher_what_the_ordinary_launch_does():
    code = "from tests.kernels import recorded_launches; recorded_launches.main(range(3))"
    assert python(code, TRITON_INTERPRET="0", PYTHONPATH=":".join(sys.path)) == "ok\n"


@pytest.mark.parametrize(
    "seed", [pytest.param(0, marks=pytest.mark.service), *(pytest.param(n, marks=pytest.mark.gpu) for n in range(1, 6))]
)
@pytest.mark.parametrize("name", random_calls.OPS)
def test_a_plan_gives_the_same_bits(name, seed, device, monkeypatch):
    def outcome(step):
        op, args, kwargs = random_calls.call(name, seed, step, device)
        if not hardware_of(device).descriptors and "config" in kwargs:
            kwargs["config"]["LOADS"] = "pointers"
        return [x for x in tree_leaves((op(*args, **kwargs), args)) if isinstance(x, torch.Tensor)]

    steps = range(2 if device.type == "cpu" else random_calls.STEPS)
    planned = [outcome(step) for step in steps]
    if device.type != "cpu":
        outcome(steps[-1])
    with ordinary_calls() as seen:
        planned[-1] = outcome(steps[-1])
    assert not seen
    monkeypatch.setattr(plans, "enabled", False)
    torch.testing.assert_close(planned, [outcome(step) for step in steps], rtol=0, atol=0, check_stride=True)


def test_a_plan_keeps_no_tensor_alive(device):
    tensors = [x.clone() for x in operands(device)]
    tensors.append(warm(lambda: tk.fused_gemm(*tensors)))
    references = [weakref.ref(x) for x in tensors]
    gc.disable()
    tensors.clear()
    alive = [reference() for reference in references]
    gc.enable()
    assert alive == [None] * 3


def test_a_plan_works_in_inference_mode(device):
    a, b = operands(device)
    with torch.inference_mode():
        out = warm(lambda: tk.fused_gemm(a[None] + 0, b))
    assert out.is_inference()
    assert not tk.fused_gemm(a[None] + 0, b).is_inference()


def test_a_plan_runs_under_a_default_device(device):
    a, b = operands(device)
    expected = tk.fused_gemm(a, b)
    with torch.device("meta"):
        out = warm(lambda: tk.fused_gemm(a, b))
        assert torch.empty(0).is_meta
    assert torch.equal(out, expected)


@pytest.mark.service
def test_a_compiled_graph_calls_the_torch_op_which_has_its_own_plan(device):
    (a, b), graphs = operands(device), []
    expected = warm(lambda: tk.fused_gemm(a, b))
    compiled = torch.compile(tk.fused_gemm, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    plans.cache.clear()
    assert all(torch.equal(compiled(a, b), expected) for _ in range(3))
    assert "torch.ops.tuner.gemm" in graphs[0].code
    assert [len(each) for each in plans.cache.values()] == [1]


def test_a_plan_counts_calls_and_follows_a_new_table(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_MISSES", str(tmp_path / "misses"))
    a, b = operands(device)
    warm(lambda: tk.fused_gemm(a, b))
    assert '"count"' in (tmp_path / "misses").read_text()
    use_row(tmp_path, device, "gemm", "16x16x16,dtype=fp16,layout=nn", {"GROUP_M": 3})
    with ordinary_calls() as seen:
        warm(lambda: tk.fused_gemm(a, b))
    assert len(seen) == 1
    assert tk.stats() == {"exact": 3, "near": 0, "default": 3}


def test_a_plan_follows_tf32_and_autocast(device, monkeypatch, request):
    a, b = operands(device, torch.float32)
    warm(lambda: tk.fused_gemm(a, b))
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(device.type, dtype):
            ours = warm(lambda: tk.fused_gemm(a, b))
        assert torch.equal(ours, tk.fused_gemm(a.to(dtype), b.to(dtype)))
    if device.type == "xpu":
        monkeypatch.setattr(torch.backends.mkldnn, "allow_tf32", True)
    else:
        settings = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
        before, settings.matmul.fp32_precision = settings.matmul.fp32_precision, "tf32"
        request.addfinalizer(lambda: setattr(settings.matmul, "fp32_precision", before))
    tk.fused_gemm(a, b)
    assert {choice.shape["dtype"] for choice in lookup.choices.values()} == {"fp32", "bf16", "fp16", "tf32"}


def test_a_plan_skips_no_check(device):
    a, b = operands(device)
    weight = torch.nn.Parameter(b)
    with torch.no_grad():
        warm(lambda: tk.fused_gemm(a, weight, config={"GROUP_M": 2}))
        with pytest.raises(ValueError, match="GROUP_M"):
            tk.fused_gemm(a, weight, config={"GROUP_M": 2.0})
    assert tk.fused_gemm(a, weight, config={"GROUP_M": 2}).requires_grad
    q, cache = a[None, :1, None], b[None, :, None]
    warm(lambda: tk.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=9))
    for _ in range(3):
        with pytest.raises(ValueError, match="17 cached"):
            tk.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=17)
    warm(lambda: tk.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=10))


@pytest.mark.service
def test_modes_subclasses_and_the_profiler_see_the_torch_op(device):
    a, b = operands(device)
    seen = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **kwargs or {})

    class Subclass(torch.Tensor):
        pass

    expected = warm(lambda: tk.fused_gemm(a, b))
    with Mode():
        assert torch.equal(tk.fused_gemm(a, b), expected)
    assert "tuner.gemm.default" in seen
    assert type(tk.fused_gemm(a.as_subclass(Subclass), b)) is Subclass
    with torch.autograd.profiler.profile() as profile:
        tk.fused_gemm(a, b)
    assert "tuner::gemm" in [event.name for event in profile.function_events]
    calls = tk.stats()
    for _ in range(3):
        assert tk.fused_gemm(a.to("meta"), b.to("meta")).is_meta
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            assert tk.fused_gemm(a, b).fake_mode is mode
    assert tk.stats() == calls


def test_a_growing_cache_is_traced_and_looked_up_once(device):
    with ordinary_calls() as seen:
        for length in range(34, 40):
            decode_over(length, device)
    assert (len(seen), len(lookup.choices), sum(tk.stats().values())) == (2, 1, 6)


def test_only_a_rows_own_length_is_exact(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_MISSES", str(tmp_path / "misses"))
    warm(lambda: decode_over(47, device))
    assert '"sk": 47' in (tmp_path / "misses").read_text()
    use_row(tmp_path, device, "attn-decode", "h=1,sk=48,d=16,dtype=fp16", {})
    for length in (46, 47, 48):
        decode_over(length, device)
    assert tk.stats() == {"exact": 1, "near": 2, "default": 3}


def test_lengths_round_up_by_at_most_a_quarter():
    assert [key_lengths.rounded(n) for n in (1, 16, 17, 512, 513, 641, 4097)] == [16, 16, 32, 512, 640, 768, 5120]


def test_the_cache_is_bounded(device, monkeypatch):
    monkeypatch.setattr(plans, "MAX_LAYOUTS", 3)
    a, b = operands(device)
    for rows in range(1, 6):
        tk.fused_gemm(a[:rows], b)
        assert 0 < len(plans.cache) <= 3


@pytest.mark.parametrize(("version", "known"), [("3.6.0", True), ("3.7.2+git", True), ("3.10.0", False)])
def test_an_unknown_triton_gets_no_plans(version, known, monkeypatch):
    monkeypatch.setattr(direct_launch, "INTERPRETED", False)
    monkeypatch.setattr(triton, "__version__", version)
    assert direct_launch.is_supported() == known


@pytest.mark.parametrize("config", [{"BLOCK_K": 16}, {"BLOCK_M": 2**19}])
def test_a_config_that_conflicts_with_the_tables_leaves_the_cache_as_it_is(config, device):
    new, cache = torch.ones(1, 1, 1, 16, device=device), torch.zeros(1, 8, 1, 16, device=device)
    for _ in range(3):
        with pytest.raises(ValueError, match="config"):
            tk.flash_attn_with_kvcache(new, cache, cache, new, new, cache_seqlens=3, config=config)
    assert not cache.any()


@pytest.mark.gpu
def test_a_plan_launches_on_the_current_stream_of_any_thread(gpu):
    a, b = operands(gpu)
    expected = warm(lambda: tk.fused_gemm(a, b))
    torch.accelerator.synchronize()

    def on_own_stream(_):
        with torch.Stream(gpu):
            return all(torch.equal(tk.fused_gemm(a.clone(), b), expected) for _ in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(on_own_stream, range(4)))


@pytest.mark.gpu
def test_a_graph_captures_a_plan(gpu):
    if gpu.type != "cuda":
        pytest.skip("needs CUDA graphs")
    (a, b), graph = operands(gpu), torch.cuda.CUDAGraph()
    warm(lambda: tk.fused_gemm(a, b))
    with torch.cuda.graph(graph), ordinary_calls() as seen:
        out = tk.fused_gemm(a, b)
    a.normal_()
    graph.replay()
    assert not seen
    assert torch.equal(out, tk.fused_gemm(a, b))


@pytest.mark.gpu
def test_a_plan_launches_on_its_tensors_device(gpu):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two GPUs")
    a, b = operands(torch.device(gpu.type, 1))
    assert torch.equal(tk.fused_gemm(a, b), warm(lambda: tk.fused_gemm(a, b)))
