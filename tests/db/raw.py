"""Helpers that read and alter a database with raw SQL, bypassing `Store`."""

import contextlib
from pathlib import Path

import sqlalchemy as sa

from tuner_db.connection import VERSION_TABLE
from tuner_db.schema import Base


@contextlib.contextmanager
def connect(db):
    url = db.replace("://", "+psycopg://") if "://" in str(db) else sa.URL.create("sqlite", database=str(db))
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        yield connection


def sql(db, *statements):
    with connect(db) as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def contents(db):
    """Returns a snapshot that differs after any write, even one of the same values."""
    if "://" not in db:
        return Path(db).read_bytes()
    with connect(db) as connection:
        tables = sorted(sa.inspect(connection).get_table_names())
        return {name: connection.exec_driver_sql(f"SELECT xmin::text, t::text FROM {name} t").all() for name in tables}


def to_released_schema(db):
    triggers = [f"DROP TRIGGER clear_totals_on_{event}" for event in ("insert", "update", "delete")]
    sql(
        db,
        *(["DROP FUNCTION clear_totals CASCADE"] if "://" in str(db) else triggers),
        "DROP TABLE workloads",
        "ALTER TABLE studies DROP COLUMN totals",
        f"UPDATE {VERSION_TABLE} SET version_num = '0005'",
    )


def to_first_schema(db):
    to_released_schema(db)
    later = Base.metadata.tables.keys() - {"setups", "studies", "trials", "finals"}
    added = (("finals", "reach"), ("setups", "ceilings"), ("studies", "work"), ("studies", "race"))
    sql(
        db,
        *(f"DROP TABLE IF EXISTS {table}" for table in later),
        *(f"ALTER TABLE {table} DROP COLUMN {column}" for table, column in added),
        f"UPDATE {VERSION_TABLE} SET version_num = '0001'",
    )
