"""`tuner report --compare` as a gate in CI."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import NO_RULES, ROOT, SETUP, store_winner, tuner
from tuner import api
from tuner_db import Finalist, Outcome, Rebenchmark, Store

# Each shape's time before and after, or the statuses of a search that has no winner, or None if it is absent.
SHAPES = {
    "broken": (10, ["wrong"]),
    "slower": (10, 12),
    "dropped": (10, None),
    "stopped": (10, ["ok", "wrong"]),
    "not started": (10, []),
    "steady": (10, 10.1),
    "never worked": (["wrong"], ["crash"]),
    "faster": (10, 5),
    "repaired": (["wrong"], 10),
    "resumed": (["ok"], 10),
    "added": (None, 10),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("databases")
    for name, sides in SHAPES.items():
        for db, side in zip((folder / "old.db", folder / "new.db"), sides, strict=True):
            if isinstance(side, list):
                with Store(str(db), create=True) as store:
                    study = store.begin_study(SETUP, NO_RULES, {"m": name})
                    for block, status in enumerate(side):
                        store.record(study, {"B": block}, Outcome(status, "run", us=99 if status == "ok" else None))
            elif side:
                store_winner(db, {"m": name}, {"B": 1}, us=side)
    store_winner(folder / "tuner.db", {"m": "unrelated"}, {"B": 1})
    store_winner(folder / "card.db", {"m": "steady"}, {"B": 1}, device="Card B", timer="profiler")
    store_winner(folder / "repaired.db", {"m": "repaired"}, {"B": 1})
    shutil.copy(folder / "card.db", folder / "copy.db")
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def compare(*options, sides=("old.db", "new.db")):
    return tuner("report", "--compare", *sides, *options)


def test_json_has_each_verdict_and_is_printed_when_the_gate_fails():
    result = compare("--fail-on", "slower,failed,missing", "--format", "json")
    found = json.loads(result.stdout)
    assert {row["shape"].removeprefix("m="): row["verdict"] for row in found["results"]} == {
        "broken": "failed",
        "slower": "slower",
        "dropped": "missing",
        "stopped": "unfinished",
        "not started": "unfinished",
        "steady": "same",
        "never worked": "same",
        "faster": "faster",
        "repaired": "fixed",
        "resumed": "unfinished",
        "added": "new",
    }
    assert (found["before"], found["after"], found["counts"]["unfinished"]) == ("old.db", "new.db", 3)
    assert [found["results"][1][name] for name in ("before_us", "after_us", "change_percent")] == [10, 12, 20]
    assert result.exit_code == 1
    assert "1 shape(s) were not compared, because their search in old.db is unfinished" in result.stderr
    assert "2 shape(s) were not compared, because their search in new.db is unfinished" in result.stderr
    reason = "3 failed, 1 slower, 1 missing of 11 shape(s): gemm m=broken (no config is correct); gemm m=slower;"
    assert reason in result.stderr


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ("--format md", 0, ""),
        ("--fail-on slower --slack 19", 1, "1 slower of"),
        ("--fail-on slower --slack 21", 0, "1 shape(s) are slower by no more than the 21% that --slack allows"),
        ("--fail-on Unfinished --fail-on fixed", 1, "3 unfinished, 1 fixed of"),
        ("--fail-on slow", 2, "did you mean slower"),
        ("--fail-on=", 2, "names no verdict"),
        ("--fail-on slower --slack nan", 2, "give a percentage"),
        ("--fail-on failed --slack 5", 2, "add --fail-on slower"),
    ],
)
def test_only_the_named_verdicts_fail(options, status, words):
    result = compare(*options.split())
    assert (result.exit_code, words in result.stderr, "| slower |" in result.stdout) == (status, True, status < 2)


@pytest.mark.parametrize(
    ("sides", "status", "words"),
    [
        (("old.db", "tuner.db"), 1, "nothing was compared"),
        (("card.db", "copy.db"), 0, "not timed again"),
        (("old.db", "card.db"), 0, "different devices"),
        (("old.db", "card.db"), 0, "different timers"),
        (("old.db", "nwe.db"), 2, "no database at nwe.db: give --compare"),
        (("odl.db", "new.db"), 2, "no database at odl.db: give --compare"),
        (("odl.db",), 2, "no database at odl.db: give --compare"),
    ],
)
def test_a_gate_that_judged_no_change_says_so(sides, status, words):
    result = compare("--fail-on", "slower", sides=sides)
    assert (result.exit_code, words in result.stderr) == (status, True)


def searched(db, statuses, us=10, spread=0.01, default=0, **knobs):
    """Stores a steady shape, and one whose configs B=0, B=1... have these statuses. The last one wins."""
    store_winner(db, {"m": 1}, {"B": 1})
    if statuses:
        with Store(str(db)) as store:
            study = store.begin_study(SETUP, NO_RULES, {"m": 2})
            for block, status in enumerate(statuses.split()):
                config = {"B": block} | knobs
                store.record(study, config, Outcome(status, "run", us=us if status == "ok" else None))
            if status == "ok":
                winner = Finalist(config, us, us * (1 - spread), us * (1 + spread))
                store.record_rebenchmark(study, Rebenchmark([winner], {"B": default} | knobs, time.time()))
    return db


@pytest.mark.parametrize(
    ("before", "after", "changes", "status", "words"),
    [
        ("ok ok", "wrong ok", {}, 1, "gemm m=2 (the default config B=0 is now `wrong`)"),
        ("ok ok", "crash ok", {}, 1, "B=0 is now `crash`"),
        ("invalid ok", "wrong ok", {}, 1, "B=0 is now `wrong`"),
        ("", "wrong ok", {}, 1, "B=0 is now `wrong`"),
        ("ok wrong ok", "ok wrong ok", {"default": 1}, 1, "the default config B=1 is now `wrong`"),
        ("ok ok ok", "ok wrong ok", {}, 1, "1 config(s) were correct and are now `wrong`: B=1)"),
        ("ok ok ok", "ok wrong ok", {"ADDED": 1}, 1, "were correct and are now `wrong`"),
        ("", "wrong crash", {}, 1, "gemm m=2 (no config is correct)"),
        ("wrong", "wrong", {}, 1, "gemm m=2 (no config is correct)"),
        ("wrong ok", "wrong ok", {}, 0, "default config of 1 shape(s) fails on both sides"),
        ("ok", "ok wrong ok", {}, 0, "1 config(s) are wrong, but were not judged"),
        ("ok wrong ok", "ok wrong ok", {}, 0, ""),
    ],
)
def test_failed_covers_newly_wrong_configs_and_any_shape_with_none_correct(
    tmp_path, before, after, changes, status, words
):
    sides = searched(tmp_path / "a.db", before), searched(tmp_path / "b.db", after, **changes)
    result = compare("--fail-on", "failed", sides=sides)
    assert (result.exit_code, words in result.stderr, bool(result.stderr)) == (status, True, bool(words))
    assert "| failed |" not in result.stdout
    assert compare("--fail-on", "slower", sides=sides).exit_code == 0


@pytest.mark.parametrize(
    ("us", "options", "status"),
    [(18.1, "slower --slack 5", 1), (18.1, "slower --slack 90", 0), (18.1, "failed", 0), (10.1, "slower", 0)],
)
def test_a_slowdown_within_wide_intervals_is_too_noisy_to_pass(tmp_path, us, options, status):
    sides = searched(tmp_path / "a.db", "ok"), searched(tmp_path / "b.db", "ok", us, spread=0.5)
    result = compare("--fail-on", *options.split(), sides=sides)
    reason = "1 too noisy to judge of 2 shape(s): gemm m=2 (+81.0%, but the intervals overlap"
    assert (result.exit_code, reason in result.stderr) == (status, bool(status))


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ("ok wrong", "ok", "unfinished"),
        ("ok wrong", "wrong", "failed"),
        ("ok wrong", "", "missing"),
        ("", "ok wrong", "new"),
    ],
)
def test_an_unfinished_search_on_either_side_fails_whatever_its_verdict(tmp_path, before, after, verdict):
    sides = searched(tmp_path / "a.db", before), searched(tmp_path / "b.db", after)
    result = compare("--fail-on", "unfinished", sides=sides)
    assert (result.exit_code, f"| {verdict} |" in result.stdout) == (1, True)
    assert "1 unfinished of 2 shape(s): gemm m=2" in result.stderr
    result = compare("--fail-on", "slower", sides=sides)
    assert (result.exit_code, f"search in {sides[not before]} is unfinished" in result.stderr) == (0, True)


# Whatever it prints must not pass for the search's JSON.
MATMUL = """
import torch
from tuner_kernels import Template

print("imported")

def launch(config, x):
    print("launched", flush=True)
    if len(x) == 2:
        {second_shape}
    return x + 1

matmul = Template(
    name="matmul", shape=dict(n=int), space=dict(B=[1]), default=dict(B=1), launch=launch, reference=lambda x: x + 1,
    inputs=lambda shape, device: (torch.ones(shape["n"], device=device),),
)
"""


@pytest.mark.service
@pytest.mark.parametrize(
    ("on_main", "compared"), [("raise OSError(28, 'No space left on device')", False), ("return x", True)]
)
def test_the_recipe_compares_only_searches_that_ran_to_their_end(tmp_path, monkeypatch, on_main, compared):
    (recipe,) = re.findall(r"## Slower kernels.*?```sh\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("shapes.csv").write_text("n\n1\n2\n")
    Path("matmul.py").write_text(MATMUL.format(second_shape=on_main))
    commit = "git init -q && git add . && git update-ref refs/remotes/origin/main $(git write-tree)"
    subprocess.run(commit, shell=True, check=True)
    Path("matmul.py").write_text(MATMUL.format(second_shape="pass"))
    # The times of so small a function are noise.
    done = subprocess.run(["sh", "-ec", recipe.replace("--slack 5", "--slack 1e6")], capture_output=True, text=True)
    assert (done.returncode == 0, "| mended |" in done.stdout, bool(done.stdout)) == (compared,) * 3, done.stderr
    assert ("No space left on device" in done.stderr) != compared


def test_fail_on_needs_a_comparison():
    assert "add --compare" in tuner("report", "--fail-on", "slower").stderr


def test_the_api_writes_the_report_and_then_raises(tmp_path):
    for _ in range(2):
        with pytest.raises(api.ComparisonFailed, match="1 slower") as caught:
            api.report(tmp_path / "r.json", compare=["old.db", "new.db"], fail_on=["slower"])
        assert caught.value.report == (tmp_path / "r.json").read_text()


def test_the_page_of_two_databases_shows_nothing_of_a_third():
    page = api.report(compare=["old.db", "new.db"])
    assert ("m=added" in page, "m=unrelated" in page) == (True, False)


def test_the_summary_as_json():
    (row,) = json.loads(api.report(format="json"))["results"]
    assert (row["shape"], row["marks"], row["best_us"], row["trials"]) == ("m=unrelated", [], 10, 1)


def test_a_change_that_only_fixes_shapes_passes():
    result = compare("--fail-on", "slower,failed", sides=("old.db", "repaired.db"))
    assert result.exit_code == 0 and "| mended |" in result.stdout
