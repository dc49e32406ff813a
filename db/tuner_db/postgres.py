"""A database on a PostgreSQL server."""

import hashlib
import json
import math
import os
import re
import time
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from tuner_db import locations
from tuner_db.backend import LOCK_WAIT_S
from tuner_db.errors import StoreError

_WRITE_LOCK = int.from_bytes(b"tuner_db")
# Less than others wait for the lock, so that they outlast a host that was lost while it held it.
_IDLE_S = LOCK_WAIT_S - 30
_RESTART_S = 60
# An index entry holds some 2,700 bytes, and one has two keys and four names.
_LONGEST_KEY = 512
# Without these, a server that has gone silent is waited on for many minutes.
_PATIENCE = {"keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 3, "tcp_user_timeout": 60_000}
_CONNECT_S = "10"

# JSON has no names for these. Python writes neither number, and reads the first as infinity.
_NUMBERS = {"Infinity": "1e999", "NaN": "0e999"}
_STRING_OR_NAME = re.compile(r'"(?:[^"\\]|\\.)*"|Infinity|NaN')

# What an extension brought, as hosted servers' monitoring does, is nobody's data.
_TABLES = """
    SELECT relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = current_schema() AND relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT EXISTS (
        SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e'
    )
"""


class Postgres:
    def __init__(self, url: str, name: str) -> None:
        self.name, self._reached = name, False
        self.engine = sa.create_engine(
            "postgresql+psycopg://",
            connect_args=_options(url),
            pool_pre_ping=True,
            # A thread that waits for the write lock holds a connection, and must not starve the readers.
            max_overflow=-1,
            json_serializer=_dumps,
            json_deserializer=_loads,
        )

    def connect(self) -> sa.Connection:
        # A server that has answered before may be restarting. One that never has is more likely a mistake.
        end = time.monotonic() + (_RESTART_S if self._reached else 0)
        while True:
            try:
                connection = self.engine.connect()
            except sa.exc.DBAPIError as error:
                if time.monotonic() >= end:
                    cause = str(error.orig).partition("\n")[0].rpartition("failed: ")[2]
                    # Not chained: the driver's error carries the connection's options.
                    raise StoreError(
                        f"cannot connect to {self.name} ({' '.join(cause.split())}): check the server and the URL"
                    ) from None
                time.sleep(0.25)
            else:
                self._reached = True
                return connection

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        # A writer's snapshot would be from before it got the lock, so it takes a new one for each statement.
        mode = "READ COMMITTED" if write else "REPEATABLE READ, READ ONLY"
        statements = [f"SET TRANSACTION ISOLATION LEVEL {mode}", f"SET LOCAL lock_timeout = '{LOCK_WAIT_S}s'"]
        if write:
            statements.append(f"SET LOCAL idle_in_transaction_session_timeout = '{_IDLE_S}s'")
            statements.append(f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})")
        connection.exec_driver_sql("; ".join(statements))

    def tables(self, connection: sa.Connection) -> list[str]:
        # Any other would fail in the middle of a search, on the first message that it cannot spell.
        if (encoding := connection.exec_driver_sql("SHOW server_encoding").scalar()) not in ("UTF8", "SQL_ASCII"):
            raise StoreError(f"{self.name} is encoded in {encoding}: make a database with `createdb -E UTF8`")
        return list(connection.exec_driver_sql(_TABLES).scalars())

    def insert(self, table: type) -> postgresql.Insert:
        return postgresql.insert(table)

    def key(self, text: str) -> str:
        return text if len(text) <= _LONGEST_KEY else f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def _options(url: str) -> dict[str, Any]:
    try:
        import psycopg
    except ImportError as error:
        raise StoreError("PostgreSQL needs a driver: run `pip install 'triton-tuner[postgres]'`") from error
    try:
        given = psycopg.conninfo.conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        # libpq quotes the piece that it cannot read, which may be the password.
        raise locations.unreadable() from None
    defaults = _PATIENCE | {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", _CONNECT_S)}
    # Prepared statements would not survive a pooler that shares connections.
    return {**defaults, **given, "client_encoding": "utf8", "prepare_threshold": None}


def _dumps(value: Any) -> str:
    return _STRING_OR_NAME.sub(lambda found: _NUMBERS.get(found[0], found[0]), json.dumps(value))


def _loads(text: str | bytes) -> Any:
    return json.loads(text, parse_float=lambda number: math.nan if number == _NUMBERS["NaN"] else float(number))
