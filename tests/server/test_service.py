"""The job queue and the service, with no child process."""

import contextlib
import hashlib
from unittest import mock

import pytest

from tests.support import store_winner
from tuner.errors import BadInput
from tuner.server import service
from tuner.server.device import DeviceOptions, ServerDevice
from tuner_db import Store, canonical, connection
from tuner_db.connection import Database
from tuner_db.jobs import JobQueue, QueueFull


@pytest.fixture
def jobs(tmp_path):
    with contextlib.closing(Database(str(tmp_path / "t.db"), create=True)) as database:
        yield JobQueue(database)


def test_open_work_is_queued_once_and_the_queue_has_a_limit(jobs):
    first, new = jobs.add("a", "Card", ["gemm"], {}, 1)
    assert new
    assert jobs.add("a", "Card", ["gemm"], {}, 1) == (first, False)
    with pytest.raises(QueueFull):
        jobs.add("b", "Card", ["gemm"], {}, 1)
    assert jobs.cancel(first.id) and not jobs.cancel(first.id)
    second, new = jobs.add("a", "Card", ["gemm"], {}, 1)
    assert new and jobs.latest("a") == second
    assert [each.id for each in jobs.newest(9)] == [second.id, first.id]
    assert [each.id for each in jobs.newest(9, "cancelled")] == [each.id for each in jobs.newest(9, before=second.id)]


def test_a_job_has_one_holder(jobs):
    seen, _ = jobs.add("a", "Card", ["gemm"], {}, 1)
    mine = jobs.claim(seen)
    assert jobs.claim(seen) is None
    (silent,) = jobs.open()
    assert jobs.heartbeat(mine, 1.5)
    assert jobs.claim(silent) is None
    theirs = jobs.claim(*jobs.open())
    assert (theirs.spent_s, theirs.started_at) == (1.5, mine.started_at)
    assert not (jobs.heartbeat(mine, 2) or jobs.finish(mine, "done", {}) or jobs.release(mine))
    assert jobs.cancel(seen.id)
    assert not jobs.finish(theirs, "done", {})


def test_a_shape_is_found_among_current_studies_and_those_from_before_a_key(tmp_path):
    db, rules = tmp_path / "t.db", {"defaults": {"bias": 0}, "same_as": {}}
    store_winner(db, {"m": 6}, {"B": 1}, rules=rules, triton="3.5.0")
    wanted = store_winner(db, {"m": 6}, {"B": 1}, rules=rules)
    store_winner(db, {"m": 64}, {"B": 1}, rules=rules)
    biased = store_winner(db, {"m": 6, "bias": 1}, {"B": 1}, rules=rules)
    with Store(str(db)) as store:
        assert store.current_study_ids("gemm", {"m": 6, "bias": 0}) == [wanted]
        assert store.current_study_ids("gemm", {"m": 6, "bias": 1}) == [biased]


def test_the_service_opens_its_database_once(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "Catalogue", mock.Mock())
    monkeypatch.setattr(connection, "_open_dialect", opened := mock.Mock(wraps=connection._open_dialect))
    service.Service(str(tmp_path / "t.db"), DeviceOptions("cpu", None), []).close()
    assert opened.call_count == 1


def test_a_cancel_that_finds_its_work_done_still_kills_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "Catalogue", mock.Mock())
    monkeypatch.setattr(service, "JobDispatcher", mock.Mock())
    with contextlib.closing(service.Service(str(tmp_path / "t.db"), DeviceOptions("cpu", None), [])) as served:
        job, _ = served.jobs.add("a", "Card", ["gemm"], {}, 1)
        served.jobs.cancel(job.id)
        assert served.cancel(job.id).state == "cancelled"
        served.dispatcher.kill.assert_called_once_with(job.id)


def test_a_job_may_ask_only_for_the_servers_own_timer(tmp_path, monkeypatch):
    device = ServerDevice("xpu", ("xpu:0",), "Card", False, "profiler", (), b"")
    entries = [{"kernel": "gemm", "shape": {"m": 8}, "count": 1}]
    monkeypatch.setattr(service, "Catalogue", lambda *_: mock.Mock(device=device, entries=lambda *_: entries))
    asked = {"shapes": entries, "device": "auto", "settings": {}, "retry": None}
    with contextlib.closing(service.Service(str(tmp_path / "t.db"), DeviceOptions("xpu", None), [])) as served:
        first, second = (served.submit(asked | {"timer": timer})[0] for timer in (None, "profiler"))
        assert (first.id, "timer" in first.request) == (second.id, False)
        with pytest.raises(BadInput, match="timer is profiler, not events"):
            served.submit(asked | {"timer": "events"})


@pytest.fixture
def served(tmp_path, monkeypatch):
    device = ServerDevice("xpu", ("xpu:0",), "Card", False, "profiler", (), b"")
    catalogue = mock.Mock(device=device, entries=lambda given, _: given, versions=lambda _: ["1"])
    monkeypatch.setattr(service, "Catalogue", lambda *_: catalogue)
    with contextlib.closing(service.Service(str(tmp_path / "t.db"), DeviceOptions("xpu", None), [])) as served:
        yield served


def search_of(*sizes):
    entries = [{"kernel": "gemm", "shape": {"m": m}, "count": 1} for m in sizes]
    return {"shapes": entries, "settings": {}, "retry": None}


def test_the_same_shapes_in_another_order_are_the_same_job(served, tmp_path):
    job, _ = served.submit(search_of(2, 1, 3) | {"device": "auto"})
    assert served.submit(search_of(3, 2, 1) | {"device": "auto"}) == (job, False)
    studies = [store_winner(tmp_path / "t.db", {"m": m}, {"B": 1}) for m in (2, 1, 3)]
    result = {"versions": ["1"], "studies": studies, "results": [{"default": {"config": {"B": 1}}}] * 3}
    served.jobs.finish(served.jobs.claim(job), "done", result)
    again, new = served.submit(search_of(3, 2, 1) | {"device": "auto"})
    assert (again.id, new, [each["shape"]["m"] for each in again.result["results"]]) == (job.id, False, [3, 2, 1])


def test_a_job_whose_key_kept_its_shapes_in_the_order_given_is_recognised(served):
    key = hashlib.sha256(canonical(search_of(2, 1) | {"device": "Card"}).encode()).hexdigest()
    job, _ = served.jobs.add(key, "Card", ["gemm"], search_of(2, 1), 1)
    assert served.submit(search_of(2, 1) | {"device": "auto"}) == (job, False)
