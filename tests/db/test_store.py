"""The store's contract. A test that takes `db` runs on SQLite and on PostgreSQL."""

import dataclasses
import math
import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.db.raw import connect, contents, sql, to_first_schema
from tests.support import NO_RULES, SETUP, store_winner
from tuner_db import Outcome, Screened, Screening, Store, StoreError
from tuner_db.connection import VERSION_TABLE, Database
from tuner_db.schema import Base
from tuner_reports import render

OK, WRONG = Outcome("ok", "run", us=5.0, kernel_metadata={"regs": 32}), Outcome("wrong", "run", "off by one")


def test_migrations_build_the_declared_schema(db):
    with Store(db, create=True), connect(db) as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, Base.metadata) == []


def test_trials_come_back_as_they_went_in(db):
    with Store(db, create=True) as store:
        study = store.begin_study(SETUP, NO_RULES, {"m": 1})
        store.record(study, {"B": 1, "A": "x"}, OK)
        store.record(study, {"B": 2, "A": None}, WRONG)
    with Store(db) as store:
        (found,) = store.studies()
    assert (found.setup, found.shape) == (SETUP, {"m": 1})
    assert [(t.config, t.outcome) for t in found.trials] == [({"B": 1, "A": "x"}, OK), ({"B": 2, "A": None}, WRONG)]


def test_awkward_values_are_kept(db):
    long = ",".join(map(str, random.Random(0).choices(range(9999), k=5000)))
    odd = {"zz": math.inf, "a": -math.inf, "text": 'NaN "Infinity" \\\0\ud800é', "big": 2**70, "whole": 1.0}
    shapes, configs = ([odd | {"long": long + end} for end in ends] for ends in ("ab", "cd"))
    with Store(db, create=True) as store:
        for shape, config in 2 * list(zip(shapes, configs, strict=True)):
            study = store.begin_study(dataclasses.replace(SETUP, driver="1\0"), NO_RULES, shape)
            store.record(study, config, Outcome("wrong", "run", "a\0b\ud800é", timeout_s=math.inf))
            store.add_metadata(study, config, {"error": math.nan})
            store.record_screened(Screening("gemm", "abc", "xpu:pvc", "3.6", shape), Screened(config, odd, "\0"))
        studies, screenings = store.studies(), store.screenings()
    # repr shows the order of keys, and tells 1.0 from 1.
    assert repr([study.shape for study in studies]) == repr([each.shape for each, _ in screenings]) == repr(shapes)
    assert repr([trial.config for study in studies for trial in study.trials]) == repr(configs)
    outcome = studies[0].trials[0].outcome
    assert (outcome.message, outcome.timeout_s, repr(outcome.kernel_metadata)) == ("ab?é", math.inf, "{'error': nan}")


def test_a_writer_excludes_others_and_a_reader_sees_one_snapshot(db):
    store_winner(db, {}, {"B": 1}, us=0.0)
    read = sa.text("SELECT us FROM trials")

    def work(number):
        with database.transaction(write=bool(number % 2)) as connection:
            before = connection.scalar(read)
            assert [connection.scalar(read) for _ in range(5)] == [before] * 5
            if number % 2:
                connection.execute(sa.text("UPDATE trials SET us = :us"), {"us": before + 1})

    with closing(Database(db, create=False)) as database, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(40)))
        assert database.run(lambda connection: connection.scalar(read), write=False) == 20


def test_only_a_retry_replaces_a_failure(db):
    with Store(db, create=True) as store:
        study = store.begin_study(SETUP, NO_RULES, {})
        for outcome, retried, kept in [(OK, False, OK), (WRONG, False, WRONG), (OK, False, WRONG), (OK, True, OK)]:
            store.record(study, {"B": 1}, outcome, retried=retried)
            assert [trial.outcome for trial in store.study(study).trials] == [kept]


def test_a_winner_that_fails_later_is_no_longer_best(db):
    study = store_winner(db, {}, {"B": 1})
    with Store(db) as store:
        store.record(study, {"B": 1}, WRONG)
        assert store.study(study).best is None


def test_a_key_added_later_finds_the_old_study(db):
    with Store(db, create=True) as store:
        old = store.begin_study(SETUP, NO_RULES, {"m": 1})
        rules = {"defaults": {"act": "none"}, "same_as": {}}
        assert store.begin_study(SETUP, rules, {"m": 1, "act": "none"}) == old
        assert store.begin_study(SETUP, rules, {"m": 1, "act": "relu"}) != old


def test_changing_a_keys_default_relabels_nothing(db):
    with Store(db, create=True) as store:
        studies = {store.begin_study(SETUP, {"defaults": {"t": t}, "same_as": {}}, {"t": t}) for t in ("a", "b")}
    assert len(studies) == 2


@pytest.mark.parametrize("field", ["template", "driver", "triton", "timing", "timer", "variant"])
def test_the_last_searched_setup_is_current(db, field):
    def stale():
        with Store(db) as store:
            return {study.shape["m"] for study in store.studies() if study.stale}

    store_winner(db, {"m": 1}, {"B": 1})
    store_winner(db, {"m": 2}, {"B": 1}, device="Card B", **{field: "other"})
    store_winner(db, {"m": 3}, {"B": 1}, kernel="attn", **{field: "other"})
    assert stale() == set()
    store_winner(db, {"m": 4}, {"B": 1}, **{field: "other"})
    assert stale() == {1}
    store_winner(db, {"m": 5}, {"B": 1})
    assert stale() == {4}


def newer(path):
    store_winner(path, {}, {"B": 1})
    sql(path, f"UPDATE {VERSION_TABLE} SET version_num = '9999'")


@pytest.mark.parametrize(
    ("make", "words"),
    [(newer, "newer release"), (lambda db: sql(db, "CREATE TABLE studies (id int)"), "not a tuner database")],
)
def test_other_databases_are_refused_and_left_untouched(db, make, words):
    make(db)
    before = contents(db)
    with pytest.raises(StoreError, match=words):
        Store(db, create=True)
    assert contents(db) == before


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: path.write_text("notes\n" * 1000), "not a database"),
        (lambda path: path.write_text("x"), "not a tuner database"),
    ],
)
def test_other_files_are_refused_and_left_untouched(tmp_path, make, words):
    path = tmp_path / "file.db"
    make(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=words):
        Store(str(path), create=True)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_locations(tmp_path):
    for location in (tmp_path / "no.db", tmp_path, "mysql://someone:secret@host/db", "sqlite://"):
        with pytest.raises(StoreError) as refusal:
            Store(str(location))
        assert "secret" not in str(refusal.value)
    assert not list(tmp_path.iterdir())
    with Store(f"sqlite:///{tmp_path}/url.db", create=True):
        assert (tmp_path / "url.db").exists()


def write(db, writer, start):
    start.wait()
    with Store(db, create=True) as store:
        study = store.begin_study(SETUP, NO_RULES, {"m": writer % 4})
        store.record(study, {"B": "shared"}, OK)
        for trial in range(5):
            store.record(study, {"B": f"{writer}.{trial}"}, OK)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_32_writers_start_on_a_new_database_while_reports_are_made(db):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(33)
    writers = [context.Process(target=write, args=(db, writer, start)) for writer in range(32)]
    for writer in writers:
        writer.start()
    start.wait()
    while True:
        writing = any(writer.is_alive() for writer in writers)
        with Store(db, create=True) as store:
            studies = store.studies()
        assert "Tuning report" in render(studies)
        if not writing:
            break
    assert [writer.exitcode for writer in writers] == [0] * 32
    assert [len(study.trials) for study in studies] == [8 * 5 + 1] * 4


def test_a_database_of_the_first_schema_opens_whole(db):
    store_winner(db, {"m": 1}, {"B": 1})
    with Store(db) as store:
        before = store.studies()
    to_first_schema(db)
    with Store(db) as store:
        assert (store.studies(), store.screenings("gemm", "xpu:pvc")) == (before, [])
