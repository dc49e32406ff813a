"""Opens a database: makes sure that it is ours, and brings its schema up to date."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

VERSION_TABLE = "tuner_version"
MIGRATIONS = Path(__file__).parent / "migrations"
# Read from the file names, because importing Alembic would slow every command.
REVISIONS = sorted(path.name.split("_")[0] for path in MIGRATIONS.glob("versions/[0-9]*.py"))

_LOCK_WAIT_S = 120
_SMALLEST_DATABASE_BYTES = 512


class StoreError(Exception):
    """The database cannot be used. The message says why, and what to do."""


class Database:
    def __init__(self, location: str, *, create: bool) -> None:
        self._path = _path_of(location)
        self._check_file(create)
        url = sa.URL.create("sqlite", database=str(self._path.absolute()))
        # The rollback journal, unlike WAL, keeps the results in one file and works on network filesystems.
        self._engine = sa.create_engine(url, connect_args={"timeout": _LOCK_WAIT_S, "isolation_level": None})
        try:
            self._upgrade()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def transaction(self, *, write: bool) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                # A writer that starts as a reader fails at once under contention, so it takes its lock first.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
        except sa.exc.DBAPIError as error:
            raise StoreError(f"cannot use {self._path} ({error.orig}): mend that, or name another with --db") from error

    def _check_file(self, create: bool) -> None:
        if not self._path.exists():
            if not create:
                raise StoreError(
                    f"there is no database at {self._path}: run `tuner search` first, or name one with --db"
                )
            if not self._path.absolute().parent.is_dir():
                raise StoreError(f"cannot create {self._path}: make the folder {self._path.parent} first")
        # SQLite would take a one-byte file for an empty database, and overwrite it.
        elif not self._path.is_file() or 0 < self._path.stat().st_size < _SMALLEST_DATABASE_BYTES:
            raise self._not_ours()

    def _upgrade(self) -> None:
        with self.transaction(write=False) as connection:
            if self._revision(connection) == REVISIONS[-1]:
                return
        from alembic import command, config

        with self.transaction(write=True) as connection:
            if self._revision(connection) != REVISIONS[-1]:
                settings = config.Config(attributes={"connection": connection})
                settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
                command.upgrade(settings, "head")

    def _revision(self, connection: sa.Connection) -> str | None:
        names = connection.exec_driver_sql("SELECT name FROM sqlite_master").scalars().all()
        if not names:
            return None
        if VERSION_TABLE not in names:
            raise self._not_ours()
        revision = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
        if revision not in REVISIONS:
            raise StoreError(f"{self._path} was written by a newer release (schema {revision}): upgrade triton-tuner")
        return revision

    def _not_ours(self) -> StoreError:
        return StoreError(f"{self._path} is not a tuner database: name another with --db")


def _path_of(location: str) -> Path:
    if "://" not in location:
        return Path(location).expanduser()
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError) as error:
        raise StoreError("the database URL cannot be read: give a path or sqlite:///PATH") from error
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise StoreError(f"{url} is not a SQLite file: give a path or sqlite:///PATH")
    return Path(str(url.database))
