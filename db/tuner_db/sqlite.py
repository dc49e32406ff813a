"""A database in one file."""

from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from tuner_db.backend import LOCK_WAIT_S
from tuner_db.errors import StoreError, not_ours

_SMALLEST_DATABASE_BYTES = 512


class Sqlite:
    def __init__(self, path: Path, *, create: bool) -> None:
        self.name = str(path)
        _check(path, create)
        url = sa.URL.create("sqlite", database=str(path.absolute()))
        # The rollback journal, unlike WAL, keeps the results in one file and works on network filesystems.
        self.engine = sa.create_engine(url, connect_args={"timeout": LOCK_WAIT_S, "isolation_level": None})

    def connect(self) -> sa.Connection:
        return self.engine.connect()

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        # A writer that starts as a reader fails at once under contention, so it takes its lock first.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")

    def tables(self, connection: sa.Connection) -> list[str]:
        return list(connection.exec_driver_sql("SELECT name FROM sqlite_master").scalars())

    def insert(self, table: type) -> sqlite.Insert:
        return sqlite.insert(table)

    def key(self, text: str) -> str:
        return text


def _check(path: Path, create: bool) -> None:
    if not path.exists():
        if not create:
            raise StoreError(f"there is no database at {path}: run `tuner search` first, or name one with --db")
        if not path.absolute().parent.is_dir():
            raise StoreError(f"cannot create {path}: make the folder {path.parent} first")
    # SQLite would take a one-byte file for an empty database, and overwrite it.
    elif not path.is_file() or 0 < path.stat().st_size < _SMALLEST_DATABASE_BYTES:
        raise not_ours(str(path))
