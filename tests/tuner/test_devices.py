"""One contract for every device, and what is particular to Intel's."""

import inspect
import pickle
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.tuner import fake_xpu
from tuner import devices
from tuner.devices.cpu import Interpreter
from tuner.devices.xpu import Xpu


@pytest.fixture
def card(monkeypatch):
    card = fake_xpu.Card()
    card.install(monkeypatch)
    return card


@pytest.fixture(params=["interpreter", "xpu profiler", "xpu events", pytest.param("gpu", marks=pytest.mark.gpu)])
def subject(request):
    """A device, and a function that keeps it busy for some units of work."""
    if request.param == "interpreter":
        return Interpreter(), lambda units: time.sleep(units / 200)
    if request.param == "gpu":
        device = devices.choose("auto")
        x = torch.randn(2048, 2048, device=device.torch_device)
        return device, lambda units: [x @ x for _ in range(units)]
    card = request.getfixturevalue("card")
    card.profiler = request.param == "xpu profiler"
    return Xpu(0), lambda units: [card.work(10.0) for _ in range(units)]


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
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        torch.ones(1)
    assert all(hasattr(profiler.events()[0], name) for name in ("name", "kernels", "cpu_children"))
    assert "duration" in torch.autograd.profiler_util.Kernel._fields


def test_auto_prefers_an_xpu(card):
    assert devices.choose("auto").label == "xpu:0"
    assert [device.label for device in devices.available()][:2] == ["xpu:0", "xpu:1"]


def test_each_worker_sees_one_tile_within_the_users_mask(card, monkeypatch):
    monkeypatch.delenv("ZE_AFFINITY_MASK", raising=False)
    assert devices.choose("xpu:1").environment()["ZE_AFFINITY_MASK"] == "1"
    monkeypatch.setenv("ZE_AFFINITY_MASK", "2, 3.1")
    assert devices.choose("xpu:1").environment()["ZE_AFFINITY_MASK"] == "3.1"


def test_identity(card):
    info = Xpu(0).open()
    assert (info.variant, info.driver, info.hardware.arch) == ("device id 0x0bda, 448 EUs", "1.6.1", "pvc")
    assert not info.float64


@pytest.mark.parametrize(("profiler", "timer"), [(True, "profiler"), (False, "events")])
def test_only_kernels_count_and_bad_samples_are_taken_again(card, profiler, timer):
    card.profiler = profiler
    device = Xpu(0)
    assert device.open().timer == timer

    def two_kernels():
        card.work(3.0)
        card.work(4.0)

    device.time(two_kernels, 1, print)
    card.bad_samples, card.wipes = 3, 0
    assert device.time(two_kernels, 4, print) == pytest.approx([7.0] * 4)
    assert card.wipes > 4
    card.bad_samples = 1000
    with pytest.raises(RuntimeError, match="not positive"):
        device.time(two_kernels, 4, print)


@pytest.mark.parametrize(("us", "ahead"), [(10.0, [0] * 6), (500.0, [0, 0, 1, 2, 3, 4])])
def test_short_runs_are_timed_alone_and_long_ones_keep_the_card_busy(card, us, ahead):
    card.profiler = False
    device, ends, unfinished = Xpu(0), [], []
    device.open()

    def run():
        unfinished.append(sum(end > card.finished_us for end in ends))
        card.work(us)
        ends.append(card.clock_us)

    assert device.time(run, 6, lambda: None) == pytest.approx([us] * 6)
    assert unfinished[-6:] == ahead


def test_a_profiler_that_reads_nothing_gives_way_to_events(card):
    card.bad_samples = 2
    assert Xpu(0).open().timer == "events"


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

    device = Xpu(0)
    assert not device.is_fault(IntelGPUError("ZE_RESULT_ERROR_MODULE_BUILD_FAILURE"))
    assert device.is_fault(IntelGPUError("ZE_RESULT_ERROR_DEVICE_LOST"))
    card.lost = True
    assert device.is_fault(RuntimeError("unknown error"))


@pytest.mark.parametrize(("echoed", "mode"), [(0, "128"), (128, "128"), (256, "256")])
def test_spills_are_bytes_and_the_loaded_grf_size_is_pinned(echoed, mode):
    facts = Xpu(0).facts(SimpleNamespace(n_regs=echoed, n_spills=1472))
    assert (facts["spills"], facts["options"]) == (1472, {"grf_mode": mode})
