"""One contract for every device, and what is particular to Intel's."""

import inspect
import os
import pickle
import re
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support import DOUBLE
from tests.tuner import fake_xpu
from tests.tuner.fake_xpu import HostXpu as Xpu
from tuner import backends
from tuner.backends.base import TIMERS
from tuner.backends.interpreter import Interpreter
from tuner.benchmark.compile_pool import CompileCache
from tuner.benchmark.compile_worker import CompileWorker

NATIVE = "TRITON_XPU_GEN_NATIVE_CODE"


@pytest.fixture
def card(monkeypatch):
    card = fake_xpu.Card()
    card.install(monkeypatch)
    monkeypatch.setenv(NATIVE, "0")
    return card


@pytest.fixture(
    params=[
        "interpreter",
        "xpu profiler",
        "xpu events",
        *(pytest.param(f"gpu {timer}", marks=pytest.mark.gpu) for timer in TIMERS),
    ]
)
def subject(request):
    """A device, and a function that keeps it busy for some units of work."""
    if request.param == "interpreter":
        return Interpreter(), lambda units: time.sleep(units / 200)
    if request.param.startswith("gpu"):
        device = backends.choose_device("auto", request.param.split()[1])
        x = torch.randn(2048, 2048, device=device.torch_device)
        return device, lambda units: [x @ x for _ in range(units)]
    card = request.getfixturevalue("card")
    return Xpu(0, request.param.split()[1]), lambda units: [card.work(10.0) for _ in range(units)]


def test_a_device_travels_to_a_worker_and_says_what_it_is(subject):
    device = pickle.loads(pickle.dumps(subject[0]))
    info = pickle.loads(pickle.dumps(device.open()))
    assert device.environment()["TRITON_INTERPRET"] == str(int(device.timing == "interpreter"))
    assert all((info.hardware.name, info.variant, info.driver, info.timer, info.memory_bytes, info.hardware.cores))
    assert (info.target is None) == (device.timing == "interpreter")
    assert device.label.split(":")[0] == info.hardware.backend.replace("hip", "cuda")


def test_every_run_is_reset_and_gives_one_positive_time(subject):
    device, work = subject
    device.open()
    log = []
    times = device.time(lambda: (log.append("run"), work(1)), 5, lambda: log.append("reset"))
    assert len(times) == 5
    assert min(times) > 0
    assert log == ["reset", "run"] * (len(log) // 2)


def test_the_work_is_timed_and_the_reset_is_not(subject):
    device, work = subject
    device.open()
    little = min(device.time(lambda: work(1), 3, lambda: work(16)))
    assert little < min(device.time(lambda: work(8), 3, lambda: None))


def test_an_ordinary_error_is_no_fault(subject):
    subject[0].open()
    assert not subject[0].is_fault(ValueError("num_warps must be a power of 2"))


def test_the_stand_in_has_torchs_names_and_signatures():
    def parameters(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()][-1:]

    functions = fake_xpu.Card().functions()
    event = functions.pop("Event")
    for name, function in functions.items():
        assert parameters(function) == parameters(getattr(torch.xpu, name))
    assert parameters(event.__init__) == parameters(torch.xpu.Event.__new__)
    for name in ("record", "query", "elapsed_time"):
        assert parameters(getattr(event, name)) == parameters(getattr(torch.xpu.Event, name))
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    fields = re.findall(r"^    (\w+):", stubs.split("class _XpuDeviceProperties:")[1].split("class ")[0], re.M)
    assert set(fake_xpu.PROPERTIES) - {"last_level_cache_size"} <= set(fields)


def test_auto_prefers_an_xpu(card):
    assert backends.choose_device("auto").label == "xpu:0"
    assert [device.label for device in backends.available_devices()][:2] == ["xpu:0", "xpu:1"]


def test_identity(card):
    info = Xpu(0).open()
    assert (info.variant, info.driver, info.hardware.arch) == ("device id 0x0bda, 448 EUs", "1.6.1", "pvc")
    assert not info.float64


@pytest.mark.parametrize(("us", "ahead"), [(10.0, [0] * 6), (500.0, [0, 0, 1, 2, 3, 4])])
def test_short_runs_are_timed_alone_and_long_ones_keep_the_card_busy(card, us, ahead):
    device, ends, unfinished = Xpu(0, "events"), [], []
    device.open()

    def run():
        unfinished.append(sum(end > card.finished_us for end in ends))
        card.work(us)
        ends.append(card.clock_us)

    assert device.time(run, 6, lambda: None) == pytest.approx([us] * 6)
    assert unfinished[-6:] == ahead


def test_an_idle_card_is_warmed_and_a_busy_one_is_not(card):
    device, runs = Xpu(0), []
    device.open()
    for _ in range(2):
        runs.append(0)
        device.time(lambda: (runs.append(runs.pop() + 1), card.work(1.0)), 1, lambda: None)
    assert runs[0] > runs[1] == 1


def test_intels_errors_are_sorted(card):
    class IntelGPUError(Exception):
        pass

    # Intel's driver.py puts this before Level Zero's name for the error.
    device, prefix = Xpu(0), "Error during Intel load_binary: "
    assert not device.is_fault(IntelGPUError(f"{prefix}ZE_RESULT_ERROR_MODULE_BUILD_FAILURE"))
    assert device.is_fault(IntelGPUError(f"{prefix}ZE_RESULT_ERROR_DEVICE_LOST"))
    card.lost = True
    assert device.is_fault(RuntimeError("unknown error"))


@pytest.mark.parametrize(
    ("flags", "n_regs", "mode"),
    # Intel's driver.c in 3.7.2 gives these `n_regs` for these flags of compiler.py.
    [("", 0, "128"), *((f" -cl-intel-{n}-GRF-per-thread", n % 512, str(n)) for n in (128, 256, 512))],
)
def test_spills_are_bytes_and_the_loaded_grf_size_is_pinned(flags, n_regs, mode):
    metadata = Xpu(0).kernel_metadata(
        SimpleNamespace(n_regs=n_regs, n_spills=1472, metadata=SimpleNamespace(build_flags=flags))
    )
    assert metadata == {"regs": int(mode), "spills": 1472, "options": {"grf_mode": mode}}


@pytest.mark.parametrize(
    "variables",
    [
        {"ONEAPI_DEVICE_SELECTOR": "level_zero:2,3"},
        {"ZE_AFFINITY_MASK": "2,3.1"},
        {"ONEAPI_DEVICE_SELECTOR": "level_zero:gpu;!level_zero:0", "ZE_AFFINITY_MASK": "4,5,6"},
    ],
)
def test_a_worker_sees_the_devices_that_the_user_or_ray_chose(card, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert backends.choose_device("xpu:1").torch_device == "xpu:1"
    assert not {"ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"} & backends.choose_device("xpu:1").environment().keys()
    Xpu(1).open()
    assert card.current_device == 1


@pytest.mark.parametrize(
    ("given", "ocloc", "native", "warning"),
    [
        (None, "works", "1", None),
        (None, "missing", "0", "not on the PATH"),
        ("1", "missing", "0", "not on the PATH"),
        (None, "fails", "0", "error code 223"),
        ("0", "works", "0", None),
    ],
)
def test_the_pool_builds_native_code_exactly_when_the_timing_worker_does(
    card, monkeypatch, given, ocloc, native, warning
):
    monkeypatch.setenv(NATIVE, given) if given else monkeypatch.delenv(NATIVE)
    monkeypatch.setattr("shutil.which", lambda name: None if ocloc == "missing" else name)
    card.ocloc_works = ocloc == "works"
    info = Xpu(0, "events").open()
    assert os.environ.pop(NATIVE) == native
    assert [warning in each for each in info.warnings] == ([True] if warning else [])

    compiler = CompileWorker(DOUBLE)
    pool = mock.MagicMock(try_config=lambda work, *, prepare, **_: prepare(compiler), size=1)
    CompileCache(pool, DOUBLE, info, 60).compile({"n": 8}, {})
    assert os.environ[NATIVE] == native
