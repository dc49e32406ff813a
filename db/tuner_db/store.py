"""`Store`, which converts between records and database rows.

The tables keep their original names for some things: `finals` holds a `Rebenchmark`, `reach` its `coverage`, `race`
holds `PeerTimes`, and `facts` holds `KernelMetadata`.
"""

import dataclasses
import time
from collections import defaultdict
from typing import Any, Self

import sqlalchemy as sa

from tuner_db import totals
from tuner_db.connection import Database
from tuner_db.formatting import canonical
from tuner_db.reading import StudyReader, current_setups, parse_calls
from tuner_db.records import (
    Config,
    KernelMetadata,
    Outcome,
    PeerTimes,
    Rebenchmark,
    Screened,
    Screening,
    Setup,
    Study,
    StudySummary,
    Trial,
    TrialTime,
    Workload,
)
from tuner_db.schema import RebenchmarkRow, ScreenedRow, SetupRow, StudyRow, TrialRow, WorkloadRow

# The record fields whose columns have other names.
_COLUMNS = {"kernel_metadata": "facts", "default": "default_config", "coverage": "reach"}


class Store:
    """Reads and writes tuning results. Use it as a context manager.

    `location` is a SQLite path or a PostgreSQL URL. Each write is one transaction, and is idempotent, because it is
    retried if the connection drops. A read of many studies takes several transactions, so that writers can go between.
    """

    def __init__(self, location: str, *, create: bool = False) -> None:
        self.database = Database(location, create=create)
        self._reader, self._has_written = StudyReader(self.database), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if self._has_written and error is None:
                totals.save_missing(self.database)
        finally:
            self.database.close()

    def begin_study(self, setup: Setup, key_rules: dict[str, Any], shape: dict[str, Any]) -> int:
        """Returns the id of a shape's study, creating it if needed, and makes `setup` the current one.

        The studies of the same kernel and device under any other setup become stale.
        """
        identity = _text_fields(setup)

        def begin(connection: sa.Connection) -> int:
            # This search must sort after every other, even if the clock was set back.
            latest = connection.scalar(sa.select(sa.func.max(SetupRow.searched_at))) or 0.0
            values = {"key_rules": key_rules, "searched_at": max(time.time(), latest + 1e-3)}
            connection.execute(self._upsert(SetupRow, identity, values))
            setup_id = connection.scalar(sa.select(SetupRow.id).filter_by(**identity))
            studies = sa.select(StudyRow.id, StudyRow.shape).filter_by(setup_id=setup_id).order_by(StudyRow.id)
            # A shape that was stored before the template gained a key has that key's default value.
            for study_id, stored in connection.execute(studies).all():
                if key_rules["defaults"] | stored == key_rules["defaults"] | shape:
                    return study_id
            added = sa.insert(StudyRow).values(setup_id=setup_id, key=self._key(shape), shape=shape)
            return connection.execute(added.returning(StudyRow.id)).scalar_one()

        self._has_written = True
        return self.database.run(begin, write=True)

    def record(self, study_id: int, config: Config, outcome: Outcome, *, retried: bool = False) -> None:
        """Stores a trial. A stored failure is replaced only if `retried`, so a concurrent search cannot hide it."""
        values = _to_columns(outcome) | {"config": config, "message": _storable(outcome.message)}
        identity = {"study_id": study_id, "key": self._key(config)}
        only_if = None if retried else TrialRow.status == "ok"

        def write(connection: sa.Connection) -> None:
            connection.execute(self._upsert(TrialRow, identity, values | {"finished_at": time.time()}, only_if))

        self._has_written = True
        self.database.run(write, write=True)

    def add_metadata(self, study_id: int, config: Config, metadata: KernelMetadata) -> None:
        """Adds or replaces keys in a stored trial's kernel metadata."""
        trial = (TrialRow.study_id == study_id) & (TrialRow.key == self._key(config))

        def add(connection: sa.Connection) -> None:
            stored = connection.execute(sa.select(TrialRow.facts).where(trial)).scalar_one()
            connection.execute(sa.update(TrialRow).where(trial).values(facts={**stored, **metadata}))

        self.database.run(add, write=True)

    def correct_time(self, study_id: int, config: Config, us: float) -> None:
        """Replaces the time of a trial that is `ok`, and keeps the rest of it."""
        self._write(sa.update(TrialRow).filter_by(study_id=study_id, key=self._key(config), status="ok").values(us=us))

    def record_rebenchmark(self, study_id: int, rebenchmark: Rebenchmark) -> None:
        """Stores a study's re-benchmark, replacing any earlier one, and the totals of its trials."""

        def write(connection: sa.Connection) -> None:
            connection.execute(self._upsert(RebenchmarkRow, {"study_id": study_id}, _to_columns(rebenchmark)))
            if self.database.has_totals:
                totals.save(connection, study_id)

        self.database.run(write, write=True)

    def record_work(self, study_id: int, work: dict[str, float]) -> None:
        """Stores the "flops" and "bytes" of one call with the study's shape."""
        self._write(sa.update(StudyRow).filter_by(id=study_id).values(work=work))

    def record_peer_times(self, study_id: int, peer_times: PeerTimes) -> None:
        """Stores the times of the winner and its peers, replacing any earlier ones."""
        # The timestamp lets a merge keep the newer of two.
        stored = dataclasses.asdict(peer_times) | {"finished_at": time.time()}
        self._write(sa.update(StudyRow).filter_by(id=study_id).values(race=stored))

    def record_ceilings(self, setup: Setup, ceilings: dict[str, float]) -> None:
        """Stores the device's measured peak compute and bandwidth."""
        self._write(sa.update(SetupRow).filter_by(**_text_fields(setup)).values(ceilings=ceilings))

    def record_screened(self, screening: Screening, screened: Screened) -> None:
        """Stores one config's result in a screening, replacing any earlier one."""
        identity = _text_fields(screening)
        identity |= {"shape_key": self._key(screening.shape), "config_key": self._key(screened.config)}
        values = _to_columns(screened) | {"shape": screening.shape, "error": _storable(screened.error)}
        self._write(self._upsert(ScreenedRow, identity, values))

    def record_workload(self, workload: Workload) -> None:
        """Stores a workload, replacing any of the same kind, name and device.

        A database that this user could not migrate has no table for it, and is left without.
        """
        if self.database.has_workloads:
            identity = _text_fields(workload)
            values = identity | {"calls": list(map(vars, workload.calls)), "searched_at": time.time()}
            self._write(self._upsert(WorkloadRow, {"key": self._key(identity)}, values))

    def workloads(self, limit: int | None = None) -> list[Workload]:
        """Returns the workloads, or the latest `limit` of them, with the one searched last first."""
        if not self.database.has_workloads:
            return []
        query = sa.select(WorkloadRow).order_by(WorkloadRow.searched_at.desc(), WorkloadRow.key).limit(limit)
        rows = self.database.run(lambda connection: connection.execute(query).all(), write=False)
        return [Workload(row.kind, row.name, row.device, parse_calls(row.calls)) for row in rows]

    def screenings(
        self, kernel: str | None = None, target: str | None = None
    ) -> list[tuple[Screening, list[Screened]]]:
        """Returns the screenings with their results, oldest first, optionally for one kernel or target."""
        wanted = {name: value for name, value in (("kernel", kernel), ("target", target)) if value is not None}
        groups = defaultdict(list)
        for row in self.database.read_in_batches(sa.select(ScreenedRow).filter_by(**wanted), ScreenedRow.id):
            groups[row.kernel, row.target, row.template, row.compiler, row.shape_key].append(row)
        return [
            (_from_row(Screening, group[0]), [_from_row(Screened, row) for row in group]) for group in groups.values()
        ]

    def study(self, study_id: int) -> Study:
        """Returns one study, with its trials."""
        return self._reader.study(study_id)

    def studies(self, kernel: str | None = None) -> list[Study]:
        """Returns all studies, or one kernel's, with all their trials, in the order of `summaries`."""
        return sorted(map(self.study, self._reader.ids([] if kernel is None else [kernel])), key=_sort_key)

    def summary(self, study_id: int, *, counted: bool = True) -> StudySummary:
        """Returns one study, without its trials."""
        return self._reader.summaries([study_id], counted=counted)[0]

    def summaries(self, *kernels: str, counted: bool = True) -> list[StudySummary]:
        """Returns these kernels' studies, or all, sorted by kernel, device and shape, and then current before stale.

        Without `counted`, totals that are not stored are left as None, and no trial is read but the finalists'.
        """
        return sorted(self._reader.summaries(self._reader.ids(kernels), counted=counted), key=_sort_key)

    def trial(self, study_id: int, config: Config) -> Trial | None:
        """Returns one config's trial, or None if it has not been tried."""
        return self._reader.trial(study_id, config)

    def times(self, study_id: int) -> list[TrialTime]:
        """Returns the times of a study's correct trials, in the order in which they finished."""
        return self._reader.times(study_id)

    def current_study_ids(self, kernel: str, key: dict[str, Any]) -> list[int]:
        """Returns the ids of the non-stale studies with this lookup key, on any device, without reading trials."""
        setups = sa.select(SetupRow).filter_by(kernel=kernel)

        def find(connection: sa.Connection) -> list[int]:
            found = []
            for setup in current_setups(connection.execute(setups)):
                defaults = setup.key_rules["defaults"]
                # Prefilter in SQL on the key's text. Default values are skipped, since older rows may lack that key.
                texts = [canonical({name: value})[1:-1] for name, value in key.items() if defaults.get(name) != value]
                # PostgreSQL stores a hash in place of a long key, and such rows must pass the prefilter.
                hashed = ~StudyRow.key.startswith("{")
                prefilter = [StudyRow.key.contains(text, autoescape=True) | hashed for text in texts]
                query = sa.select(StudyRow.id, StudyRow.shape).where(StudyRow.setup_id == setup.id, *prefilter)
                found += [row.id for row in connection.execute(query) if key.items() <= (defaults | row.shape).items()]
            return found

        return self.database.run(find, write=False)

    def kernels(self) -> list[str]:
        """Returns the sorted names of the kernels that have been searched."""
        query = sa.select(SetupRow.kernel).distinct()
        return self.database.run(lambda connection: sorted(connection.scalars(query)), write=False)

    def revision(self) -> str:
        """Returns text that changes when a search begins a shape, or stores a new trial or a winner. It is quick."""
        newest = (SetupRow.searched_at, TrialRow.id, RebenchmarkRow.seen_until)
        columns: list[Any] = [*map(sa.func.max, newest), sa.func.count(RebenchmarkRow.study_id)]
        query = sa.select(*(sa.select(column).scalar_subquery() for column in columns))
        return self.database.run(lambda connection: "/".join(map(str, connection.execute(query).one())), write=False)

    def _key(self, values: dict[str, Any]) -> str:
        return self.database.dialect.index_key(canonical(values))

    def _upsert(
        self,
        table: type,
        identity: dict[str, Any],
        values: dict[str, Any],
        only_if: sa.ColumnElement[bool] | None = None,
    ) -> sa.Insert:
        insert = self.database.dialect.insert(table).values(identity | values)
        return insert.on_conflict_do_update(index_elements=list(identity), set_=values, where=only_if)

    def _write(self, statement: sa.Executable) -> None:
        self.database.run(lambda connection: connection.execute(statement), write=True)


def _text_fields(record: Setup | Screening | Workload) -> dict[str, Any]:
    return {name: _storable(value) for name, value in vars(record).items() if isinstance(value, str)}


def _to_columns(record: Outcome | Rebenchmark | Screened) -> dict[str, Any]:
    return {_COLUMNS.get(name, name): value for name, value in dataclasses.asdict(record).items()}


def _from_row(kind: Any, row: sa.Row[Any]) -> Any:
    return kind(*(getattr(row, _COLUMNS.get(name, name)) for name in kind.__dataclass_fields__))


def _storable(text: str) -> str:
    """Replaces lone surrogates and removes NULs, which a database would reject."""
    return text.encode(errors="replace").decode().replace("\0", "")


def _sort_key(study: StudySummary) -> tuple[Any, ...]:
    shape = [(name, isinstance(value, str), value) for name, value in study.shape.items()]
    return study.setup.kernel, study.setup.device, shape, study.stale
