import itertools

import pytest

from tests.db.postgres import postgres  # noqa: F401

DIALECTS = ["sqlite", pytest.param("postgres", marks=pytest.mark.service)]


def _maker(request, folder):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database
    numbers = itertools.count()
    return lambda: str(folder / f"a 100% odd?{request.fixturename} {next(numbers)}.db")


@pytest.fixture(params=DIALECTS)
def new_db(request, tmp_path):
    """Gives the location of an unused database each time it is called."""
    return _maker(request, tmp_path)


@pytest.fixture(params=DIALECTS)
def new_source(request, tmp_path):
    """Like `new_db`, but chosen independently, so that a test runs on every pair of SQLite and PostgreSQL."""
    return _maker(request, tmp_path)


@pytest.fixture
def db(new_db):
    return new_db()
