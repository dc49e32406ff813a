"""Opens a database: makes sure that it is ours, and brings its schema up to date."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from tuner_db import locations
from tuner_db.backend import Backend
from tuner_db.errors import Interrupted, StoreError, not_ours
from tuner_db.sqlite import Sqlite

VERSION_TABLE = "tuner_version"
MIGRATIONS = Path(__file__).parent / "migrations"
# Read from the file names, because importing Alembic would slow every command.
REVISIONS = sorted(path.name.split("_")[0] for path in MIGRATIONS.glob("versions/[0-9]*.py"))

_RETRIES = 4

T = TypeVar("T")


class Database:
    def __init__(self, location: str, *, create: bool, migrate: bool = True) -> None:
        """Without `migrate` nothing is written, and the schema may be an older one."""
        self.backend = _backend(location, create)
        try:
            revision = self.run(self._revision, write=False)
            # An empty file may be one that a search has just made. An empty database on a server was made by hand.
            if revision is None and not create and not (migrate and isinstance(self.backend, Sqlite)):
                raise StoreError(f"{self.backend.name} holds no results: run `tuner search` first, or name another")
            if migrate and revision != REVISIONS[-1]:
                self._upgrade()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.backend.engine.dispose()

    @contextlib.contextmanager
    def transaction(self, *, write: bool) -> Iterator[sa.Connection]:
        """A reader sees one snapshot, and a writer excludes all other writers."""
        try:
            with self.backend.connect() as connection, connection.begin():
                self.backend.begin(connection, write=write)
                yield connection
        except sa.exc.DBAPIError as error:
            kind = Interrupted if error.connection_invalidated else StoreError
            cause = str(error.orig).partition("\n")[0]
            raise kind(f"cannot use {self.backend.name} ({cause}): mend that, or name another with --db") from error

    def run(self, work: Callable[[sa.Connection], T], *, write: bool) -> T:
        """One transaction, begun again if its connection drops. It may have been committed, so it must bear repeats."""
        for _ in range(_RETRIES):
            with contextlib.suppress(Interrupted), self.transaction(write=write) as connection:
                return work(connection)
        with self.transaction(write=write) as connection:
            return work(connection)

    def _upgrade(self) -> None:
        from alembic import command, config

        def upgrade(connection: sa.Connection) -> None:
            if self._revision(connection) != REVISIONS[-1]:
                settings = config.Config(attributes={"connection": connection})
                settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
                command.upgrade(settings, "head")

        self.run(upgrade, write=True)

    def _revision(self, connection: sa.Connection) -> str | None:
        name, tables = self.backend.name, self.backend.tables(connection)
        if not tables:
            return None
        if VERSION_TABLE not in tables:
            raise not_ours(name)
        revision = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
        if revision not in REVISIONS:
            raise StoreError(f"{name} was written by a newer release (schema {revision}): upgrade triton-tuner")
        return revision


def _backend(location: str, create: bool) -> Backend:
    if url := locations.postgres_url(location):
        # Imported here, because its dialect would slow every command.
        from tuner_db.postgres import Postgres

        return Postgres(url, locations.shown(location))
    return Sqlite(locations.path_of(location), create=create)
