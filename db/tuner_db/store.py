"""Reads and writes results. Every method is one transaction, which is safe to repeat if its connection drops."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Self

import sqlalchemy as sa

from tuner_db.engine import Database
from tuner_db.models import CompileFactRow, FinalRow, SetupRow, StudyRow, TrialRow
from tuner_db.records import Config, Final, Finalist, Outcome, Race, Screened, Screening, Setup, Study, Trial
from tuner_db.texts import canonical


class Store:
    def __init__(self, location: str, *, create: bool = False) -> None:
        self.database = Database(location, create=create)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()

    def begin_study(self, setup: Setup, key_rules: dict[str, Any], shape: dict[str, Any]) -> int:
        """Finds or adds the study, and makes its setup the current one for that kernel and device."""
        identity = _names(setup)

        def begin(connection: sa.Connection) -> int:
            # Later than every other search, even if the clock was set back.
            latest = connection.scalar(sa.select(sa.func.max(SetupRow.searched_at))) or 0.0
            news = {"key_rules": key_rules, "searched_at": max(time.time(), latest + 1e-3)}
            connection.execute(self._upsert(SetupRow, identity, news))
            setup_id = connection.scalar(sa.select(SetupRow.id).filter_by(**identity))
            studies = sa.select(StudyRow.id, StudyRow.shape).filter_by(setup_id=setup_id).order_by(StudyRow.id)
            # A study from before a key was added means that key's default.
            for study_id, stored in connection.execute(studies).all():
                if key_rules["defaults"] | stored == key_rules["defaults"] | shape:
                    return study_id
            added = sa.insert(StudyRow).values(setup_id=setup_id, key=self._key(shape), shape=shape)
            return connection.execute(added.returning(StudyRow.id)).scalar_one()

        return self.database.run(begin, write=True)

    def record(self, study_id: int, config: Config, outcome: Outcome, *, retried: bool = False) -> None:
        """Stores a trial. Unless it is a retry, it replaces only an `ok`, so no other search can hide a failure."""
        values = dataclasses.asdict(outcome) | {"config": config, "message": _storable(outcome.message)}
        identity = {"study_id": study_id, "key": self._key(config)}
        only_if = None if retried else TrialRow.status == "ok"

        def write(connection: sa.Connection) -> None:
            connection.execute(self._upsert(TrialRow, identity, values | {"finished_at": time.time()}, only_if))

        self.database.run(write, write=True)

    def add_facts(self, study_id: int, config: Config, facts: dict[str, Any]) -> None:
        """What has been learnt of a trial since it ended."""
        trial = (TrialRow.study_id == study_id) & (TrialRow.key == self._key(config))

        def add(connection: sa.Connection) -> None:
            known = connection.execute(sa.select(TrialRow.facts).where(trial)).scalar_one()
            connection.execute(sa.update(TrialRow).where(trial).values(facts=known | facts))

        self.database.run(add, write=True)

    def record_final(self, study_id: int, final: Final) -> None:
        values = dataclasses.asdict(final)
        values["default_config"] = values.pop("default")
        self._write(self._upsert(FinalRow, {"study_id": study_id}, values))

    def record_work(self, study_id: int, work: dict[str, float]) -> None:
        self._write(sa.update(StudyRow).filter_by(id=study_id).values(work=work))

    def record_race(self, study_id: int, race: Race) -> None:
        # A merge keeps the later of two races.
        stored = dataclasses.asdict(race) | {"finished_at": time.time()}
        self._write(sa.update(StudyRow).filter_by(id=study_id).values(race=stored))

    def record_ceilings(self, setup: Setup, ceilings: dict[str, float]) -> None:
        self._write(sa.update(SetupRow).filter_by(**_names(setup)).values(ceilings=ceilings))

    def record_screened(self, screening: Screening, screened: Screened) -> None:
        identity = _names(screening)
        identity |= {"shape_key": self._key(screening.shape), "config_key": self._key(screened.config)}
        values = dataclasses.asdict(screened) | {"shape": screening.shape, "error": _storable(screened.error)}
        self._write(self._upsert(CompileFactRow, identity, values))

    def screenings(
        self, kernel: str | None = None, target: str | None = None
    ) -> list[tuple[Screening, list[Screened]]]:
        """Oldest first."""
        wanted = {name: value for name, value in (("kernel", kernel), ("target", target)) if value is not None}
        query = sa.select(CompileFactRow).filter_by(**wanted).order_by(CompileFactRow.id)
        (rows,) = self._select(query)
        groups = defaultdict(list)
        for row in rows:
            groups[row.kernel, row.target, row.template, row.compiler, row.shape_key].append(row)
        return [(_record(Screening, group[0]), [_record(Screened, row) for row in group]) for group in groups.values()]

    def study(self, study_id: int) -> Study:
        return self._read(StudyRow.id == study_id)[0]

    def studies(self, kernel: str | None = None) -> list[Study]:
        """Sorted by kernel, device and shape, with the current before the stale."""
        found = self._read(sa.true() if kernel is None else SetupRow.kernel == kernel)
        return sorted(found, key=_order)

    def kernels(self) -> list[str]:
        (rows,) = self._select(sa.select(SetupRow.kernel).distinct())
        return sorted(row.kernel for row in rows)

    def _key(self, values: dict[str, Any]) -> str:
        return self.database.backend.key(canonical(values))

    def _upsert(
        self,
        table: type,
        identity: dict[str, Any],
        values: dict[str, Any],
        only_if: sa.ColumnElement[bool] | None = None,
    ) -> sa.Insert:
        insert = self.database.backend.insert(table).values(identity | values)
        return insert.on_conflict_do_update(index_elements=list(identity), set_=values, where=only_if)

    def _write(self, statement: sa.Executable) -> None:
        self.database.run(lambda connection: connection.execute(statement), write=True)

    def _select(self, *queries: sa.Executable) -> list[Sequence[Any]]:
        """From one snapshot. Rows are turned into records afterwards, because a reader of a file holds up writers."""
        return self.database.run(lambda connection: [connection.execute(each).all() for each in queries], write=False)

    def _read(self, wanted: sa.ColumnElement[bool]) -> list[Study]:
        ids = sa.select(StudyRow.id).join(SetupRow).where(wanted)
        setups, studies, trial_rows, final_rows = self._select(
            sa.select(SetupRow),
            sa.select(StudyRow).where(StudyRow.id.in_(ids)).order_by(StudyRow.id),
            sa.select(TrialRow).where(TrialRow.study_id.in_(ids)),
            sa.select(FinalRow).where(FinalRow.study_id.in_(ids)),
        )
        by_id = {setup.id: setup for setup in setups}
        current = {setup.id for setup in current_setups(setups)}
        trials = defaultdict(list)
        for row in sorted(trial_rows, key=lambda row: (row.finished_at, row.id)):
            trials[row.study_id].append(Trial(row.config, _record(Outcome, row), row.finished_at))
        finals = {
            row.study_id: Final(
                [Finalist(**each) for each in row.finalists], row.default_config, row.seen_until, row.reach
            )
            for row in final_rows
        }
        return [
            Study(
                id=row.id,
                setup=_record(Setup, by_id[row.setup_id]),
                shape=row.shape,
                key_rules=by_id[row.setup_id].key_rules,
                stale=row.setup_id not in current,
                trials=trials[row.id],
                final=finals.get(row.id),
                work=row.work,
                ceilings=by_id[row.setup_id].ceilings,
                race=row.race and _race(row.race),
            )
            for row in sorted(studies, key=lambda row: by_id[row.setup_id].searched_at)
        ]


def current_setups(rows: Iterable[sa.Row[Any]]) -> list[sa.Row[Any]]:
    """The setup last searched, for each kernel and device. The studies of all others are stale."""
    # Merged setups can tie, and ids depend on the order of the merges.
    ordered = sorted(rows, key=lambda row: (row.searched_at, dataclasses.astuple(_record(Setup, row))))
    return list({(row.kernel, row.device): row for row in ordered}.values())


def _names(record: Setup | Screening) -> dict[str, Any]:
    return {name: _storable(value) for name, value in vars(record).items() if isinstance(value, str)}


def _record(kind: Any, row: sa.Row[Any]) -> Any:
    return kind(*(getattr(row, name) for name in kind.__dataclass_fields__))


def _race(stored: dict[str, Any]) -> Race:
    return Race(Finalist(**stored["ours"]), {name: Finalist(**peer) for name, peer in stored["peers"].items()})


def _storable(message: str) -> str:
    return message.encode(errors="replace").decode().replace("\0", "")


def _order(study: Study) -> tuple[Any, ...]:
    shape = [(name, isinstance(value, str), value) for name, value in study.shape.items()]
    return study.setup.kernel, study.setup.device, shape, study.stale
