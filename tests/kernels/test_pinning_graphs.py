"""Pinned kernels under torch.compile, and in a captured graph."""

import pytest
import torch
import triton
from torch.fx.experimental.proxy_tensor import make_fx

import tuner_kernels
from tests.kernels.pinning_support import add_block, autotuned, block_of, write_table
from tests.kernels.test_graphs import never_waiting
from tuner_kernels import pin_all
from tuner_kernels.common.math import INTERPRETED
from tuner_kernels.runtime import interception, pinning

pytestmark = pytest.mark.filterwarnings("error:The table")
EVERY_CONFIG = [(16, 4), (32, 4), (64, 4)]


def calling(kernel, wrap=lambda kernel: kernel, **kwargs):
    computes_n = isinstance(kernel, triton.runtime.Heuristics)

    def call(x: torch.Tensor) -> torch.Tensor:
        out, n = torch.zeros_like(x), x.shape[0]
        sizes = () if computes_n else (n,)
        wrap(kernel)[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, *sizes, **kwargs)
        return out

    return call


def configs_in(graph):
    """Returns the (BLOCK, num_warps) among which Inductor would choose for the graph's launch."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    (launch,) = [node.kwargs for node in graph.graph.nodes if "kernel_idx" in node.kwargs]
    kernel = kernel_side_table.get_kernel(launch["kernel_idx"])
    given = kernel_side_table.get_constant_args(launch["constant_args_idx"]) | launch["kwargs"]
    assert all(config.kwargs.keys() <= {*kernel.arg_names} for config in kernel.configs)
    return [((given | config.kwargs)["BLOCK"], config.num_warps) for config in kernel.configs]


@pytest.fixture
def traced(monkeypatch):
    """Compiles a function so that it returns its graph's configs and runs nothing. `graphs` lists the compilations."""
    # Dynamo recognises Triton's kernels only on a host with a GPU.
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    torch.compiler.reset()

    def traced(function, **options):
        def backend(graph, inputs):
            traced.graphs.append(configs := configs_in(graph))
            return lambda *_: [ran.append(configs) or torch.zeros(1)]

        ran, compiled = [], torch.compile(function, backend=backend, fullgraph=True, **options)
        return lambda n: (compiled(torch.zeros(n)), ran[-1])[1]

    traced.graphs = []
    return traced


def small_blocks(configs, args, **kwargs):
    return [config for config in configs if config.kwargs["BLOCK"] <= 64]


@pytest.mark.service
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("style", ["bare", "heuristics above", "heuristics below", "wrap_triton", "pruned"])
def test_dynamo_sees_only_the_rows_config(tmp_path, traced, style, dynamic):
    def jit(function):
        kernel = triton.JITFunction(function)
        return triton.heuristics({})(kernel) if style == "heuristics below" else kernel

    kernel = autotuned(jit=jit, prune_configs_by={"early_config_prune": small_blocks} if style == "pruned" else None)
    pin_all(write_table(tmp_path / "t.json", kernel, [(40, {"BLOCK": 32, "num_warps": 8}), (50, 64)]))
    outer = triton.heuristics({"n": lambda args: args["x"].shape[0]})(kernel) if style.endswith("above") else kernel
    call = traced(calling(outer, *[torch.library.wrap_triton] * (style == "wrap_triton")), dynamic=dynamic)
    assert [call(40), call(50), call(40)] == [[(32, 8)], [(64, 4)], [(32, 8)]]
    assert len(kernel.configs) == 3


@pytest.mark.service
def test_misses_share_one_symbolic_graph_that_no_row_runs(tmp_path, traced):
    kernel = autotuned(jit=triton.JITFunction)
    pin_all(write_table(tmp_path / "t.json", kernel, [(40, 32)]))
    call = traced(calling(kernel), dynamic=True)
    assert [call(n) for n in (41, 42, 40, 43)] == [EVERY_CONFIG, EVERY_CONFIG, [(32, 4)], EVERY_CONFIG]
    assert len(traced.graphs) == 2


@pytest.mark.service
def test_nearest_and_error_apply_while_tracing(tmp_path, traced):
    kernel = autotuned(jit=triton.JITFunction)
    pin_all(write_table(tmp_path / "t.json", kernel, [(40, 32), (400, 64)]), on_miss="nearest")
    call = traced(calling(kernel), dynamic=True)
    assert [call(41), call(300)] == [[(32, 4)], [(64, 4)]]
    pin_all(on_miss="error")
    with pytest.raises(Exception, match=r"no table has a usable row for .*add_block with n=42"):
        call(42)


@pytest.mark.service
def test_a_traced_plain_kernel_takes_its_row_and_stays_pinned(tmp_path, traced):
    kernel = triton.JITFunction(add_block)
    row = {"BLOCK": 16, "dtypes": "fp32/fp32"}, {"BLOCK": 64, "num_warps": 8}
    pin_all(write_table(tmp_path / "t.json", kernel, [row]))
    assert traced(calling(kernel, BLOCK=16, num_warps=2))(40) == [(64, 8)]
    assert not interception.is_left_alone(kernel)


@pytest.mark.service
def test_a_computed_key_is_traced(tmp_path, traced):
    key = {"n": lambda args: args["x"].shape[0]}
    kernel = tuner_kernels.pinned("own", key=key, default=triton.Config({"BLOCK": 16}))(triton.JITFunction(add_block))
    tuner_kernels.use_table(write_table(tmp_path / "t.json", kernel.fn, [({"n": 40}, 32)], name="own"))
    call = traced(calling(kernel), dynamic=True)
    assert [call(40), call(41)] == [[(32, 4)], [(16, 4)]]


@pytest.mark.service
@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_wrap_triton_gets_the_config_without_a_grf_mode(tmp_path, mode):
    configs = [triton.Config({"BLOCK": block, "grf_mode": "256"}) for block in (16, 32)]
    kernel = triton.autotune(configs, key=["n"])(triton.JITFunction(add_block))
    pin_all(write_table(tmp_path / "t.json", kernel, [(40, {"BLOCK": 32, "grf_mode": "256"})]))
    graph = make_fx(calling(kernel, torch.library.wrap_triton), tracing_mode=mode)(torch.zeros(40))
    assert configs_in(graph) == [(32, 4)]
    assert kernel.best_config is configs[1]


@pytest.mark.service
@pytest.mark.skipif(not INTERPRETED, reason="uses CPU tensors")
def test_a_triton_op_runs_the_row_eagerly_and_from_its_graph(tmp_path):
    kernel = autotuned(jit=triton.JITFunction)
    kernel.fn.run = lambda x, out, n, BLOCK, **_: out.fill_(BLOCK)
    pin_all(write_table(tmp_path / "t.json", kernel, [(40, 32), (50, 64)]), on_miss="error")
    op = torch.library.triton_op("pinning::fill", calling(kernel, torch.library.wrap_triton), mutates_args=())
    for call in (op, torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True, dynamic=True)):
        assert [call(torch.zeros(n))[0] for n in (40, 50)] == [32, 64]


@pytest.mark.service
@pytest.mark.skipif(not INTERPRETED, reason="uses CPU tensors")
def test_a_launch_after_a_graph_break_is_pinned(tmp_path):
    kernel = autotuned(hook=lambda args: None)
    pin_all(write_table(tmp_path / "t.json", kernel, [(40, 32)]))
    assert torch.compile(calling(kernel), backend="eager")(torch.zeros(40))[-1] == 32


def test_other_rows_give_torchs_caches_another_key(tmp_path):
    kernel, tags = autotuned(), []
    with torch.compiler.config.patch(cache_key_tag="mine"):
        for block in (16, 32, 16):
            pin_all(write_table(tmp_path / "t.json", kernel, [(40, block)]))
            tags.append(torch.compiler.config.cache_key_tag)
        pinning.unpin()
        assert torch.compiler.config.cache_key_tag == "mine"
    assert tags[0] == tags[2] != tags[1]


@pytest.mark.gpu
@pytest.mark.parametrize("as_op", [False, True])
def test_inductor_runs_the_row(tmp_path, gpu, as_op):
    kernel = autotuned()
    call = calling(kernel)
    if as_op:
        call = torch.library.triton_op("pinning::add", calling(kernel, torch.library.wrap_triton), mutates_args=())
    for block in (32, 128):
        torch.compiler.reset()
        knobs = {"BLOCK": block, "grf_mode": "256"}
        pin_all(write_table(tmp_path / "t.json", kernel, [(40, knobs), (50, 64)], device=gpu))
        compiled = torch.compile(lambda x: call(x), fullgraph=True, dynamic=True)
        assert [compiled(torch.zeros(n, device=gpu))[-1].item() for n in (40, 50)] == [block, 64]


@pytest.mark.gpu
def test_a_graph_captures_a_keys_first_launch(tmp_path, gpu):
    kernel = autotuned(reset_to_zero=["out"])
    pin_all(write_table(tmp_path / "t.json", kernel, [(40, 32), (50, 32)], device=gpu))
    assert block_of(kernel, 40, device=gpu) == 32
    backend, x, out = torch.get_device_module(gpu), torch.ones(50, device=gpu), torch.zeros(50, device=gpu)
    graph = backend.CUDAGraph() if gpu.type == "cuda" else backend.XPUGraph()
    with backend.graph(graph), never_waiting(gpu):
        kernel[(2,)](x, out, 50)
    graph.replay()
    graph.replay()
    assert out.tolist() == [66] * 50
