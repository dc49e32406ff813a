"""Failures that only PostgreSQL has: bad URLs, leaked passwords and dropped connections."""

import socket
import sys
import threading
import traceback

import pytest
import sqlalchemy as sa

from tests.db.postgres import PASSWORD
from tests.db.raw import contents, sql
from tests.support import NO_RULES, SETUP, store_winner, tuner
from tuner_db import Outcome, Store, StoreError, redact_url
from tuner_db.jobs import JobQueue

OK = Outcome("ok", "run", us=5.0)
DROP_OTHERS = """SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
                 WHERE datname = current_database() AND pid <> pg_backend_pid()"""


@pytest.fixture
def nowhere():
    """An address of our own that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def refusal(location):
    with pytest.raises(StoreError) as caught:
        Store(location)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value)) + redact_url(location)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("postgresql://me:s3cret@{}/db", "cannot connect to postgresql://me@127"),
        ("postgres://{}/db?password=s3cret", "cannot connect"),
        ("postgresql://me:x@s3cret@{}/db", "cannot be read"),
        ("postgresql://me:1/s3cret@{}/db", "cannot be read"),
        ("postgresql://me:1?s3cret@{}/db", "cannot be read"),
        ("postgresql://me:s3cret%zz@{}/db", "cannot be read"),
        ("postgresql://{}/db?password=x&s3cret", "cannot be read"),
        ("postgresql:/me:s3cret@{}/db", "cannot be read"),
        ("host={} password=s3cret", "cannot be read"),
        ("mysql://{}/db?password=s3cret", "not a SQLite file"),
    ],
)
def test_a_bad_url_is_one_line_with_no_password(nowhere, url, words):
    pytest.importorskip("psycopg")
    assert words in refusal(url.format(nowhere))


def test_a_missing_driver_names_the_extra(nowhere, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "triton-tuner[postgres]" in refusal(f"postgresql://{nowhere}/db")


@pytest.mark.service
def test_what_cannot_be_used_is_refused(postgres):
    empty = postgres.new_database()
    assert "holds no results" in refusal(empty)
    assert contents(empty) == {}
    assert "authentication failed" in refusal(empty.replace(PASSWORD, "s3cret-too"))
    assert "does not exist" in refusal(postgres.url("absent"))
    assert "LATIN1" in refusal(postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0"))


@pytest.mark.service
def test_a_schema_of_its_own_can_stand_beside_other_tables(postgres):
    db = postgres.new_database()
    sql(db, "CREATE TABLE studies (id int)", "CREATE SCHEMA tuning")
    store_winner(own := f"{db}?options=-csearch_path%3Dtuning", {"m": 1}, {"B": 1})
    assert tuner("best", "--db", own).exit_code == 0
    assert contents(db) == {"studies": []}


@pytest.mark.service
def test_dropped_connections_recover(postgres):
    db = postgres.new_database()
    with Store(db, create=True) as store:
        study = store.begin_study(SETUP, NO_RULES, {})
        sql(db, DROP_OTHERS)
        store.record(study, {"B": "while idle"}, OK)

        engine = store.database.dialect.engine
        sa.event.listen(engine, "commit", lambda connection: sql(db, DROP_OTHERS), once=True)
        store.record(study, {"B": "before the commit"}, OK)

        postgres.control("stop")
        (restart := threading.Timer(0.5, postgres.control, ["start"])).start()
        store.record(study, {"B": "while down"}, OK)
        restart.join()
        assert len(store.study(study).trials) == 3


@pytest.mark.service
@pytest.mark.parametrize("committed", [False, True])
def test_the_queue_and_the_lookup_recover_too(postgres, monkeypatch, committed):
    study = store_winner(db := postgres.new_database(), {"m": 1}, {"B": 1})
    with Store(db) as store:
        jobs, dialect = JobQueue(store.database), store.database.dialect.engine.dialect
        commit = dialect.do_commit

        def drop(connection):
            monkeypatch.setattr(dialect, "do_commit", commit)
            if committed:
                commit(connection)
            sql(db, DROP_OTHERS)
            connection.cursor().execute("SELECT 1")

        def cut(call, *args):
            monkeypatch.setattr(dialect, "do_commit", drop)
            return call(*args)

        assert cut(store.current_study_ids, "gemm", {"m": 1}) == [study]
        seen, _ = cut(jobs.add, "a", "Card", ["gemm"], {}, 1)
        assert [each.id for each in cut(jobs.open)] == [seen.id]
        held = cut(jobs.claim, seen)
        assert (held is None, jobs.get(seen.id).attempt) == (committed, 1)
        held = held or jobs.claim(*jobs.open())
        assert cut(jobs.heartbeat, held, 1.5)
        cut(jobs.finish, held, "done", {"error": None})
        cut(jobs.cancel, jobs.add("b", "Card", ["gemm"], {}, 1)[0].id)
        assert [each.state for each in jobs.newest(9)] == ["cancelled", "done"]


@pytest.mark.service
def test_commands_never_show_the_password(postgres, tmp_path):
    store_winner(db := postgres.new_database(), {"m": 1}, {"B": 1})
    (page := tmp_path / "report.html").touch()
    for command in (
        ["best", "--kernel", "absent"],
        ["export", "--out", tmp_path / "table.json", "--kernel", "absent"],
        ["report", "--format", "md", "--compare", "Card A"],
        ["db", "merge", db],
        ["report", "--out", page, "--compare", db],
        ["report", "--out", page, "--compare", db, db],
    ):
        said = tuner(*command, "--db", db).output + page.read_text()
        assert "tuner@127.0.0.1" in said and PASSWORD not in said
