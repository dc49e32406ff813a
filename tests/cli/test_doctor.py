"""`tuner doctor`."""

import contextlib
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support import tuner
from tests.tuner import fake_xpu, scripted
from tuner.benchmark.process import RestartingWorker
from tuner.doctor import report, stages
from tuner.doctor.worker import DeviceChecks
from tuner.errors import TunerError
from tuner_db import Outcome
from tuner_kernels.backends import intel
from tuner_kernels.runtime import launch_options


def doctor(*options):
    result = tuner("doctor", *options, "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["ok"]) in ((0, True), (1, False))
    return found, {stage["name"]: stage["status"] for stage in found["stages"]}


def with_status(statuses, status):
    return {name for name, each in statuses.items() if each == status}


@pytest.mark.service
def test_a_missing_device_fails_the_first_stage_and_a_mistyped_one_is_bad_input(monkeypatch):
    monkeypatch.setattr("torch.xpu.is_available", lambda: pytest.fail("the doctor's own process started the driver"))
    found, statuses = doctor("--device", "xpu:99")
    assert (with_status(statuses, "failed"), with_status(statuses, "ok")) == ({"driver"}, set())
    assert "docs/xpu.md" in found["stages"][0]["fix"]
    assert statuses.keys() == report._FIXES.keys()
    assert tuner("doctor", "--device", "xpy").exit_code == 2


@pytest.mark.parametrize(
    ("broken", "skipped"),
    [
        ({"ocloc"}, set()),
        ({"profiler"}, set()),
        ({"events"}, set()),
        ({"compile_pool"}, {"cache hit"}),
        ({"grf_modes"}, set()),
        ({"check"}, {"cache hit", "export", "lookup"}),
        ({"profiler", "events"}, {"compile pool", "check", "cache hit", "GRF modes", "export", "lookup"}),
    ],
)
def test_a_failure_skips_only_the_stages_that_need_it(monkeypatch, broken, skipped):
    def outcome(name):
        if name in broken:
            raise TunerError("it broke")
        return "fine"

    for name in ("driver", "ocloc", "compile_pool", "check", "cache_hit", "grf_modes", "export", "lookup"):
        monkeypatch.setattr(stages.Doctor, name, lambda _, name=name: outcome(name))
    worker = SimpleNamespace(headers=lambda: outcome("headers"), timer=outcome)
    monkeypatch.setattr(stages.Doctor, "_on_gpu", lambda _, check: check(worker))
    found, statuses = doctor()
    assert (len(with_status(statuses, "failed")), with_status(statuses, "skipped")) == (len(broken), skipped)
    assert all(bool(stage["fix"]) == (stage["status"] == "failed") for stage in found["stages"])


def test_the_report_has_no_secret_and_no_user_name(monkeypatch):
    monkeypatch.setenv("TUNER_TOKEN", "hunter2")
    monkeypatch.setenv("TUNER_DB", "postgresql://me:hunter2@localhost/db")
    monkeypatch.setenv("ZE_AFFINITY_MASK", "1")
    monkeypatch.setattr(stages.Doctor, "driver", mock.Mock(side_effect=TunerError("no device")))
    text = tuner("doctor", "--device", "xpu:99").output
    assert "ZE_AFFINITY_MASK=1" in text
    assert "hunter2" not in text
    assert "in ~/x.py" in report.StageResult("check", "failed", f"in {Path.home()}/x.py").as_text()


@pytest.mark.parametrize(
    ("device", "passed"),
    [
        pytest.param("cpu", set(), marks=pytest.mark.service),
        pytest.param(
            "auto", {"headers", "profiler timer", "events timer", "compile pool", "cache hit"}, marks=pytest.mark.gpu
        ),
    ],
)
def test_it_passes_and_leaves_no_files(device, passed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("TUNER_DB", "TUNER_MISSES", "TUNER_TABLES", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    found, statuses = doctor("--device", device)
    assert found["ok"], found
    assert with_status(statuses, "ok") >= {"driver", "check", "export", "lookup", *passed}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.gpu
def test_a_config_that_is_compiled_twice_is_noticed(monkeypatch):
    monkeypatch.setattr(stages.Doctor, "export", lambda _: "")
    monkeypatch.setattr(stages.Doctor, "lookup", lambda _: "")
    # This is part of Triton's cache key, and only the pool gets it.
    build = stages.Doctor.compile_pool

    def with_another_key(self):
        self._session.info.compile_environment["TRITON_DISABLE_LINE_INFO"] = "1"
        return build(self)

    monkeypatch.setattr(stages.Doctor, "compile_pool", with_another_key)
    assert with_status(doctor()[1], "failed") == {"cache hit"}


def test_the_lookup_stage_does_not_inherit_native_builds_from_the_timer_stages(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_XPU_GEN_NATIVE_CODE", raising=False)
    doctor = stages.Doctor("xpu", tmp_path, None)
    doctor._device, doctor._size = fake_xpu.HostXpu(0), 16
    with contextlib.closing(RestartingWorker(scripted.NativeBuildChecks)) as doctor._worker:
        assert (doctor.timer("events"), doctor.lookup()) == ("1", None)


def test_intels_stages_name_what_is_wrong(monkeypatch):
    (card := fake_xpu.Card()).install(monkeypatch)
    monkeypatch.setenv("TRITON_XPU_GEN_NATIVE_CODE", "0")
    monkeypatch.setattr("shutil.which", lambda name: name)
    checks = DeviceChecks(fake_xpu.HostXpu(0))
    assert "loads and runs" in checks.ocloc()
    assert checks.timer("profiler").startswith("400.0 us for a Triton kernel, +0.0% on events (device id 0x0bda")
    card.ocloc_works = card.profiler = False
    with pytest.raises(TunerError, match="ocloc cannot build"):
        checks.ocloc()
    with pytest.raises(TunerError, match="profiler failed"):
        checks.timer("profiler")
    assert checks.timer("events").startswith("400.0 us")


def test_a_grf_mode_that_is_ignored_is_noticed(monkeypatch, tmp_path):
    fake_xpu.Card().install(monkeypatch)
    doctor, hardware = stages.Doctor("xpu", tmp_path, None), intel.describe(0)
    doctor._device, doctor._session = fake_xpu.HostXpu(0), SimpleNamespace(info=SimpleNamespace(hardware=hardware))
    doctor._default = {"num_warps": 64, "grf_mode": "128"}

    def trial(config, regs=None):
        assert launch_options.allows(config, hardware)
        return Outcome("ok", "run", kernel_metadata={"regs": regs or int(config["grf_mode"]), "spills": 0})

    doctor._trial = trial
    assert doctor.grf_modes() == "128 is correct and spills 0 B, 256 is correct and spills 0 B"
    # Intel's compiler.py before 3.6 adds no build flag for a name that it does not know.
    doctor._trial = lambda config: trial(config, regs=128)
    with pytest.raises(TunerError, match="asked for 256 registers got the flags for 128"):
        doctor.grf_modes()
