"""Whole searches, with real workers."""

import json
import os
import runpy
import signal
import subprocess
import sys
import uuid

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support import DOUBLE, ROOT, processes_with, python, search_on, tuner, tuner_json, wait_until
from tuner import templates
from tuner.backends.base import DeviceInfo
from tuner.backends.interpreter import Interpreter
from tuner_db import Store
from tuner_kernels import Hardware

FAULTY = ROOT / "tests" / "tuner" / "faulty.py"
SMALL = "n=16,k=64,type=float32"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def on(request):
    return "--device", request.param


def outcomes(knob="FAULT"):
    with Store("tuner.db") as store:
        return {trial.config[knob]: trial.outcome for trial in store.studies()[0].trials}


def test_search_export_and_run_from_the_table(on):
    for kernel, shape in (("attn", "h=2,hkv=1,s=40,d=16,causal=1"), ("gemm", "24x32x32,bias=1,act=gelu_tanh")):
        (result,) = tuner_json("search", "--kernel", kernel, "--shape", shape, "--trials", 3, *on)["results"]
        assert result["measured"] == result["trials"]["ok"] == sum(result["trials"].values()) == 3
        assert result["timing"] == ("interpreter" if "cpu" in on else "device")
        assert 0 < result["best"]["us"] <= result["default"]["us"]
        del result["measured"]
        assert tuner_json("best", "--kernel", kernel)["results"] == [result]
    assert tuner("export", "--out", "table.py", "--allow-interpreter").exit_code == 0

    code = f"""
import json, torch, tuner_kernels
from torch.nn.functional import gelu, scaled_dot_product_attention as sdpa
from tuner.backends.triton_hooks import intercepted
device = "cpu" if {"cpu" in on} else torch.accelerator.current_accelerator()
sizes = (1, 40, 2, 16), (1, 40, 1, 16), (24, 32), (32, 32), (32,)
q, k, a, w, bias = (torch.randn(size, device=device).bfloat16() for size in sizes)
with intercepted(lambda kernel, knobs, run: (print(json.dumps(knobs, default=str)), run())):
    attended = tuner_kernels.flash_attn_func(q, k, k, causal=True)
    product = tuner_kernels.fused_gemm(a, w.T, bias=bias, act="gelu_tanh")
q, k = q.float().transpose(1, 2), k.float().transpose(1, 2)
assert (attended - sdpa(q, k, k, is_causal=True, enable_gqa=True).transpose(1, 2)).abs().max() < 0.05
exact = gelu(a.float() @ w.float().T + bias, approximate="tanh")
torch.testing.assert_close(product.float(), exact, atol=0.01, rtol=0.01)
"""
    launches = python(code, TUNER_TABLES="table.py", TRITON_INTERPRET=str(int("cpu" in on))).splitlines()
    for row, launch in zip(runpy.run_path("table.py")["ROWS"], launches, strict=True):
        assert row["config"].kwargs.items() <= json.loads(launch).items()


def test_a_users_kernel_ends_up_in_triton_autotune(device):
    command = "search", "--kernel", DOUBLE, "--shape", "n=300", "--shape", "n=77", "--device", device.type
    assert [result["measured"] for result in tuner_json(*command)["results"]] == [6, 6]
    assert tuner("export", "--out", "table.py", "--allow-interpreter").exit_code == 0

    configs = runpy.run_path("table.py")["configs"]("double")
    kernel = templates.load(DOUBLE).launch.__globals__["double_kernel"]
    # Triton's own timer needs a GPU.
    timer = {"do_bench": lambda call, quantiles: [1.0] * 3} if device.type == "cpu" else {}
    x = torch.randn(300, device=device)
    out = torch.empty_like(x)
    triton.autotune(configs, key=["n"], **timer)(kernel)[lambda meta: (triton.cdiv(300, meta["BLOCK"]),)](x, out, 300)
    assert torch.equal(out, 2 * x)


@pytest.mark.service
def test_every_kind_of_failure_costs_only_its_own_trial(on):
    expected = {
        "skips the last block": ("wrong", "off by more"),
        "none": ("ok", ""),
        "leaves a row unwritten": ("wrong", "unwritten"),
        "raises": ("invalid", "constraint 1 is not met"),
        "does not compile": ("invalid", "no such layout"),
        "writes out of bounds": ("crash", ""),
        "hangs": ("timeout", "run took more than 6 s"),
    }
    command = "search", "--kernel", f"{FAULTY}:wrong_default", "--shape", SMALL, "--timeout", 6, *on
    command += "--set", f"FAULT={','.join(expected)}"
    (result,) = tuner_json(*command)["results"]

    found = outcomes()
    assert {fault: outcome.status for fault, outcome in found.items()} == {f: s for f, (s, _) in expected.items()}
    assert all(words in found[fault].message for fault, (_, words) in expected.items())
    assert result["default"] == {"config": {"FAULT": "skips the last block", "SPLITS": 1}, "us": None}
    tuner("export", "--out", "table.py", "--allow-interpreter")
    assert [row["config"].kwargs["FAULT"] for row in runpy.run_path("table.py")["ROWS"]] == ["none"]
    assert tuner_json(*command)["results"][0]["measured"] == 0


def test_when_every_config_raises_the_reasons_are_grouped():
    result = tuner(
        "search", "--kernel", f"{FAULTY}:raising", "--shape", SMALL, "--set", "SPLITS=1,2,4", "--device", "cpu"
    )
    assert result.exit_code == 1
    assert "3 invalid at run: RuntimeError: constraint 1 is not met" in result.stderr.splitlines()[-1]
    assert tuner("export", "--out", "table.py", "--allow-interpreter").exit_code == 1
    assert not os.path.exists("table.py")


class Hopper(Interpreter):
    """Compiles for a real GPU in the pool, and runs in the interpreter."""

    timing = "device"

    def __init__(self):
        # The pool asks first, and then the session.
        self.modes = iter("01")

    def __reduce__(self):
        return Hopper, ()

    def environment(self):
        return {"TRITON_INTERPRET": next(self.modes)}

    def open(self):
        card = Hardware("cuda", "Scripted", "90", 132, shared_bytes=10_000, max_warps=32)
        return DeviceInfo(card, "", "1.0", "host clock", 2**30, True, GPUTarget("cuda", 90, 32))


@pytest.mark.service
@pytest.mark.usefixtures("spawned_workers")
def test_the_pool_compiles_without_a_device_and_survives_its_compilers(tmp_path, monkeypatch):
    marker = uuid.uuid4().hex
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / marker))
    # On one core the others queue behind the slow compile, which must not count against them.
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    settings = {"FAULT": ["none", "compiles for ever", "aborts the compiler", "skips the last block"]}
    search_on(Hopper(), f"{FAULTY}:sound", [SMALL], timeout_s=8, settings=settings)

    assert {fault: (outcome.status, outcome.phase) for fault, outcome in outcomes().items()} == {
        "none": ("ok", "run"),
        "compiles for ever": ("timeout", "compile"),
        "aborts the compiler": ("crash", "compile"),
        "skips the last block": ("wrong", "run"),
    }
    assert len(list((tmp_path / marker).glob("*/matmul_kernel.cubin"))) == 2
    wait_until(lambda: not processes_with(marker))


@pytest.mark.service
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_stopped_search_leaves_no_process_and_repeats_no_trial(tmp_path, monkeypatch, stop, status):
    log, marker = tmp_path / "launches", uuid.uuid4().hex
    log.touch()
    monkeypatch.setenv("LAUNCH_LOG", str(log))
    command = ["search", "--kernel", f"{FAULTY}:logged", "--shape", "n=8", "--exhaustive", "--device", "cpu"]
    environment = os.environ | {"HANG_AT": "61", "MARKER": marker}
    # A shell starts a background job with SIGINT ignored, which the search would inherit from these tests.
    program = ["env", "--default-signal=INT", sys.executable, "-m", "tuner"]
    search = subprocess.Popen([*program, *command], env=environment, stderr=subprocess.PIPE)
    wait_until(lambda: len(set(log.read_text().split())) == 61)
    search.send_signal(stop)

    assert b"Traceback" not in search.communicate()[1]
    assert search.returncode == status
    wait_until(lambda: not processes_with(marker))
    finished = outcomes("N")
    assert [outcome.status for outcome in finished.values()] == ["ok"] * 60
    monkeypatch.setenv("HANG_AT", "0")
    assert tuner_json(*command)["results"][0]["measured"] == 10
    # The re-benchmark may correct a time, and marks the winner. A repeated trial would have its own durations.
    now = outcomes("N")
    assert all((now[n].check_s, now[n].time_s) == (before.check_s, before.time_s) for n, before in finished.items())


@pytest.mark.service
def test_an_edit_makes_results_stale_and_the_old_winner_a_hint(tmp_path):
    file = tmp_path / "double.py"
    file.write_text((ROOT / "examples" / "double.py").read_text())
    command = "search", "--kernel", "double.py:double", "--device", "cpu", "--shape", "n=1000"
    (before,) = tuner_json(*command, "--shape", "n=9", "--set", "BLOCK=1024")["results"][:1]
    file.write_text(file.read_text().replace("2 * tl.load", "2.0 * tl.load"))

    assert "now stale" in tuner(*command, "--set", "BLOCK=16,32,64,1024", "--trials", 2).stderr
    with Store("tuner.db") as store:
        (current,) = [study for study in store.studies() if not study.stale]
    assert before["best"]["config"] in [trial.config for trial in current.trials]
    export = tuner("export", "--out", "table.py", "--allow-interpreter")
    assert "Wrote 1 row" in export.stdout
    assert "n=9 on cpu: it is stale" in export.stderr
    assert tuner("best").stdout.count("[stale]") == 2


@pytest.mark.gpu
def test_valid_splits_of_a_long_sum_pass_and_a_dropped_one_fails():
    settings = "--set", "SPLITS=1,4,16", "--set", "FAULT=none,drops a split"
    tuner_json("search", "--kernel", f"{FAULTY}:sound", "--shape", "n=64,k=32768,type=float16", *settings)
    with Store("tuner.db") as store:
        found = [(trial.config["FAULT"], trial.outcome.status) for trial in store.studies()[0].trials]
    assert sorted(found) == [("drops a split", "wrong")] * 3 + [("none", "ok")] * 3


@pytest.mark.gpu
def test_a_tiny_shapes_winner_is_no_slower_than_the_default_under_graph_replay(gpu):
    (result,) = tuner_json("search", "--kernel", "gemm", "--shape", "1x1024x1024", "--trials", 24)["results"]
    assert result["timing"] == "device"
    template, backend = templates.load("gemm"), torch.get_device_module(gpu)
    inputs = template.inputs(result["shape"], gpu)
    graphs = {}
    for name in ("best", "default"):
        template.launch(result[name]["config"], *inputs)
        graphs[name] = backend.CUDAGraph() if gpu.type == "cuda" else backend.XPUGraph()
        with backend.graph(graphs[name]):
            template.launch(result[name]["config"], *inputs)
    us = {name: triton.testing.do_bench(graph.replay, return_mode="median") for name, graph in graphs.items()}
    assert us["best"] <= 1.03 * us["default"]


@pytest.mark.gpu
def test_a_shape_that_cannot_fit_is_bad_input():
    result = tuner("search", "--kernel", "gemm", "--shape", "1000000x1000000x64")
    assert (result.exit_code, "cannot fit" in result.stderr) == (2, True)
