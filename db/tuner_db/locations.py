"""What `--db` may name, and how to speak of it without its password."""

import re
from pathlib import Path

import sqlalchemy as sa

from tuner_db.errors import StoreError

_POSTGRES = re.compile(r"postgres(ql)?(\+psycopg)?://", re.IGNORECASE)
_HOST = r"(\[[\w:.%]*\]|[^:@/?,\[]*)(:\d*)?"
# Strict, because a stray @, / or ? would make a piece of the password pass for the host or the database.
_URL = re.compile(
    rf"(?P<scheme>[\w+]+://)((?P<user>[^:@/?]*)(:[^@/?]*)?@)?(?P<place>{_HOST}(,{_HOST})*(/[^@?]*)?)(\?[^@]*)?"
)
# A mistyped URL, or libpq's other notation. Taken for a path, it would be printed whole.
_NOT_A_PATH = re.compile(r"://|^postgres(ql)?:|(^|\s)password\s*=", re.IGNORECASE)


def shown(location: str) -> str:
    """The location as messages may give it. A URL loses its password, and its options, which can hold one."""
    if not _NOT_A_PATH.search(location):
        return location
    if not (url := _URL.fullmatch(location)):
        return "the database URL"
    return url["scheme"] + (f"{url['user']}@" if url["user"] else "") + url["place"]


def postgres_url(location: str) -> str | None:
    """The URL as libpq takes it, or None if it is not PostgreSQL's."""
    if not (scheme := _POSTGRES.match(location)):
        return None
    if not _URL.fullmatch(location):
        raise unreadable()
    return f"postgresql://{location[scheme.end() :]}"


def path_of(location: str) -> Path:
    if not _NOT_A_PATH.search(location):
        return Path(location).expanduser()
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        raise unreadable() from None
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise StoreError(
            f"{shown(location)} is not a SQLite file or a PostgreSQL database: give a path or postgresql://HOST/NAME"
        )
    return Path(str(url.database))


def unreadable() -> StoreError:
    return StoreError(
        "the database URL cannot be read: give a path, sqlite:///PATH or postgresql://USER:PASSWORD@HOST:PORT/NAME, "
        "with any @, /, ?, % or space in a value percent-encoded"
    )
