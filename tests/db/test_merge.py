import dataclasses
import itertools
import math
from pathlib import Path

import pytest

from tests.db.raw import contents, to_first_schema
from tests.support import NO_RULES, SETUP, store_winner, tuner
from tuner_db import Finalist, Outcome, PeerTimes, Screened, Screening, Store, StoreError, merge, merge_rules

LONG = {"lengths": ",".join(str(n * n % 9973) for n in range(4000))}
SCREENING = Screening("gemm", "abc123", "xpu:pvc", "3.6", LONG)


def seen(db):
    with Store(db) as store:
        return [dataclasses.replace(study, id=0) for study in store.studies()], store.screenings()


def fill(db, us=10.0, error=""):
    study = store_winner(db, LONG, {"B": us, "A": math.inf}, us=us, default={"B": 1}, kernel_metadata={"regs": us})
    with Store(db) as store:
        store.record_work(study, {"flops": 1.0, "bytes": 2.0})
        store.record_peer_times(
            study, PeerTimes(Finalist({"B": us}, us, us, us), {"torch": Finalist({}, 3.0, 2.0, 4.0)})
        )
        store.record_ceilings(SETUP, {"tflops": us, "gb_per_s": 100 / us})
        store.record_screened(SCREENING, Screened({"B": 1}, {"regs": us}, error))
    return study


def test_every_row_is_copied_once_and_the_source_is_untouched(db, new_source):
    study = fill(source := new_source())
    before = contents(source)
    assert tuner("db", "merge", source, "--db", db).stdout.endswith(
        "2 trial(s), 1 re-benchmark(s), 1 screened config(s)\n"
    )
    assert seen(db) == seen(source)
    merged = contents(db)
    assert tuner("db", "merge", source, db, source, "--db", db).stdout.endswith(": nothing new\n")
    assert (contents(source), contents(db)) == (before, merged)
    # Later searches find the merged rows by their keys.
    assert fill(db) == study
    (found,), ((_, screened),) = seen(db)
    assert (len(found.trials), len(screened)) == (2, 1)


def test_an_older_source_is_read_as_it_is(db, new_source):
    store_winner(source := new_source(), {"m": 1}, {"B": 1})
    expected = seen(source)
    to_first_schema(source)
    before = contents(source)
    merge(db, [source])
    assert (seen(db), contents(source)) == (expected, before)


def test_the_order_does_not_matter(new_db, tmp_path):
    a, b, c = hosts = [str(tmp_path / name) for name in "abc"]
    study = fill(a, 4.0, "too big")
    with Store(a) as store:
        store.record(study, {"B": 1}, Outcome("wrong", "run"))
        store.add_metadata(study, {"B": 4.0, "A": math.inf}, {"near": [], "near_fault": "wrong on m=3"})
    store_winner(a, {"m": 1}, {"B": 1})
    store_winner(b, {"m": 2}, {"B": 1}, driver="other")
    with Store(b) as store:
        store.record(fill(b, 5.0), {"B": 1}, Outcome("timeout", "run", timeout_s=1))
    with Store(c, create=True) as store:
        store.add_metadata(fill(c, 4.0), {"B": 4.0, "A": math.inf}, {"near": ["m"], "near_fault": ""})
    store_winner(c, {"m": 1, "act": "none"}, {"B": 2}, rules={"defaults": {"act": "none"}, "same_as": {}})

    merge(together := new_db(), hosts)
    studies, screenings = expected = seen(together)
    for order in itertools.permutations(hosts):
        target = new_db()
        for host in order:
            merge(target, [host])
        assert seen(target) == expected
    assert merge(together, hosts).summary == "nothing new"

    long, widened, stale = studies
    assert [study.stale for study in studies] == [False, False, True]
    assert (widened.shape, len(widened.trials), stale.setup.driver) == ({"m": 1, "act": "none"}, 2, "other")
    assert long.trial({"B": 1}).outcome.status == "wrong"
    assert long.best.us == long.peer_times.ours.us == 4.0
    assert long.trial(long.best.config).outcome.kernel_metadata == {
        "regs": 4.0,
        "stress_tested": True,
        "near": [],
        "near_fault": "wrong on m=3",
    }
    assert long.ceilings == {"tflops": 5.0, "gb_per_s": 25.0}
    assert screenings[0][1][0].error == "too big"


def test_metadata_added_to_copies_of_a_trial_is_all_kept(db, tmp_path):
    store_winner(source := str(tmp_path / "source.db"), {}, {"B": 1}, kernel_metadata={"regs": 1})
    merge(db, [source])
    for location, name in ((db, "here"), (source, "there")):
        with Store(location) as store:
            store.add_metadata(store.begin_study(SETUP, NO_RULES, {}), {"B": 1}, {name: math.inf})
    merge(db, [source])
    assert seen(db)[0][0].trials[0].outcome.kernel_metadata == {
        "regs": 1,
        "stress_tested": True,
        "here": math.inf,
        "there": math.inf,
    }
    assert merge(db, [source]).summary == "nothing new"


def test_a_merge_that_fails_leaves_nothing(db, tmp_path, monkeypatch):
    fill(source := str(tmp_path / "source.db"))
    fill(db, 5.0)
    before = contents(db)
    monkeypatch.setattr(merge_rules, "screened", lambda a, b: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        merge(db, [source])
    assert contents(db) == before


def test_a_bad_source_makes_no_target(tmp_path):
    good, empty, missing, target = (str(tmp_path / name) for name in ("good", "empty", "missing", "target"))
    fill(good)
    Path(empty).touch()
    for bad in (empty, missing):
        with pytest.raises(StoreError, match=bad):
            merge(target, [good, bad])
    assert {path.name: path.stat().st_size > 0 for path in tmp_path.iterdir()} == {"good": True, "empty": False}
