"""Summaries say what the trials say, cost by shapes and not by trials, and reading them holds up no writer."""

import contextlib
import dataclasses
import random
import shutil
import sqlite3

import pytest
import sqlalchemy as sa

from tests.db.raw import connect, contents, sql, to_released_schema
from tests.support import NO_RULES, SETUP, store_winner, tuner
from tuner import api
from tuner_db import Finalist, Outcome, Rebenchmark, Store, canonical, connection, merge
from tuner_db.schema import StudyRow, TrialRow

OK, WRONG = Outcome("ok", "run", us=5.0), Outcome("wrong", "run", "off by 1")
SHAPES = 4


def fill(db, trials):
    """Stores one shape with no re-benchmark, one whose winner has failed since, and two with different winners."""
    with Store(db, create=True) as store:
        for number in range(SHAPES):
            study = store.begin_study(SETUP, NO_RULES, {"m": number})
            rows = [
                dataclasses.asdict(WRONG if index % 7 == 6 else Outcome("ok", "run", us=10.0 + abs(index - number)))
                | {"study_id": study, "key": canonical({"B": index}), "config": {"B": index}}
                | {"facts": {}, "finished_at": index}
                for index in range(trials)
            ]
            with connect(db) as raw:
                raw.execute(sa.insert(TrialRow), rows)
            if number:
                finalists = [Finalist({"B": number}, 10.0, 9.0, 11.0), Finalist({"B": 0}, 20.0, 19.0, 21.0)]
                store.record_rebenchmark(study, Rebenchmark(finalists, {"B": 0}, trials))
            if number == 1:
                store.record(study, {"B": 1}, WRONG)
    return db


@contextlib.contextmanager
def work_done():
    """Gives a list of each transaction's work: SQLite's VM steps, or the rows of `trials` that PostgreSQL read."""
    work = []
    read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'trials'"

    def step():
        work[-1] += 1

    def begin(opened):
        work.append(0)
        if isinstance(driver := opened.connection.driver_connection, sqlite3.Connection):
            driver.set_progress_handler(step, 1)
        else:
            # These tables are so small that the planner would rather scan them. The counter may span transactions.
            driver.execute("SET enable_seqscan = off")
            work[-1] -= driver.execute(read).fetchone()[0]
            driver.commit()

    def commit(opened):
        if not isinstance(driver := opened.connection.driver_connection, sqlite3.Connection):
            work[-1] += driver.execute(read).fetchone()[0]

    with contextlib.ExitStack() as stack:
        for name, listener in (("begin", begin), ("commit", commit)):
            sa.event.listen(sa.Engine, name, listener)
            stack.callback(sa.event.remove, sa.Engine, name, listener)
        yield work


def work_of(db, *command):
    with work_done() as work:
        result = tuner(*command, "--db", db)
    assert result.exit_code == 0, result.stderr
    return work


def test_best_export_and_the_summary_table_cost_by_shapes(new_db, tmp_path):
    small, large = fill(new_db(), 10), fill(new_db(), 100)
    export = ["export", "--device", "none", "--out", tmp_path / "t.json"]
    for command in (["best"], export, [*export, "--max-configs", 2], ["report", "--format", "csv"]):
        assert 0 < sum(work_of(large, *command)) <= 1.1 * sum(work_of(small, *command)), command
    dump = ["db", "dump", "--out", tmp_path / "t.csv"]
    assert sum(work_of(large, *dump)) > 3 * sum(work_of(small, *dump))


def test_no_transaction_reads_more_than_one_shapes_trials(tmp_path):
    db = fill(str(tmp_path / "t.db"), 100)
    with Store(db) as store, work_done() as one_shape:
        store.study(SHAPES)
    for command in (
        ["report", "--out", tmp_path / "r.html"],
        ["db", "dump", "--out", tmp_path / "t.csv"],
        ["export", "--device", "none", "--max-configs", 1, "--out", tmp_path / "t.json"],
    ):
        assert max(work_of(db, *command)) < 1.5 * sum(one_shape), command


def test_a_search_can_write_the_source_of_a_merge_between_batches(new_db, monkeypatch):
    source, target = fill(new_db(), 10), new_db()
    monkeypatch.setattr(connection, "_ROWS_PER_TRANSACTION", 8)
    read_in_batches, written = connection.Database.read_in_batches, []

    def read_beside_a_search(*arguments):
        for index, row in enumerate(read_in_batches(*arguments)):
            if index == 1:
                written.append(store_winner(source, {"n": len(written)}, {"B": 1}))
            yield row

    monkeypatch.setattr(connection.Database, "read_in_batches", read_beside_a_search)
    merge(target, [source])
    with Store(source) as theirs, Store(target) as ours:
        assert written
        assert [ours.study(n).trials for n in range(1, 5)] == [theirs.study(n).trials for n in range(1, 5)]
        assert all(study.best for study in ours.studies() if study.rebenchmark and "n" in study.shape)


def test_the_fallbacks_of_shapes_with_no_winner(db):
    unfinished, failed, *won = api.best(db=fill(db, 10))
    assert (unfinished.best, unfinished.default) == (None, api.TimedConfig({"B": 0}, None))
    assert (failed.best, failed.default) == (None, api.TimedConfig({"B": 0}, 20.0))
    assert [each.best.config for each in won] == [{"B": 2}, {"B": 3}]
    assert [(each.trials.ok, each.trials.wrong) for each in (unfinished, failed)] == [(9, 1), (8, 2)]
    assert "2 wrong at run: off by 1 (such as B=6)" in tuner("best", "--db", db).stdout


def test_summaries_agree_with_the_trials_after_any_write(db):
    chance, messages = random.Random(0), ["a 1", "a 2", "b", "c", "d"]

    def record():
        failed = Outcome(chance.choice(["wrong", "crash"]), "run", chance.choice(messages))
        store.record(study, {"B": chance.randrange(12)}, chance.choice([OK, failed]), retried=chance.random() < 0.5)

    def rebenchmark():
        store.record_rebenchmark(study, Rebenchmark([Finalist({"B": chance.randrange(4)}, 5, 4, 6)], {"B": 0}, 0))

    def edit_by_hand():
        edit = chance.choice(["DELETE FROM trials", "UPDATE trials SET status = 'timeout'"])
        sql(db, f"{edit} WHERE id = (SELECT min(id) FROM trials WHERE status != 'timeout')")

    with Store(db, create=True) as store:
        study = store.begin_study(SETUP, NO_RULES, {})
        for write in chance.choices([record, rebenchmark, edit_by_hand], [3, 2, 1], k=40):
            write()
            summary, whole = store.summary(study), store.study(study)
            assert (summary.totals, summary.best, summary.default) == (whole.totals, whole.best, whole.default)
            assert [(each.count, each.config) for each in summary.totals.failures] == [
                (len(group), group[0].config) for group in whole.failures[:5]
            ]


def stored_totals(db):
    with connect(db) as raw:
        return raw.scalar(sa.select(sa.func.count(StudyRow.totals)))


def test_a_reader_leaves_a_released_database_as_it_is_and_a_writer_migrates_it(new_db):
    db, merged = fill(new_db(), 10), new_db()
    printed = tuner("best", "--db", db).stdout
    to_released_schema(db)
    before = contents(db)
    assert tuner("best", "--db", db).stdout == printed
    merge(merged, [db])
    assert contents(db) == before
    with Store(db, create=True) as store:
        store.begin_study(SETUP, NO_RULES, {"m": 0})
    assert (stored_totals(db), stored_totals(merged)) == (SHAPES, SHAPES)
    assert tuner("best", "--db", db).stdout == tuner("best", "--db", merged).stdout == printed


@pytest.mark.service
def test_a_role_that_does_not_own_the_tables_can_search_before_and_after_the_migration(postgres):
    db = fill(postgres.new_database(), 10)
    to_released_schema(db)
    grants = [f"GRANT ALL ON ALL {kind} IN SCHEMA public TO guest" for kind in ("TABLES", "SEQUENCES")]
    sql(db, "CREATE ROLE guest LOGIN PASSWORD 'guest'", *grants)
    guest = f"postgresql://guest:guest@{db.partition('@')[2]}"
    for number, location in enumerate((guest, db, guest), 1):
        store_winner(location, {"m": 3}, {"C": number})
        assert api.best(db=guest)[3].trials.ok == 9 + number


def test_a_result_of_best_reads_its_trials_when_they_are_asked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = api.best(db=fill("t.db", 10))
    monkeypatch.chdir("/")
    assert len(found[2].to_optuna().trials) == 10
    store_winner(tmp_path / "other.db", {"m": 9}, {"B": 1})
    shutil.move(tmp_path / "other.db", tmp_path / "t.db")
    with pytest.raises(api.BadInput, match="no longer holds the trials of gemm m=0"):
        found[0].to_optuna()
