"""Files and programs from the release at commit 1b107f1 must keep working. `make-files` shows how files/ was made.

Never edit files/. If a built-in template's version is raised on purpose, its results there become stale: remove it
from SEARCHES, and allow its warning in the table tests.
"""

import contextlib
import json
import os
import runpy
import shutil
import sqlite3
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import triton

import tuner_kernels
from tests.support import tuner, tuner_json
from tuner_db import Store
from tuner_db.jobs import JobQueue

FILES = Path(__file__).with_name("files")
RELEASE_TRITON = "3.9.0"
TABLES = ["table.py", "table.json"]
# Each kernel's shape, and the number of trials that it has.
SEARCHES = {
    "scale.py:scale": ("n=1000", 6),
    "gemm": ("32x48x64,bias=1,act=relu,dtype=fp32", 3),
    "attn": ("b=1,h=2,s=32,d=16,causal=1,dtype=fp32", 3),
    "attn-varlen": ("lengths=20/12,h=2,d=16,mask=causal,dtype=fp32", 3),
    "attn-sparse": ("h=2,s=32,d=16,block=16,dtype=fp32", 3),
    "attn-decode": ("b=1,h=2,sk=32,d=16,dtype=fp32", 3),
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """Opening a database may migrate it, so the tests work on a copy."""
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files"))
    monkeypatch.setenv("TUNER_DB", "results.db")


@pytest.fixture
def with_this_triton():
    """Relabels the copies as measured with the installed Triton, so that only a change of ours can make them stale."""
    with contextlib.closing(sqlite3.connect("results.db")) as connection, connection:
        connection.execute("UPDATE setups SET triton = 'older' WHERE triton != ?", [RELEASE_TRITON])
        connection.execute("UPDATE setups SET triton = ? WHERE triton = ?", [triton.__version__, RELEASE_TRITON])
    for table in map(Path, TABLES):
        table.write_text(table.read_text().replace(RELEASE_TRITON, triton.__version__))


def recorded(name):
    return json.loads((FILES / name).read_text())


def test_the_database_opens_whole():
    with Store("results.db") as store:
        studies, ((screening, screened),) = store.studies(), store.screenings()
        job = JobQueue(store.database).get(1)
    assert [(len(study.trials), study.stale) for study in studies] == [(3, False)] * 5 + [(6, False), (1, True)]
    scale = studies[5]
    assert [(len(group), group[0].outcome.status) for group in scale.failures] == [(2, "invalid"), (2, "wrong")]
    assert scale.best.config == scale.peer_times.ours.config == {"BLOCK": 512, "MODE": "right"}
    assert (list(scale.peer_times.peers), scale.work) == (["torch"], {"flops": 1000, "bytes": 8000})
    winner = scale.trial(scale.best.config)
    assert (winner.host_knobs, winner.outcome.kernel_metadata["near"]) == ({"MODE": "right"}, ["n"])
    assert (screening.target, [each.kernel_metadata["regs"] for each in screened]) == ("cuda:90", [56, 154])
    assert (job.state, job.attempt, job.kernels, job.request["trials"]) == ("done", 1, ["attn-decode"], 3)
    assert job.result["results"][0]["measured"] == 3


def test_best_and_report_give_what_the_release_gave():
    assert tuner_json("best") == recorded("best.json")
    assert tuner("report", "--format", "csv").stdout.splitlines() == (FILES / "report.csv").read_text().splitlines()


def test_export_gives_what_the_release_gave():
    for name in ("new.json", "new.py"):
        assert tuner("export", "--out", name, "--allow-interpreter", "--device", "none").exit_code == 0
    assert Path("new.json").read_text() == (FILES / "table.json").read_text()

    def contents(path):
        module = runpy.run_path(path)
        rows = [row | {"config": row["config"].all_kwargs()} for row in module["ROWS"]]
        pinned = module["lookup"]("scale", "cpu", n=1000), *module["configs"]("gemm")
        return module["FORMAT"], module["SETUPS"], rows, [config.all_kwargs() for config in pinned]

    assert contents("new.py") == contents("table.py")


def test_the_miss_log_reads_as_shapes():
    shapes = tuner_json("shapes", "--shapes", "misses.jsonl")
    assert shapes == recorded("misses-as-shapes.json")
    assert len(shapes) == 5


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("table", TABLES)
def test_a_table_serves_its_row_without_a_warning(table, device, with_this_triton):
    before = tuner_kernels.stats()["exact"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The table")
        tuner_kernels.use_table(table)
        tuner_kernels.fused_gemm(torch.ones(32, 64), torch.ones(48, 64).T, bias=torch.ones(48), act="relu")
    assert tuner_kernels.stats()["exact"] == before + 1


@pytest.mark.service
@pytest.mark.parametrize("kernel", SEARCHES)
def test_a_repeated_search_measures_nothing(kernel, with_this_triton):
    shape, trials = SEARCHES[kernel]
    printed = tuner_json("search", "--kernel", kernel, "--shape", shape, "--trials", trials, "--device", "cpu")
    (result,) = printed["results"]
    (stored,) = [r for r in recorded("best.json")["results"] if r["kernel"] == result["kernel"] and not r["stale"]]
    assert (result["measured"], result["best"], result["trials"]) == (0, stored["best"], stored["trials"])


@pytest.mark.service
@pytest.mark.parametrize("table", TABLES)
def test_the_program_runs_and_gets_the_same_rows(table, with_this_triton):
    environment = os.environ | {"TRITON_INTERPRET": "1", "TUNER_MISSES": "new.jsonl"}
    done = subprocess.run([sys.executable, "program.py", table], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "The table" not in done.stderr
    assert json.loads(done.stdout) == recorded("program.json")
    assert tuner_json("shapes", "--shapes", "new.jsonl") == recorded("misses-as-shapes.json")
