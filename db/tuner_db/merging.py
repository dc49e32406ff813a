"""`tuner db merge`: copies other databases' results into one. `merge_rules` settles the rows that both have."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import sqlalchemy as sa

from tuner_db import merge_rules, reading, totals
from tuner_db.connection import Database
from tuner_db.dialects import Dialect
from tuner_db.errors import damaged
from tuner_db.formatting import canonical
from tuner_db.merge_rules import Row
from tuner_db.records import STATUSES, Setup
from tuner_db.schema import Base

# The tables that are merged, and what the summary calls their rows.
_TABLES = {
    "setups": "setup(s)",
    "studies": "shape(s)",
    "trials": "trial(s)",
    "finals": "re-benchmark(s)",
    "compile_facts": "screened config(s)",
    "workloads": "workload(s)",
}
# These columns are not copied, because each database has its own ids and its own index keys.
_LOCAL_COLUMNS = {"id", "setup_id", "study_id", "key", "shape_key", "config_key"}
_LIST_COLUMNS = {"finalists", "calls"}

_Rows = dict[str, list[Row]]  # by table


@dataclass(frozen=True)
class MergeCounts:
    """How many rows a merge added and changed, by table."""

    added: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)

    @property
    def summary(self) -> str:
        """The counts as text: `added 2 shape(s), 30 trial(s); changed 1 setup(s)`."""
        parts = []
        for verb, counts in (("added", self.added), ("changed", self.changed)):
            if items := [f"{counts[name]} {noun}" for name, noun in _TABLES.items() if counts[name]]:
                parts.append(f"{verb} {', '.join(items)}")
        return "; ".join(parts) or "nothing new"


def merge(location: str, others: Sequence[str]) -> MergeCounts:
    """Merges the results of `others` into the database at `location`, in one transaction.

    The others are never written to. They are read first, so that an unreadable one leaves the target untouched.
    """
    sources = []
    for other in others:
        with contextlib.closing(Database(other, create=False, migrate=False)) as source:
            sources.append(_read(source))
    with contextlib.closing(Database(location, create=True)) as target:
        counts = target.run(lambda connection: _Merger(connection, target.dialect).run(sources), write=True)
        totals.save_missing(target)
        return counts


def _read(source: Database) -> _Rows:
    """Reads all rows. Tables and columns that an older schema lacks read as empty, as they would after migrating."""

    def columns_present(connection: sa.Connection) -> dict[str, set[str]]:
        schema = sa.inspect(connection)
        return {name: {each["name"] for each in schema.get_columns(name)} for name in filter(schema.has_table, _TABLES)}

    present, found = source.run(columns_present, write=False), {name: list[Row]() for name in _TABLES}
    # A search may write between the batches. Each table is read before those it refers to, so nothing is missing there.
    for name in reversed(present):
        columns, (key,) = _columns(name), Base.metadata.tables[name].primary_key
        query = sa.select(*(column for column in columns if column.name in present[name]))
        blank = dict.fromkeys(column.name for column in columns)
        found[name] = [blank | row._asdict() for row in source.read_in_batches(query, key)]
    if fault := next(_faults(found), None):
        raise damaged(source.dialect.name, fault)
    return found


def _faults(rows: _Rows) -> Iterator[str]:
    """Describes the damage that SQLite does not notice, and that a merge must not copy into a sound database."""
    for name in _TABLES:
        for column in _columns(name):
            values = [row[column.name] for row in rows[name]]
            kinds = {list if column.name in _LIST_COLUMNS else dict if _is_json(column) else column.type.python_type}
            if set(map(type, values)) - kinds - ({type(None)} if column.nullable else set()):
                yield f"{column} holds a value of another type"
            for reference in column.foreign_keys:
                if set(values) - {row["id"] for row in rows[reference.column.table.name]}:
                    yield f"{column} refers to a missing row"
    if any(row["status"] not in STATUSES for row in rows["trials"]):
        yield "a trial has an unknown status"
    if any(not {"defaults", "same_as"} <= row["key_rules"].keys() for row in rows["setups"]):
        yield "a setup does not describe its shape keys"
    try:
        for row in rows["finals"]:
            reading.parse_finalists(row["finalists"])
        for row in rows["studies"]:
            reading.parse_peer_times(row["race"])
    except (AttributeError, KeyError, TypeError):
        yield "a stored time lacks a field"
    try:
        for row in rows["workloads"]:
            reading.parse_calls(row["calls"])
    except TypeError:
        yield "a call count lacks a field"


def _is_json(column: sa.Column[Any]) -> bool:
    return isinstance(column.type, sa.JSON)


def _columns(name: str) -> list[sa.Column[Any]]:
    """Returns a table's columns, except for the totals, which each database counts from its own trials."""
    return [column for column in Base.metadata.tables[name].c if column.name != "totals"]


class _Merger:
    """Writes the source rows into the target, table by table, within one transaction."""

    def __init__(self, connection: sa.Connection, dialect: Dialect) -> None:
        self._connection, self._dialect, self._counts = connection, dialect, MergeCounts()

    def run(self, sources: list[_Rows]) -> MergeCounts:
        """Merges every source, and returns how many rows were added and changed."""
        # All setups go first, because the newest key defaults decide which shapes count as equal.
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
            self._merge_rows("finals", finals, ["study_id"], merge_rules.rebenchmark)
            self._screened(source["compile_facts"])
            self._workloads(source["workloads"])
        return self._counts

    def _setups(self, rows: list[Row]) -> None:
        self._merge_rows("setups", rows, [each.name for each in fields(Setup)], merge_rules.setup)

    def _studies(self, rows: list[Row], setups: dict[int, Row]) -> dict[int, int]:
        """Merges one source's studies, and returns the target's study id for each of the source's."""
        defaults = {setup["id"]: setup["key_rules"]["defaults"] for setup in setups.values()}

        def full_shape(row: Row) -> tuple[int, str]:
            return row["setup_id"], canonical(defaults.get(row["setup_id"], {}) | row["shape"])

        stored = self._select("studies")
        # If two stored studies have the same full shape, use the older, as `Store.begin_study` does.
        known = {full_shape(row): row for row in reversed(stored)}
        keys = {(row["setup_id"], row["key"]): row for row in stored}
        ids: dict[int, int] = {}
        for row in rows:
            new: Row = row | {"setup_id": setups[row["setup_id"]]["id"], "key": self._key(row["shape"])}
            if old := keys.get((new["setup_id"], new["key"])) or known.get(full_shape(new)):
                merged = merge_rules.study(old, new)
                new = old | merged | {"key": self._key(merged["shape"])}
                self._update("studies", old, new)
            else:
                (new["id"],) = self._insert("studies", [new])
            known[full_shape(new)] = keys[new["setup_id"], new["key"]] = new
            ids[row["id"]] = new["id"]
        return ids

    def _trials(self, study_id: int, rows: list[Row]) -> None:
        rows = [row | {"study_id": study_id, "key": self._key(row["config"])} for row in rows]
        self._merge_rows("trials", rows, ["key"], merge_rules.trial, study_id=study_id)

    def _screened(self, rows: list[Row]) -> None:
        rows = [row | {"shape_key": self._key(row["shape"]), "config_key": self._key(row["config"])} for row in rows]
        identity = ["kernel", "template", "target", "compiler", "shape_key", "config_key"]
        self._merge_rows("compile_facts", rows, identity, merge_rules.screened)

    def _workloads(self, rows: list[Row]) -> None:
        rows = [row | {"key": self._key({name: row[name] for name in ("kind", "name", "device")})} for row in rows]
        self._merge_rows("workloads", rows, ["key"], merge_rules.workload)

    def _merge_rows(
        self, name: str, rows: Iterable[Row], identity: list[str], rule: Callable[[Row, Row], Row], **within: Any
    ) -> None:
        """Inserts rows. A row whose `identity` columns match a stored one is combined with it by `rule`."""
        stored = {tuple(map(row.get, identity)): row for row in self._select(name, **within)}
        merged: dict[tuple[Any, ...], Row] = {}
        for row in rows:
            key = tuple(map(row.get, identity))
            old = merged.get(key) or stored.get(key)
            merged[key] = old | rule(_content(old), _content(row)) if old else row
        for key in merged.keys() & stored.keys():
            self._update(name, stored[key], merged[key])
        self._insert(name, [row for key, row in merged.items() if key not in stored])

    def _key(self, values: Row) -> str:
        return self._dialect.index_key(canonical(values))

    def _select(self, name: str, **wanted: Any) -> list[Row]:
        table = Base.metadata.tables[name]
        query = sa.select(*_columns(name)).filter_by(**wanted).order_by(*table.primary_key)
        return [dict(row) for row in self._connection.execute(query).mappings()]

    def _insert(self, name: str, rows: list[Row]) -> Sequence[int]:
        """Inserts rows, and returns their new ids in any order."""
        if not rows:
            return []
        table = Base.metadata.tables[name]
        self._counts.added[name] += len(rows)
        values = [{column: value for column, value in row.items() if column != "id"} for row in rows]
        return self._connection.execute(sa.insert(table).returning(*table.primary_key), values).scalars().all()

    def _update(self, name: str, old: Row, new: Row) -> None:
        if changes := {
            column: value
            for column, value in new.items()
            if merge_rules.as_json(value) != merge_rules.as_json(old[column])
        }:
            table = Base.metadata.tables[name]
            self._counts.changed[name] += 1
            row = {column.name: old[column.name] for column in table.primary_key}
            self._connection.execute(sa.update(table).filter_by(**row).values(changes))


def _setup(row: Row) -> Setup:
    return Setup(*(row[each.name] for each in fields(Setup)))


def _content(row: Row) -> Row:
    return {column: value for column, value in row.items() if column not in _LOCAL_COLUMNS}
