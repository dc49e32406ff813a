"""Capturing, searching and pinning whole programs, with real workers."""

import dataclasses
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, tuner, tuner_json, wait_until
from tests.tuner.test_search import Hopper
from tuner.benchmark.local import LocalExecutor
from tuner.capture import folder, tuning
from tuner.search import scheduler
from tuner.search.options import SearchOptions, no_progress
from tuner_db import Store

pytestmark = pytest.mark.service

CENSUS = ROOT / "tests" / "capture" / "census.py"


def census(*cases, file=CENSUS):
    return "--", sys.executable, file, *cases


def pin(*arguments):
    command = [sys.executable, "-m", "tuner", "pin", "--table", "table.json", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def rows():
    return json.loads(Path("table.json").read_text())["rows"]


def test_every_kind_of_kernel_is_tuned_and_pinned(on, monkeypatch, tmp_path):
    monkeypatch.setenv("CENSUS_LOG", "runs")
    monkeypatch.setattr("tempfile.tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    result = tuner("tune", "--out", "table.json", *on, *census())
    assert result.exit_code == 0, result.stderr
    assert Path("runs").read_text() == "ran\n" and not list(scratch.glob("tuner-capture-*"))
    assert result.stdout.count("Interpreter times say nothing") == ("--allow-interpreter" in on)

    names = [row["kernel"].removeprefix("__main__.").partition("_kernel")[0] for row in rows()]
    expected = [
        "atomic",
        "backward",
        *["bias"] * 3,
        "buggy",
        "descriptor",
        *["gather"] * 2,
        *["same_name"] * 2,
        "shift",
    ]
    assert sorted(names) == expected
    assert "workspace_kernel n=128,dtypes=fp32/fp32 to its own autotuner" in result.stderr
    warnings = [line for line in result.stderr.splitlines() if line.startswith("WARNING")]
    assert len(warnings) == 2 and all("buggy_kernel" in line for line in warnings)
    assert "BLOCK=128" in warnings[0] and "BLOCK=64" in warnings[1]
    with Store("tuner.db") as store:
        (pruned,) = store.studies("__main__.atomic_kernel")
        assert {trial.config["BLOCK"]: trial.outcome.status for trial in pruned.trials} == dict.fromkeys(
            (16, 32, 64), "ok"
        )
        assert all(study.trial(study.best.config).stress_tested for study in store.studies())
        (workload,) = store.workloads()
        assert workload.name.endswith(" census.py") and len(workload.calls) == len(expected) + 1

    used = json.loads(pin(*census()).stdout)
    for case, name in (("dissenters", "buggy"), ("descriptors_and_pre_hook", "descriptor")):
        assert rows()[names.index(name)]["config"].items() <= used[case].items()
    assert used["dissenters"]["BLOCK"] in (8, 16, 32)
    assert tuner("report", "--out", "report.html").exit_code == 0


def test_a_python_with_its_own_sitecustomize(on, monkeypatch, tmp_path, spawned_workers):
    """Debian's and Ubuntu's have one, so in a worker that name is not the tuner's start-up file."""
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import sys\nsys.site_was_customized = True\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    Path("program.py").write_text(
        f"import runpy, sys\nassert sys.site_was_customized\nrunpy.run_path({str(CENSUS)!r}, run_name='__main__')"
    )
    program = census("pruning_atomics_reset_and_restore", file="program.py")
    result = tuner("tune", "--out", "table.json", "--trials", 2, *on, *program)
    assert result.exit_code == 0, result.stderr
    assert [row["kernel"] for row in rows()] == ["__main__.atomic_kernel"]


def test_a_capture_is_searched_widened_resumed_and_verified(device):
    Path("program.py").write_text(CENSUS.read_text())
    cases = "no_autotuner", "pruning_atomics_reset_and_restore", "dissenters", "workspace_and_best_config"
    assert tuner("capture", "--out", "capture", *census(*cases, file="program.py")).exit_code == 0
    # The capture holds all that a search needs.
    os.remove("program.py")
    search = "search", "--capture", "capture", "--device", device.type, "--kernel", "plain", "--kernel", "ATOMIC*kernel"
    assert [result["kernel"] for result in tuner_json(*search)["results"]] == ["__main__.atomic_kernel"]
    widened = tuner_json(*search, "--widen", "--trials", 6)["results"]
    assert [(result["measured"], result["trials"]["ok"]) for result in widened] == [(6, 6), (3, 6)]
    with Store("tuner.db") as store:
        assert all(trial.config["num_warps"] <= 4 for trial in store.studies("__main__.atomic_kernel")[0].trials)

    # Its first two configs agree. The full vote that follows has no majority, so the table gets no row for it.
    search = "search", "--capture", "capture", "--device", device.type, "--kernel", "workspace"
    assert [result["trials"]["ok"] for result in tuner_json(*search, "--trials", 2)["results"]] == [2]
    assert [result["kernel"] for result in tuner_json(*search, "--kernel", "buggy")["results"]] == [
        "__main__.buggy_kernel"
    ]
    assert tuner("export", "--out", "table.json", "--allow-interpreter").exit_code == 0
    table = json.loads(Path("table.json").read_text())
    table["rows"][1]["config"]["BLOCK"] = 128
    Path("table.json").write_text(json.dumps(table))
    verified = tuner("verify", "table.json", "--capture", "capture", "--device", device.type, "--slack", 100, "--json")
    assert verified.exit_code == 1
    assert [row["status"] for row in json.loads(verified.stdout)["results"]] == ["ok", "wrong", "ok"]


def test_child_processes_are_followed_and_a_failure_keeps_the_capture(device):
    Path("parent.py").write_text(f"""
import subprocess, sys
command = [sys.executable, {str(CENSUS)!r}, "heuristics_below_indices_and_strides"]
ranks = [subprocess.Popen(command, cwd="/") for _ in range(2)]
sys.exit(sum(rank.wait() for rank in ranks) + 7)
""")
    result = tuner("capture", "--out", "capture", *census(file="parent.py"))
    assert result.exit_code == 7 and "exited with status 7" in result.stderr
    assert [(launch.shape["n"], launch.calls) for launch in folder.read_launches(Path("capture"))] == [(48, 2), (80, 2)]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (Path("capture"), *Path("capture").rglob("*"))} == {
        0o700,
        0o600,
    }


def test_a_launch_over_the_size_limit_is_named_and_the_program_goes_on(device):
    result = tuner("capture", "--out", "capture", "--max-size", "2k", *census("descriptors_and_pre_hook", "dissenters"))
    assert result.exit_code == 0
    assert "Not captured: __main__.descriptor_kernel" in result.stderr and "--max-size" in result.stderr
    assert [launch.kernel for launch in folder.read_launches(Path("capture"))] == ["__main__.buggy_kernel"]


def test_tune_removes_its_capture_and_stops_the_program_on_sigterm(on, tmp_path):
    program = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(600)"
    command = [sys.executable, "-m", "tuner", "tune", "--out", "t.json", *on, "--", sys.executable, "-c", program]
    process = subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)})
    wait_until(lambda: Path("pid").exists() and Path("pid").read_text())
    assert list(tmp_path.glob("tuner-capture-*"))
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 128 + signal.SIGTERM
    assert not list(tmp_path.glob("tuner-capture-*")) and not Path("/proc", Path("pid").read_text()).exists()


class WarningHopper(Hopper):
    def __reduce__(self):
        return WarningHopper, ()

    def open(self):
        return dataclasses.replace(super().open(), warnings=("The driver is old.",))


def test_one_set_of_workers_compiles_every_kernel_without_a_device(tmp_path, monkeypatch, device, caplog):
    if device.type != "cpu":
        pytest.skip("the interpreter stands for the device")
    cases = "heuristics_below_indices_and_strides", "descriptors_and_pre_hook", "shared_name"
    assert tuner("capture", "--out", "capture", *census(*cases)).exit_code == 0
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    # This device can start only one pool and one benchmark worker.
    asked, precompile = [], scheduler.precompile_kernels
    monkeypatch.setattr(scheduler, "precompile_kernels", lambda *args: asked.extend(args[1]) or precompile(*args))
    with LocalExecutor([WarningHopper()]).keeping_workers(None, 60, 100) as workers:
        results = tuning.search(Path("capture"), (), False, SearchOptions(), workers, "tuner.db", no_progress)
    # A second request for a kernel's compiles would wait for the first, and leave its share of the workers idle.
    assert len(asked) == 3
    assert caplog.messages.count("The driver is old.") == 1
    assert [result.trials.ok for result in results] == [3, 3, 3, 2, 2]
    built = [path.stem for path in (tmp_path / "cache").glob("*/*.cubin")]
    assert (built.count("descriptor_kernel"), built.count("same_name_kernel")) == (3, 4)


FLA = """
import torch, triton
from fla.modules.l2norm import l2norm
x = torch.randn(48, 32, device="cpu" if triton.knobs.runtime.interpret else "cuda", requires_grad=True)
dy = torch.randn_like(x)
y, exact = l2norm(x), x * (x.square().sum(1, keepdim=True) + 1e-6).rsqrt()
torch.testing.assert_close(y, exact)
torch.testing.assert_close(*(torch.autograd.grad(each, x, dy) for each in (y, exact)))
"""
LIGER = """
import torch, triton
from liger_kernel.ops.experimental.mm_int8int2 import matmul, unpack_weights
device = "cpu" if triton.knobs.runtime.interpret else "cuda"
a, b = torch.randint(-9, 9, (16, 512), dtype=torch.int8), torch.randint(0, 255, (128, 32), dtype=torch.uint8)
assert torch.equal(matmul(a.to(device), b.to(device)).cpu(), a.int() @ unpack_weights(b).int())
"""


@pytest.mark.parametrize(
    ("package", "program", "kernels"), [("fla", FLA, 2), ("liger_kernel", LIGER, 1)], ids=["fla", "liger"]
)
def test_a_real_librarys_op(on, package, program, kernels):
    Path("program.py").write_text(program)
    result = tuner("tune", "--out", "table.json", "--trials", 4, *on, *census(file="program.py"))
    assert result.exit_code == 0, result.stderr
    assert [row["kernel"].partition(".")[0] for row in rows()] == [package] * kernels
    pin("--on-miss", "error", *census(file="program.py"))
