"""`tuner report --compare` as a gate in CI."""

import json
import shutil

import pytest

from tests.support import NO_RULES, SETUP, store_winner, tuner
from tuner import api
from tuner_db import Outcome, Store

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
        "resumed": "new",
        "added": "new",
    }
    assert (found["before"], found["after"], found["counts"]["unfinished"]) == ("old.db", "new.db", 2)
    assert [found["results"][1][name] for name in ("before_us", "after_us", "change_percent")] == [10, 12, 20]
    assert result.exit_code == 1
    assert "2 shape(s) were not compared" in result.stderr
    assert "1 failed, 1 slower, 1 missing of 11 shape(s): gemm m=broken; gemm m=slower" in result.stderr


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ("--format md", 0, ""),
        ("--fail-on slower --slack 19", 1, "1 slower of"),
        ("--fail-on slower --slack 21", 0, ""),
        ("--fail-on Unfinished --fail-on fixed", 1, "2 unfinished, 1 fixed of"),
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
        (("old.db", "nwe.db"), 2, "no database at"),
    ],
)
def test_a_gate_that_judged_no_change_says_so(sides, status, words):
    result = compare("--fail-on", "slower", sides=sides)
    assert (result.exit_code, words in result.stderr) == (status, True)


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
