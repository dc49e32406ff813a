"""A database that cannot be reached, is damaged or is on a full disk gives one line, and nothing is lost."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.db.raw import contents, sql
from tests.support import NO_RULES, ROOT, SETUP, python, store_winner, tuner
from tuner_db import Outcome, Store, StoreError

READERS = (
    ["best"],
    ["export", "--out", "t.py", "--device", "none"],
    ["report", "--format", "csv"],
    ["db", "dump", "--out", "t.csv"],
)


@pytest.fixture(autouse=True)
def two_databases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store_winner("good.db", {"m": 1}, {"B": 1})
    store_winner("bad.db", {"m": 2}, {"B": 2})


def refusal(*command):
    result = tuner(*command)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 2, line
    return line


@pytest.mark.parametrize(("path", "cause"), [("good.db/t.db", "Not a directory"), ("x" * 300, "File name too long")])
def test_a_path_that_cannot_be_opened(path, cause):
    for command in (*READERS, ["db", "merge", "good.db"]):
        assert f"cannot open {path} ({cause})" in refusal(*command, "--db", path)
    assert cause in refusal("db", "merge", path, "--db", "good.db")
    assert path in refusal("report", "--format", "csv", "--compare", path, "--db", "good.db")


def cut(size):
    return lambda: os.truncate("bad.db", size if size > 0 else os.path.getsize("bad.db") + size)


def overwrite_the_tables():
    content = Path("bad.db").read_bytes()
    Path("bad.db").write_bytes(content[:8192].ljust(len(content), b"\xff"))


@pytest.mark.parametrize(
    "damage",
    [
        cut(600),
        cut(8192),
        cut(-4096),
        cut(-1),
        overwrite_the_tables,
        lambda: Path("bad.db").write_bytes(Path("bad.db").read_bytes().replace(b"CREATE TABLE", b"CREATE T\x95BLE")),
        lambda: sql("bad.db", "UPDATE trials SET config = '{\"B'"),
    ],
)
def test_a_damaged_database(damage):
    damage()
    before = contents("good.db"), contents("bad.db")
    for command in READERS:
        assert "bad.db is damaged" in refusal(*command, "--db", "bad.db")
    for target in ("good.db", "new.db"):
        assert "bad.db is damaged" in refusal("db", "merge", "good.db", "bad.db", "--db", target)
    assert (contents("good.db"), contents("bad.db")) == before
    assert sorted(os.listdir()) == ["bad.db", "good.db"]


@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE trials SET study_id = 9",
        "UPDATE trials SET status = 'oj'",
        "UPDATE trials SET us = 'x'",
        "UPDATE trials SET config = '[]'",
        "UPDATE setups SET key_rules = '{}'",
        "UPDATE finals SET finalists = '[{\"confih\": {}}]'",
        "UPDATE studies SET race = '{\"ourt\": {}}'",
    ],
)
def test_damage_that_sqlite_does_not_notice_is_not_merged(edit):
    sql("bad.db", edit)
    before = contents("good.db")
    assert "bad.db is damaged" in refusal("db", "merge", "bad.db", "--db", "good.db")
    assert contents("good.db") == before


def test_a_full_disk():
    def stop_growing(connection, _):
        # SQLite then fails as it does on a full disk.
        connection.execute("PRAGMA max_page_count = 1")

    store_winner("bad.db", {"m": 3}, {"B": "x" * 20_000})
    before = contents("good.db")
    sa.event.listen(sa.Engine, "connect", stop_growing)
    try:
        assert "disk is full" in refusal("db", "merge", "bad.db", "--db", "good.db")
        assert contents("good.db") == before
        with pytest.raises(StoreError, match="disk is full"), Store("good.db", create=True) as store:
            store.record(store.begin_study(SETUP, NO_RULES, {"m": 1}), {"B": "x" * 20_000}, Outcome("wrong", "run"))
    finally:
        sa.event.remove(sa.Engine, "connect", stop_growing)
    assert "trials   1 ok\n" in tuner("best", "--db", "good.db").stdout


@pytest.mark.service
def test_folders_that_are_closed_or_read_only():
    # pytest's own temporary folders are closed to other users.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        for name, mode in (("closed", 0o000), ("read-only", 0o555)):
            os.mkdir(f"{folder}/{name}")
            os.chmod(shutil.copy(ROOT / "tests/release/files/results.db", f"{folder}/{name}"), 0o444)
            os.chmod(f"{folder}/{name}", mode)
        code = f"""
import os
from tests.support import tuner
from tuner_db import Store
expected = tuner("best", "--db", "{folder}/read-only/results.db").stdout
# Root may open anything. The modules are imported first, since another user may not be able to read them.
Store("new.db", create=True)
if os.geteuid() == 0:
    os.setuid(65534)
os.chdir("{folder}")
closed = tuner("best", "--db", "closed/results.db")
print(closed.exit_code, closed.stderr, end="")
with Store("read-only/results.db", create=True) as store:
    print(len(store.studies()), tuner("best", "--db", "read-only/results.db").stdout == expected)
"""
        refused, read = python(code, PYTHONPATH=":".join(sys.path)).splitlines()
    assert refused.startswith("2 error: cannot open closed/results.db (Permission denied)")
    assert read == "7 True"
