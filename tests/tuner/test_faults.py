"""A fault of the host is never stored against a config, and a kernel's own error says where it is."""

import inspect
import os
import sys
from unittest import mock

import pytest
import torch

from tests.support import ROOT, python, tuner, tuner_json
from tests.tuner import unsound
from tuner import templates
from tuner.backends.interpreter import Interpreter
from tuner.benchmark import host_faults
from tuner.benchmark.benchmark_worker import BenchmarkWorker
from tuner.benchmark.kernel_errors import check_toolchain
from tuner.errors import HostFault
from tuner_db import Outcome, Store, summarize_error

UNSOUND = ROOT / "tests" / "tuner" / "unsound.py"
MISTAKE_LINE = inspect.getsourcelines(unsound.helper.fn)[1] + 2
# As torch's c10/cuda/CUDACachingAllocator.cpp words it.
OUT_OF_MEMORY = (
    "CUDA out of memory. Tried to allocate {} GiB. GPU 0 has a total capacity of 79.11 GiB of which 12.00 MiB is free. "
    "Of the allocated memory {} GiB is allocated by PyTorch, and 3.00 MiB is reserved by PyTorch but unallocated."
)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_trial(template, **config):
    worker = BenchmarkWorker(templates.spec_of(template), Interpreter())
    worker.prepare({"n": 8}, 0)
    return worker.run_trial({"FAULT": 0} | config, 0.0)


def raising(error):
    def launch(config, x):
        raise error

    return unsound.template("raising", launch, [0])


@pytest.mark.service
def test_a_full_disk_stops_the_search_and_blames_no_config(monkeypatch):
    command = "search", "--kernel", f"{UNSOUND}:full_disk", "--shape", "n=8", "--device", "cpu"
    monkeypatch.setenv("DISK_FULL", "1")
    result = tuner(*command)
    assert result.exit_code == 1
    assert unsound.FULL_DISK in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
    with Store("tuner.db") as store:
        assert {trial.outcome.status for trial in store.study(1).trials} == {"ok"}
    monkeypatch.delenv("DISK_FULL")
    assert tuner_json(*command)["results"][0]["trials"]["ok"] == 6


@pytest.mark.parametrize("status", ["invalid", "crash"])
def test_a_compile_that_fails_with_no_reason_is_the_hosts_fault_if_the_cache_cannot_be_written(monkeypatch, status):
    outcome = Outcome(status, "compile", "ptxas fatal: Output file could not be opened")
    monkeypatch.setenv("TRITON_CACHE_DIR", "cache")
    host_faults.check_files(outcome)
    monkeypatch.setenv("TRITON_CACHE_DIR", f"{__file__}/cache")
    with pytest.raises(HostFault, match="cannot write to"):
        host_faults.check_files(outcome)


def test_memory_that_another_process_holds_is_no_configs_fault(device):
    if device.type != "cpu":
        pytest.skip("the interpreter stands for the device")
    with pytest.raises(HostFault, match="another process"):
        run_trial(raising(torch.OutOfMemoryError(OUT_OF_MEMORY.format("2.00", "1.50"))))
    for wanted, held in (("100.00", "1.50"), ("20.00", "60.00")):
        assert run_trial(raising(torch.OutOfMemoryError(OUT_OF_MEMORY.format(wanted, held)))).status == "invalid"
    host_faults.check_device_memory("Triton Error [CUDA]: out of memory", total=80, held_by_others=1)
    with pytest.raises(HostFault):
        host_faults.check_device_memory("Triton Error [CUDA]: out of memory", total=80, held_by_others=70)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(OUT_OF_MEMORY.format("0.25", "0.00")),
        # This is the error if there is no room even for a context.
        torch.AcceleratorError("CUDA error: out of memory"),
    ],
)
def test_a_device_that_is_too_full_to_open_is_the_hosts_fault(monkeypatch, error):
    monkeypatch.setattr(Interpreter, "open", mock.Mock(side_effect=error))
    with pytest.raises(HostFault, match="another process"):
        BenchmarkWorker("gemm", Interpreter())


@pytest.mark.parametrize(
    "state",
    [
        "10.92 GiB is free.",
        "1.00 GiB is free. 2.00 GiB allowed;",
        "1.00 GiB is free. Including non-PyTorch memory, this process has 10.90 GiB memory in use.",
    ],
    ids=["limit on one allocation", "memory fraction", "own memory outside torch"],
)
def test_memory_that_runs_out_with_no_other_process_is_not_the_hosts_fault(state):
    message = (
        "out of memory. Tried to allocate 5.00 GiB. GPU 0 has a total capacity of 11.93 GiB of which {} Of the "
        "allocated memory 0 bytes is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
    )
    host_faults.check_device_memory(message.format(state), total=12, held_by_others=0)
    with pytest.raises(HostFault):
        host_faults.check_device_memory(message.format("1.00 GiB is free."), total=12, held_by_others=0)


COMPILE = """
import torch, triton
from triton.backends.compiler import GPUTarget
from tests.tuner import unsound
from tuner.backends.triton_hooks import compile_for, intercepted
from tuner.benchmark.benchmark_worker import LaunchRecorder
from tuner.benchmark.kernel_errors import describe_launch_error
from tuner.benchmark import benchmark_worker
from tuner.errors import HostFault
compile_for(GPUTarget("cuda", 90, 32))
# There is no driver to load a binary with.
benchmark_worker._compile_and_load = lambda run: run(warmup=True)
recorder = LaunchRecorder(lambda phase: None)
try:
    with intercepted(lambda kernel, kwargs, run: recorder(kernel, kwargs, lambda warmup=True: run(warmup=True))):
        unsound.{}.launch(dict(FAULT="none"), torch.empty(100, device="meta"))
except HostFault as error:
    print(error)
except Exception as error:
    print(describe_launch_error(error, dict()))
"""


def test_a_failed_mlir_pass_gives_the_message_that_triton_only_prints():
    def compile_again():
        # As Triton 3.9 fails.
        os.write(2, b"standard.py:314:12: error: 'tt.splat' op requires the same element type\nmodule {}\n")
        raise RuntimeError("PassManager::run failed")

    check_toolchain(error := RuntimeError("PassManager::run failed"), None, compile_again)
    assert str(error) == "PassManager::run failed: 'tt.splat' op requires the same element type"


@pytest.mark.service
def test_a_broken_cache_is_named(tmp_path):
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    assert python(COMPILE.format("fresh"), **environment) == ""
    for file in tmp_path.glob("*/double_kernel.json"):
        file.write_text(file.read_text()[:40])
    assert f"cache in {tmp_path} is broken" in python(COMPILE.format("fresh"), **environment)


@pytest.mark.service
def test_screening_blames_no_config_for_a_broken_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    command = "screen", "--kernel", f"{UNSOUND}:fresh", "--shape", "n=100", "--target", "cuda:90", "--trials", 1
    assert tuner(*command, "--db", "first.db").exit_code == 0
    for file in tmp_path.glob("cache/*/double_kernel.json"):
        file.write_text(file.read_text()[:40])
    result = tuner(*command)
    assert result.exit_code == 1 and "is broken" in result.stderr.splitlines()[-1]
    with Store("tuner.db") as store:
        assert not store.screenings("fresh", "cuda:90")


@pytest.mark.service
def test_a_compile_error_in_a_helper_shows_its_file_line_and_source():
    message = python(COMPILE.format("mistaken"), TRITON_INTERPRET="0", PYTHONPATH=os.pathsep.join(sys.path))
    assert "undefined is not defined" in summarize_error(message)
    assert f"unsound.py:{MISTAKE_LINE}: return x + undefined" in summarize_error(message)


def test_an_interpreted_kernels_error_shows_its_file_line_and_source(device):
    if device.type != "cpu":
        pytest.skip("the interpreter stands for the device")
    summary = summarize_error(run_trial(unsound.mistaken).message)
    assert summary.startswith("NameError: name 'undefined' is not defined")
    assert f"unsound.py:{MISTAKE_LINE}: return x + undefined" in summary
    assert "still has @triton.autotune" in summarize_error(run_trial(unsound.autotuned).message)


@pytest.mark.service
def test_a_search_stops_early_when_every_config_has_the_same_mistake():
    result = tuner("search", "--kernel", f"{UNSOUND}:mistaken", "--shape", "n=8", "--device", "cpu", "--debug")
    assert result.exit_code == 1 and "Stopped after 3 configs" in result.stderr
    assert f"unsound.py:{MISTAKE_LINE}: " in result.stderr.splitlines()[-1]


def test_the_worker_fixes_its_triton_cache_before_inductor_can_move_it(monkeypatch, tmp_path):
    """Inductor's CachingAutotuner sets TRITON_CACHE_DIR to a folder of its own if that is unset."""
    monkeypatch.setattr(os, "environ", {"TRITON_HOME": str(tmp_path)})
    BenchmarkWorker(None, Interpreter())
    assert os.environ["TRITON_CACHE_DIR"] == str(tmp_path / ".triton" / "cache")
