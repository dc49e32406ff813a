"""Opens a database, checks that it is a tuner database, migrates its schema and runs transactions."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.orm import InstrumentedAttribute

from tuner_db.dialects import Dialect, Postgres, Sqlite
from tuner_db.errors import ConnectionLost, StoreError, damaged, not_a_tuner_database
from tuner_db.location import postgres_url, redact_url, sqlite_path

VERSION_TABLE = "tuner_version"
MIGRATIONS = Path(__file__).parent / "migrations"
# Read from the file names, because importing Alembic would slow every command.
REVISIONS = sorted(path.name.split("_")[0] for path in MIGRATIONS.glob("versions/[0-9]*.py"))

# Later revisions add only the stored totals and call counts, so from this one on a schema is usable without migrating.
_USABLE_REVISION = "0005"
_TOTALS_REVISION, _WORKLOADS_REVISION = "0006", "0007"
_MAX_RETRIES = 4
_ROWS_PER_TRANSACTION = 5000

T = TypeVar("T")


class Database:
    """An open SQLite or PostgreSQL database.

    With `create`, a missing or empty database gets the tuner's tables. Without `migrate`, opening writes nothing, so
    the schema may be an older one. A reader, which does not `create`, migrates only a schema that it cannot use.
    """

    def __init__(self, location: str, *, create: bool, migrate: bool = True) -> None:
        self.dialect = _open_dialect(location, create)
        try:
            revision = self.run(self._revision, write=False)
            # An empty SQLite file is accepted, since a concurrent search may have just created it.
            if revision is None and not create and not (migrate and isinstance(self.dialect, Sqlite)):
                raise StoreError(f"{self.dialect.name} holds no results: run `tuner search` first, or name another")
            revision = revision or ""
            usable = revision >= _USABLE_REVISION
            if migrate and revision != REVISIONS[-1] and (create or not usable):
                # The file may be read-only, or the tables may be another user's.
                with contextlib.suppress(StoreError) if usable else contextlib.nullcontext():
                    self._upgrade()
                    revision = REVISIONS[-1]
            self.has_totals, self.has_workloads = revision >= _TOTALS_REVISION, revision >= _WORKLOADS_REVISION
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Closes all connections."""
        self.dialect.engine.dispose()

    @contextlib.contextmanager
    def transaction(self, *, write: bool) -> Iterator[sa.Connection]:
        """Opens a transaction, without retries. A reader sees one snapshot, and a writer blocks other writers."""
        try:
            with self.dialect.connect() as connection, connection.begin():
                self.dialect.begin(connection, write=write)
                yield connection
        except sa.exc.DBAPIError as error:
            kind = ConnectionLost if error.connection_invalidated else StoreError
            cause = str(error.orig).partition("\n")[0]
            if getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_CORRUPT"):
                raise damaged(self.dialect.name, cause) from error
            raise kind(f"cannot use {self.dialect.name} ({cause}): fix that, or name another with --db") from error
        except UnicodeDecodeError as error:
            # SQLite's message quotes the damaged bytes of the schema, which its driver then fails to decode.
            raise damaged(self.dialect.name, "its schema cannot be read") from error

    def run(self, work: Callable[[sa.Connection], T], *, write: bool) -> T:
        """Runs `work` in a transaction, and retries it if the connection drops.

        `work` must be idempotent, because the interrupted try may have been committed.
        """
        for _ in range(_MAX_RETRIES):
            with contextlib.suppress(ConnectionLost), self.transaction(write=write) as connection:
                return work(connection)
        with self.transaction(write=write) as connection:
            return work(connection)

    def read_in_batches(
        self, query: sa.Select[Any], key: sa.Column[int] | InstrumentedAttribute[int]
    ) -> Iterator[sa.Row[Any]]:
        """Yields a query's rows in the order of a unique column. Writers can go between the batches."""

        def read(batch: sa.Select[Any]) -> Sequence[sa.Row[Any]]:
            limited = batch.order_by(key).limit(_ROWS_PER_TRANSACTION)
            return self.run(lambda connection: connection.execute(limited).all(), write=False)

        yield from (rows := read(query))
        while len(rows) == _ROWS_PER_TRANSACTION:
            yield from (rows := read(query.where(key > getattr(rows[-1], key.name))))

    def _upgrade(self) -> None:
        from alembic import command, config

        def upgrade(connection: sa.Connection) -> None:
            if self._revision(connection) != REVISIONS[-1]:
                settings = config.Config(attributes={"connection": connection})
                settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
                command.upgrade(settings, "head")

        self.run(upgrade, write=True)

    def _revision(self, connection: sa.Connection) -> str | None:
        """Returns the schema's revision, or None if the database is empty."""
        name, tables = self.dialect.name, self.dialect.tables(connection)
        if not tables:
            return None
        if VERSION_TABLE not in tables:
            raise not_a_tuner_database(name)
        revision = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
        if revision not in REVISIONS:
            raise StoreError(f"{name} was written by a newer release (schema {revision}): upgrade triton-tuner")
        return revision


def _open_dialect(location: str, create: bool) -> Dialect:
    if url := postgres_url(location):
        return Postgres(url, redact_url(location))
    return Sqlite(sqlite_path(location), create=create)
