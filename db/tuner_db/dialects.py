"""What differs between SQLite and PostgreSQL: connecting, locking, upserts and index limits."""

import hashlib
import json
import math
import os
import re
import stat
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from tuner_db.errors import StoreError, damaged, not_a_tuner_database
from tuner_db.location import invalid_url

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql

_LOCK_WAIT_S = 120


class Dialect(Protocol):
    """The operations that `Database` needs from a kind of database."""

    name: str  # the location for messages, without a password
    location: str  # opens the same database again, from any working directory
    engine: sa.Engine

    def connect(self) -> sa.Connection:
        """Returns a connection from the pool."""

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        """Starts a transaction. A reader sees one snapshot. A writer blocks other writers, and sees their commits."""

    def tables(self, connection: sa.Connection) -> list[str]:
        """Lists the existing tables. The tuner creates its own only if there are none."""

    def insert(self, table: type) -> "sqlite.Insert | postgresql.Insert":
        """Returns an INSERT that supports `on_conflict_do_update`."""

    def index_key(self, text: str) -> str:
        """Returns the value that represents `text` in a unique index: the text itself, or a hash if it is too long."""

    def loads(self, text: str | bytes) -> Any:
        """Decodes the text of a JSON column."""


_MIN_SQLITE_BYTES = 512


class Sqlite(Dialect):
    """A database in one SQLite file."""

    def __init__(self, path: Path, *, create: bool) -> None:
        self.name, self.location = str(path), str(path.absolute())
        _check_sqlite_file(path, create)
        url = sa.URL.create("sqlite", database=self.location)
        # The rollback journal, unlike WAL, keeps the results in one file and works on network filesystems.
        options = {"timeout": _LOCK_WAIT_S, "isolation_level": None}
        self.engine = sa.create_engine(url, connect_args=options, json_deserializer=self.loads)

    def connect(self) -> sa.Connection:
        return self.engine.connect()

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        # Upgrading a read lock fails at once under contention, so a writer takes the write lock first.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")

    def tables(self, connection: sa.Connection) -> list[str]:
        tables = list(connection.exec_driver_sql("SELECT name FROM sqlite_master").scalars())
        # SQLite notices a missing page, but reads the missing end of the last one as zeros.
        size = connection.exec_driver_sql("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
        if size.scalar_one() > os.path.getsize(self.location) and tables:
            raise damaged(self.name, "the file ends in the middle of a page")
        return tables

    def insert(self, table: type) -> sqlite.Insert:
        return sqlite.insert(table)

    def index_key(self, text: str) -> str:
        return text

    def loads(self, text: str | bytes) -> Any:
        try:
            return json.loads(text)
        except (TypeError, ValueError) as error:
            raise damaged(self.name, "a stored value is not JSON") from error


def _check_sqlite_file(path: Path, create: bool) -> None:
    try:
        found = path.stat()
    except FileNotFoundError:
        if not create:
            raise StoreError(
                f"there is no database at {path}: run `tuner search` first, or name one with --db"
            ) from None
        if not path.absolute().parent.is_dir():
            raise StoreError(f"cannot create {path}: make the folder {path.parent} first") from None
    except OSError as error:
        raise StoreError(f"cannot open {path} ({error.strerror}): fix that, or name another database") from error
    else:
        # SQLite would treat a one-byte file as an empty database, and overwrite it.
        if not stat.S_ISREG(found.st_mode) or 0 < found.st_size < _MIN_SQLITE_BYTES:
            raise not_a_tuner_database(str(path))


_WRITE_LOCK_ID = int.from_bytes(b"tuner_db")
# If a host dies while holding the write lock, the server must end its transaction before other writers give up.
_IDLE_TIMEOUT_S = _LOCK_WAIT_S - 30
_RESTART_WAIT_S = 60
_CONNECT_TIMEOUT_S = "10"
# Without these, a client waits many minutes for a server that has stopped answering.
_KEEPALIVE = {"keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 3, "tcp_user_timeout": 60_000}
# An index entry holds about 2,700 bytes, and our widest has two keys and four names.
_MAX_KEY_LENGTH = 512

# PostgreSQL rejects Infinity and NaN in JSON, so they are stored as numbers that Python never writes.
_NON_FINITE = {"Infinity": "1e999", "NaN": "0e999"}
_STRING_OR_NON_FINITE = re.compile(r'"(?:[^"\\]|\\.)*"|Infinity|NaN')

# Tables that belong to an extension, such as a hosted server's monitoring, are not user data and do not count.
_LIST_TABLES = """
    SELECT relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = current_schema() AND relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT EXISTS (
        SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e'
    )
"""


class Postgres(Dialect):
    """A database on a PostgreSQL server. Writers take turns through one advisory lock."""

    def __init__(self, url: str, name: str) -> None:
        self.name, self.location, self._has_connected = name, url, False
        self.engine = sa.create_engine(
            "postgresql+psycopg://",
            connect_args=_connect_args(url),
            pool_pre_ping=True,
            # Threads that wait for the write lock each hold a connection, and must not starve the readers.
            max_overflow=-1,
            json_serializer=_dumps,
            json_deserializer=self.loads,
        )

    def connect(self) -> sa.Connection:
        # A server that has answered before may be restarting. If it never has, the URL is probably wrong.
        deadline = time.monotonic() + (_RESTART_WAIT_S if self._has_connected else 0)
        while True:
            try:
                connection = self.engine.connect()
            except sa.exc.DBAPIError as error:
                if time.monotonic() >= deadline:
                    cause = str(error.orig).partition("\n")[0].rpartition("failed: ")[2]
                    # Not chained, because the driver's error carries the connection options and so the password.
                    raise StoreError(
                        f"cannot connect to {self.name} ({' '.join(cause.split())}): check the server and the URL"
                    ) from None
                time.sleep(0.25)
            else:
                self._has_connected = True
                return connection

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        # Under REPEATABLE READ, a writer's snapshot would date from before it got the lock.
        mode = "READ COMMITTED" if write else "REPEATABLE READ, READ ONLY"
        statements = [f"SET TRANSACTION ISOLATION LEVEL {mode}", f"SET LOCAL lock_timeout = '{_LOCK_WAIT_S}s'"]
        if write:
            statements.append(f"SET LOCAL idle_in_transaction_session_timeout = '{_IDLE_TIMEOUT_S}s'")
            statements.append(f"SELECT pg_advisory_xact_lock({_WRITE_LOCK_ID})")
        connection.exec_driver_sql("; ".join(statements))

    def tables(self, connection: sa.Connection) -> list[str]:
        # Any other encoding would fail in the middle of a search, on the first error message that it cannot encode.
        if (encoding := connection.exec_driver_sql("SHOW server_encoding").scalar()) not in ("UTF8", "SQL_ASCII"):
            raise StoreError(f"{self.name} is encoded in {encoding}: make a database with `createdb -E UTF8`")
        return list(connection.exec_driver_sql(_LIST_TABLES).scalars())

    def insert(self, table: type) -> "postgresql.Insert":
        # Imported here, because it would slow the start of every command.
        from sqlalchemy.dialects import postgresql

        return postgresql.insert(table)

    def index_key(self, text: str) -> str:
        return text if len(text) <= _MAX_KEY_LENGTH else f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"

    def loads(self, text: str | bytes) -> Any:
        return json.loads(text, parse_float=lambda number: math.nan if number == _NON_FINITE["NaN"] else float(number))


def _connect_args(url: str) -> dict[str, Any]:
    try:
        import psycopg
    except ImportError as error:
        raise StoreError("PostgreSQL needs a driver: run `pip install 'triton-tuner[postgres]'`") from error
    try:
        given = psycopg.conninfo.conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        # libpq's message quotes the part that it cannot parse, which may be the password.
        raise invalid_url() from None
    defaults = _KEEPALIVE | {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", _CONNECT_TIMEOUT_S)}
    # Prepared statements are off, because they break behind a pooler that shares connections.
    return {**defaults, **given, "client_encoding": "utf8", "prepare_threshold": None}


def _dumps(value: Any) -> str:
    return _STRING_OR_NON_FINITE.sub(lambda found: _NON_FINITE.get(found[0], found[0]), json.dumps(value))
