"""`tuner.api`, as a script or a notebook uses it."""

import dataclasses
import json
import math
import pickle
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import optuna
import pytest
import torch

from tests.support import DOUBLE, ROOT, python, store_winner, tuner_json
from tests.tuner.test_loop import LARGE, SMALL, ScriptedBenchmarker, bowl, configs, search  # noqa: F401
from tuner import api, templates
from tuner_db import Outcome, Store, canonical
from tuner_kernels.version import template_version

# A kernel with all that a script or a cell may hold: a helper, a constant, a wrapper, and an object with a method.
KERNEL = """
import dataclasses, torch, triton
import triton.language as tl
from triton.language import constexpr
from tuner_kernels import Template

FACTOR = tl.constexpr(3)

@dataclasses.dataclass
class Size:
    n: int
    def programs(self, block):
        return triton.cdiv(self.n, block)

@triton.jit
def scaled(x):
    return x * FACTOR

@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit(do_not_specialize=["n"])
def kernel(x, out, n, BLOCK: constexpr, EVEN: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, scaled(tl.load(x + i, i < n)), i < n)

def launch(config, x, size):
    out = torch.empty_like(x)
    kernel[(size.programs(config["BLOCK"]),)](x, out, size.n, **config)
    return out

triple = Template(
    name="triple", shape={"n": int}, space={"BLOCK": [32, 64]}, default={"BLOCK": 32}, launch=launch,
    inputs=lambda shape, device: (torch.randn(shape["n"], device=device), Size(shape["n"])),
    reference=lambda x, size: 3 * x,
)
"""
USE = """
print("the top level ran")
from tuner import api
[result] = api.search(kernel=triple, shapes=["n=100"], device=DEVICE)
written = api.export("t.json", kernel=triple, device=DEVICE, allow_interpreter=True)
[verified] = api.verify("t.json", kernel=triple, device=DEVICE, slack=1000)
print(result.trials.ok, written.rows, written.unchecked, verified.status, result.versions.template)
"""
# As IPython runs a cell: in `__main__`, under a name that only linecache knows.
CELL = """
import linecache
linecache.cache["<cell-1>"] = (len(SOURCE), None, SOURCE.splitlines(True), "<cell-1>")
exec(compile(SOURCE, "<cell-1>", "exec"))
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_search_gives_the_commands_json_and_an_optuna_study(tmp_path):
    (tmp_path / "n.csv").write_text("n\n70\n")
    sampler = optuna.samplers.GridSampler({"BLOCK": [64, 128], "num_warps": [4]})
    given, knobs = ["n=8", {"n": 9}, tmp_path / "n.csv"], {"BLOCK": [64, 128, 256], "num_warps": 4}
    found = api.search(kernel=DOUBLE, shapes=given, device="cpu", set=knobs, sampler=sampler, db=tmp_path / "a.db")

    assert [(each.shape["n"], each.measured, each.trials.ok) for each in found] == [(8, 2, 2), (9, 2, 2), (70, 2, 2)]
    assert all(each.best.config["BLOCK"] in (64, 128) and 0 < each.best.us <= each.default.us for each in found)
    stored = api.best("double", db="a.db")
    assert stored == [dataclasses.replace(each, measured=None) for each in found]
    assert [each.to_dict() for each in stored] == tuner_json("best", "--db", "a.db")["results"]
    assert {trial.params["BLOCK"] for trial in found[0].to_optuna().trials} == {64, 128}


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.service), pytest.param("auto", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("where", ["script", "cell"])
def test_a_template_from_a_script_or_a_cell_is_searched_exported_and_verified(tmp_path, monkeypatch, where, device):
    monkeypatch.delenv("TRITON_INTERPRET")
    source = f"DEVICE = {device!r}\n{KERNEL}{USE}"
    (tmp_path / "own.py").write_text(source if where == "script" else f"SOURCE = {source!r}\n{CELL}")
    done = subprocess.run([sys.executable, "own.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    (tmp_path / "plain.py").write_text(KERNEL)
    version = template_version(templates.load("plain.py:triple"), "cpu")
    assert done.stdout.splitlines() == ["the top level ran", f"2 1 0 ok {version}"]


@pytest.mark.parametrize("interpret", ["0", pytest.param("1", marks=pytest.mark.service)])
def test_a_template_object_is_rebuilt_in_a_workers_own_triton_mode(tmp_path, interpret):
    (tmp_path / "own.py").write_text(KERNEL)
    template = templates.load("own.py:triple")
    (tmp_path / "spec").write_bytes(pickle.dumps(templates.spec_of(template)))
    version = template_version(template, "cpu")
    (tmp_path / "own.py").write_text("raise SystemExit('a worker ran the file')")
    code = """
import os, pickle, torch
from triton.backends.compiler import GPUTarget
from tuner.benchmark.compile_worker import CompileWorker
from tuner_kernels.version import template_version

spec = pickle.load(open("spec", "rb"))
if os.environ["TRITON_INTERPRET"] == "1":
    inputs = spec.load().inputs({"n": 40}, "cpu")
    assert torch.equal(spec.load().launch({"BLOCK": 32}, *inputs), 3 * inputs[0])
else:
    (worker := CompileWorker(spec)).prepare(GPUTarget("cuda", 90, 32), {"n": 40})
    assert worker.compile({"BLOCK": 32}, 2**16).status == "ok"
print(template_version(spec.load(), "cpu"))
"""
    assert python(code, TRITON_INTERPRET=interpret).strip() == version


def test_a_template_that_cannot_be_pickled_or_takes_a_built_ins_name_is_bad_input():
    double, lock = runpy.run_path(str(ROOT / "examples" / "double.py"))["double"], threading.Lock()
    with pytest.raises(api.BadInput, match=r"cannot be sent to the workers .*lock"):
        api.search(dataclasses.replace(double, reference=lambda x: lock), ["n=8"], device="cpu")
    with pytest.raises(api.BadInput, match="is a built-in kernel"):
        api.search(dataclasses.replace(double, name="gemm"), ["n=8"], device="cpu")


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("name", ["TPESampler", "RandomSampler", "NSGAIISampler", "BruteForceSampler"])
def test_any_optuna_sampler_tries_only_legal_configs_and_each_once(search, name):  # noqa: F811
    space = configs(SMALL, legal=lambda config, *_: config["A"] + config["B"] != 4)
    benchmarker = ScriptedBenchmarker(lambda c: Outcome("crash", "run") if c["A"] == 4 else bowl(c), max_in_flight=3)
    study = search(space, benchmarker, sampler=getattr(optuna.samplers, name)(seed=0))
    assert sorted(map(canonical, benchmarker.tried)) == sorted(map(canonical, space.legal))
    assert study.best.config == {"A": 3, "B": 2}


def test_an_optuna_sampler_sees_real_values_and_times_also_of_an_earlier_run(search):  # noqa: F811
    class Fixed(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, name, distribution):
            self.seen = [(each.params, each.value) for each in study.trials if each.value]
            return "y" if name == "E" else super().sample_independent(study, trial, name, distribution)

    search(LARGE, earlier := ScriptedBenchmarker(), trials=3)
    search(LARGE, later := ScriptedBenchmarker(), trials=10, sampler=(sampler := Fixed(seed=0)))
    assert [config["E"] for config in later.tried] == ["y"] * 7
    assert sampler.seen == [(config, bowl(config)) for config in earlier.tried + later.tried[:-1]]


def test_optunas_plots_and_storage_take_the_study():
    study_id = store_winner("tuner.db", {"m": 1}, {"B": 64, "R": None}, default={"B": 32, "R": 128})
    with Store("tuner.db") as store:
        store.record(study_id, {"B": 16, "R": None}, Outcome("wrong", "run", "off by one"))
    study = api.best()[0].to_optuna()

    assert (study.best_params, study.best_value, study.user_attrs["device"]) == ({"B": 64, "R": None}, 9, "Card A")
    assert (study.trials[2].state.name, study.trials[2].user_attrs["message"]) == ("FAIL", "off by one")
    assert list(optuna.visualization.plot_optimization_history(study).data[0].y) == [9, 18]
    assert len(optuna.visualization.plot_slice(study).data) >= 2


def test_export_and_report_return_what_they_wrote(tmp_path):
    store_winner("tuner.db", {"m": 1}, {"B": 64}, default={"B": 32})
    assert api.export("t.json", device="none") == api.ExportResult(Path("t.json"), 1, 1)
    assert json.loads((tmp_path / "t.json").read_text())["rows"][0]["gain"] == 2
    assert api.report("r.md") == api.report(format="md") == (tmp_path / "r.md").read_text()
    assert api.report().startswith("<!")


@pytest.mark.parametrize(
    ("function", "arguments", "words"),
    [
        (api.search, {"trials": 0}, "trials is 0"),
        (api.search, {"trials": 2.5}, "whole number"),
        (api.search, {"time": "soon"}, "not a duration"),
        (api.search, {"timeout": math.nan}, "not a duration"),
        (api.search, {"effort": "quik"}, "did you mean quick"),
        (api.search, {"retry": True}, "unknown retry"),
        (api.search, {"sampler": optuna.samplers.TPESampler}, "an instance"),
        (api.search, {"seed": -1}, "seed is -1"),
        (api.search, {"timer": "clock"}, "unknown timer"),
        (api.search, {"kernel": print, "shapes": ["n=1"]}, "or a Template"),
        (api.search, {"kernel": "gemm", "shapes": [(8, 8, 8)]}, "a text, a dict or a path"),
        (api.search, {"kernel": "gemm", "shapes": "8x8x8", "set": {"BLOCK_M": []}}, "BLOCK_M"),
        (api.search, {"model": "config.json", "tp": 0}, "tp is 0"),
        (api.search, {"model": "config.json", "tokens": [0]}, "tokens is 0"),
        (api.search, {"kernel": "gemm", "shapes": "missing.csv", "device": torch.device("cpu")}, "missing.csv.*[Nn]o "),
        (api.search, {"device": 0}, "unknown device"),
        (api.search, {"set": "BLOCK_M=64"}, "give a dict"),
        (api.search, {"progress": True}, "give a function"),
        (api.best, {}, "tuner.db"),
        (api.export, {"out": "t.txt"}, "must end in .py or .json"),
        (api.export, {"out": "t.py", "max_configs": 0}, "max_configs is 0"),
        (api.verify, {"table": "t.py", "slack": -1}, "slack is -1"),
        (api.report, {"out": "r.html", "format": "csv"}, "must end in .csv"),
    ],
)
def test_bad_arguments_are_bad_input(function, arguments, words):
    with pytest.raises(api.BadInput, match=words):
        function(**arguments)
