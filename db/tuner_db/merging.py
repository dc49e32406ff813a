"""Joins other databases' results into one."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import sqlalchemy as sa

from tuner_db import joins
from tuner_db.backend import Backend
from tuner_db.engine import Database
from tuner_db.joins import Row
from tuner_db.models import Base
from tuner_db.records import Setup
from tuner_db.texts import canonical

_TABLES = {
    "setups": "setup(s)",
    "studies": "shape(s)",
    "trials": "trial(s)",
    "finals": "final(s)",
    "compile_facts": "compile fact(s)",
}
# Each database has its own ids, and its own way to spell a key.
_LOCAL = {"id", "setup_id", "study_id", "key", "shape_key", "config_key"}

_Rows = dict[str, list[Row]]  # by table


@dataclass(frozen=True)
class Merged:
    """Counts of rows, by table."""

    added: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)

    @property
    def summary(self) -> str:
        parts = []
        for verb, counts in (("added", self.added), ("changed", self.changed)):
            if told := [f"{counts[name]} {noun}" for name, noun in _TABLES.items() if counts[name]]:
                parts.append(f"{verb} {', '.join(told)}")
        return "; ".join(parts) or "nothing new"


def merge(location: str, others: Sequence[str]) -> Merged:
    """All or nothing. The others are only read, and are read first, so that a bad one leaves no trace."""
    sources = []
    for other in others:
        with contextlib.closing(Database(other, create=False, migrate=False)) as source:
            sources.append(source.run(_read, write=False))
    with contextlib.closing(Database(location, create=True)) as target:
        return target.run(lambda connection: _Merge(connection, target.backend).of(sources), write=True)


def _read(connection: sa.Connection) -> _Rows:
    """An older schema lacks tables and columns. They read as empty, as they would once migrated."""
    schema, found = sa.inspect(connection), {name: list[Row]() for name in _TABLES}
    for name in filter(schema.has_table, _TABLES):
        table = Base.metadata.tables[name]
        present = {column["name"] for column in schema.get_columns(name)}
        query = sa.select(*(column for column in table.c if column.name in present)).order_by(*table.primary_key)
        blank = dict.fromkeys(table.c.keys())
        found[name] = [blank | dict(row) for row in connection.execute(query).mappings()]
    return found


class _Merge:
    def __init__(self, connection: sa.Connection, backend: Backend) -> None:
        self._connection, self._backend, self._merged = connection, backend, Merged()

    def of(self, sources: list[_Rows]) -> Merged:
        # Every setup comes first, because the latest one's rules say which shapes are the same.
        for source in sources:
            self._setups(source["setups"])
        setups = {_setup(row): row for row in self._select("setups")}
        for source in sources:
            study_ids = self._studies(source["studies"], {row["id"]: setups[_setup(row)] for row in source["setups"]})
            trials = defaultdict(list)
            for row in source["trials"]:
                trials[study_ids[row["study_id"]]].append(row)
            for study_id, rows in trials.items():
                self._trials(study_id, rows)
            finals = [row | {"study_id": study_ids[row["study_id"]]} for row in source["finals"]]
            self._join("finals", finals, ["study_id"], joins.final)
            self._compile_facts(source["compile_facts"])
        return self._merged

    def _setups(self, rows: list[Row]) -> None:
        self._join("setups", rows, [each.name for each in fields(Setup)], joins.setup)

    def _studies(self, rows: list[Row], setups: dict[int, Row]) -> dict[int, int]:
        """The target's id for each of the source's."""
        defaults = {setup["id"]: setup["key_rules"]["defaults"] for setup in setups.values()}

        def meaning(row: Row) -> tuple[int, str]:
            return row["setup_id"], canonical(defaults.get(row["setup_id"], {}) | row["shape"])

        stored = self._select("studies")
        # Of two that mean the same, a search goes on with the older.
        known = {meaning(row): row for row in reversed(stored)}
        keys = {(row["setup_id"], row["key"]): row for row in stored}
        ids: dict[int, int] = {}
        for row in rows:
            new: Row = row | {"setup_id": setups[row["setup_id"]]["id"], "key": self._key(row["shape"])}
            if old := keys.get((new["setup_id"], new["key"])) or known.get(meaning(new)):
                joined = joins.study(old, new)
                new = old | joined | {"key": self._key(joined["shape"])}
                self._update("studies", old, new)
            else:
                (new["id"],) = self._insert("studies", [new])
            known[meaning(new)] = keys[new["setup_id"], new["key"]] = new
            ids[row["id"]] = new["id"]
        return ids

    def _trials(self, study_id: int, rows: list[Row]) -> None:
        rows = [row | {"study_id": study_id, "key": self._key(row["config"])} for row in rows]
        self._join("trials", rows, ["key"], joins.trial, study_id=study_id)

    def _compile_facts(self, rows: list[Row]) -> None:
        rows = [row | {"shape_key": self._key(row["shape"]), "config_key": self._key(row["config"])} for row in rows]
        identity = ["kernel", "template", "target", "compiler", "shape_key", "config_key"]
        self._join("compile_facts", rows, identity, joins.compile_fact)

    def _join(
        self, name: str, rows: Iterable[Row], identity: list[str], rule: Callable[[Row, Row], Row], **within: Any
    ) -> None:
        stored = {tuple(map(row.get, identity)): row for row in self._select(name, **within)}
        joined: dict[tuple[Any, ...], Row] = {}
        for row in rows:
            key = tuple(map(row.get, identity))
            old = joined.get(key) or stored.get(key)
            joined[key] = old | rule(_content(old), _content(row)) if old else row
        for key in joined.keys() & stored.keys():
            self._update(name, stored[key], joined[key])
        self._insert(name, [row for key, row in joined.items() if key not in stored])

    def _key(self, values: Row) -> str:
        return self._backend.key(canonical(values))

    def _select(self, name: str, **wanted: Any) -> list[Row]:
        table = Base.metadata.tables[name]
        query = sa.select(table).filter_by(**wanted).order_by(*table.primary_key)
        return [dict(row) for row in self._connection.execute(query).mappings()]

    def _insert(self, name: str, rows: list[Row]) -> Sequence[int]:
        """The new ids, in any order."""
        if not rows:
            return []
        table = Base.metadata.tables[name]
        self._merged.added[name] += len(rows)
        values = [{column: value for column, value in row.items() if column != "id"} for row in rows]
        return self._connection.execute(sa.insert(table).returning(*table.primary_key), values).scalars().all()

    def _update(self, name: str, old: Row, new: Row) -> None:
        if news := {column: value for column, value in new.items() if joins.text(value) != joins.text(old[column])}:
            table = Base.metadata.tables[name]
            self._merged.changed[name] += 1
            row = {column.name: old[column.name] for column in table.primary_key}
            self._connection.execute(sa.update(table).filter_by(**row).values(news))


def _setup(row: Row) -> Setup:
    return Setup(*(row[each.name] for each in fields(Setup)))


def _content(row: Row) -> Row:
    return {column: value for column, value in row.items() if column not in _LOCAL}
