"""All that differs between kinds of database."""

from typing import TYPE_CHECKING, Protocol

import sqlalchemy as sa

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql, sqlite

LOCK_WAIT_S = 120


class Backend(Protocol):
    name: str  # for messages
    engine: sa.Engine

    def connect(self) -> sa.Connection: ...

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        """A reader sees one snapshot. A writer excludes other writers, and sees all that they committed."""

    def tables(self, connection: sa.Connection) -> list[str]:
        """Empty only if the database is free for the tuner to take."""

    def insert(self, table: type) -> "sqlite.Insert | postgresql.Insert": ...

    def key(self, text: str) -> str:
        """What stands for the text in a unique index."""
