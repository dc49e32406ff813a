"""The miss log survives a full disk, worker processes and a change of folder."""

import json
import multiprocessing
import os
import resource

import pytest

from tests.kernels.test_lookup import logged, served
from tests.support import python, tuner
from tuner.workloads.sources import Sources, gather
from tuner_kernels.runtime import miss_log

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_MISSES", str(tmp_path / "misses.jsonl"))
    return tmp_path / "misses.jsonl"


def record(m):
    return json.dumps({"kernel": "gemm", "shape": {"m": m, "n": 8, "k": 8}, "count": 2, "served": "no row"})


def total(log):
    return sum(line["count"] for line in logged(log))


@pytest.mark.parametrize("layout", ["{cut}{a}\n{b}\n", "{a}\n{cut}{cut}{b}\n", "{cut}\n{a}\n{b}\n", "{a}\n{b}\n{cut}"])
def test_a_record_that_is_cut_anywhere_is_skipped_with_a_note(log, layout, caplog):
    line = layout.partition("{cut}")[0].count("\n") + 1
    for length in range(1, len(record(9))):
        caplog.clear()
        log.write_text(layout.format(a=record(1), b=record(2), cut=record(9)[:length]))
        assert [(entry.shape["m"], entry.count) for entry in gather(Sources(files=[log]))] == [(1, 2), (2, 2)]
        assert caplog.messages == [f"{log}, line {line}: skipped an unfinished record"]


def test_a_short_write_warns_and_does_not_spoil_the_next_record(log, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="not logged.*disk is full"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (30, limits[1]))
        try:
            served("8x8x8")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    monkeypatch.setattr(miss_log, "_failed_paths", set())
    served("9x8x8")
    cut, whole = log.read_text().splitlines()
    assert (len(cut), json.loads(whole)["shape"]["m"]) == (30, 9)
    assert "line 1: skipped an unfinished record" in tuner("shapes", "--shapes", log).stderr


def serve(calls):
    for _ in range(calls):
        served("8x8x8")


def test_a_forked_worker_that_exits_abruptly_has_logged_its_calls(log):
    serve(40)
    if not (child := os.fork()):
        try:
            serve(7)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert total(log) == 47


def test_a_busy_worker_logs_all_its_calls_in_few_lines(log, monkeypatch):
    monkeypatch.setattr(miss_log, "_UNBUFFERED_IN_WORKER", 4)
    worker = multiprocessing.get_context("fork").Process(target=serve, args=(100,))
    worker.start()
    worker.join()
    assert (total(log), len(logged(log))) == (100, 9)


@pytest.mark.service
def test_a_relative_path_does_not_follow_chdir(tmp_path):
    (tmp_path / "later").mkdir()
    code = f"""
import os, torch
os.chdir({str(tmp_path)!r})
import tuner_kernels
os.chdir("later")
for m in (1, 1, 1, 2):
    tuner_kernels.fused_gemm(torch.ones(m, 8), torch.ones(8, 8))
"""
    python(code, TUNER_MISSES="misses.jsonl", TRITON_INTERPRET="1")
    assert (total(tmp_path / "misses.jsonl"), list((tmp_path / "later").iterdir())) == (4, [])
