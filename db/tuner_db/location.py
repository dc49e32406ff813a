"""Parses the `--db` value, a SQLite path or a database URL, and hides passwords in messages."""

import os
import re
from pathlib import Path

import sqlalchemy as sa

from tuner_db.errors import StoreError

_POSTGRES = re.compile(r"postgres(ql)?(\+psycopg)?://", re.IGNORECASE)
_HOST = r"(\[[\w:.%]*\]|[^:@/?,\[]*)(:\d*)?"
# Strict, because a stray @, / or ? could make part of the password look like the host or the database.
_URL = re.compile(
    rf"(?P<scheme>[\w+]+://)((?P<user>[^:@/?]*)(:[^@/?]*)?@)?(?P<place>{_HOST}(,{_HOST})*(/[^@?]*)?)(\?[^@]*)?"
)
# Matches a mistyped URL or libpq's key=value notation. Treated as a path, it would be printed with its password.
_NOT_A_PATH = re.compile(r"://|^postgres(ql)?:|(^|\s)password\s*=", re.IGNORECASE)


def redact_url(location: str) -> str:
    """Returns a location that is safe to print. A URL loses its password and its options, which can hold one too."""
    if not _NOT_A_PATH.search(location):
        return location
    if not (url := _URL.fullmatch(location)):
        return "the database URL"
    return url["scheme"] + (f"{url['user']}@" if url["user"] else "") + url["place"]


def postgres_url(location: str) -> str | None:
    """Returns the location as a libpq URL, or None if it is not a PostgreSQL URL."""
    if not (scheme := _POSTGRES.match(location)):
        return None
    if not _URL.fullmatch(location):
        raise invalid_url()
    return f"postgresql://{location[scheme.end() :]}"


def sqlite_path(location: str) -> Path:
    """Returns the file that a path or a `sqlite:///` URL names."""
    if not _NOT_A_PATH.search(location):
        return Path(os.path.expanduser(location))
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        raise invalid_url() from None
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise StoreError(
            f"{redact_url(location)} is not a SQLite file or a PostgreSQL database: give a path or postgresql://HOST/NAME"
        )
    return Path(str(url.database))


def invalid_url() -> StoreError:
    """Returns the error for a malformed URL. It does not quote the URL, which may hold a password."""
    return StoreError(
        "the database URL cannot be read: give a path, sqlite:///PATH or postgresql://USER:PASSWORD@HOST:PORT/NAME, "
        "with any @, /, ?, % or space in a value percent-encoded"
    )
