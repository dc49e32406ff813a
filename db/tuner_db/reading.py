"""Reads studies, either as summaries, whose cost does not depend on the number of trials, or with all their trials.

A SQLite reader blocks writers until its transaction ends. So no transaction reads more than one study's trials or
one batch of summaries, and trials are decoded after it has ended.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from tuner_db import totals
from tuner_db.connection import Database
from tuner_db.formatting import canonical
from tuner_db.records import (
    Config,
    Finalist,
    Outcome,
    PeerTimes,
    Rebenchmark,
    Setup,
    ShapeCalls,
    Study,
    StudySummary,
    Totals,
    Trial,
    TrialTime,
)
from tuner_db.schema import RebenchmarkRow, SetupRow, StudyRow, TrialRow

_STUDIES_PER_TRANSACTION = 200
_CACHED_CONFIGS = 2**16

_SETUPS = sa.select(SetupRow)
_STUDIES = (
    sa.select(StudyRow.id, StudyRow.setup_id, StudyRow.shape, StudyRow.work, StudyRow.race, *RebenchmarkRow.__table__.c)
    .outerjoin_from(StudyRow, RebenchmarkRow)
    .where(StudyRow.id.in_(sa.bindparam("ids", expanding=True)))
)
_STUDIES_WITH_TOTALS = _STUDIES.add_columns(StudyRow.totals)
_CONFIG_TEXT, _METADATA_TEXT = sa.cast(TrialRow.config, sa.Text), sa.cast(TrialRow.facts, sa.Text)
_OUTCOME = [getattr(TrialRow, name) for name in Outcome.__dataclass_fields__ if name != "kernel_metadata"]
_TRIALS = (
    sa.select(_CONFIG_TEXT, _METADATA_TEXT, TrialRow.finished_at, *_OUTCOME)
    .where(TrialRow.study_id == sa.bindparam("study"))
    .order_by(TrialRow.finished_at, TrialRow.id)
)
_TIMES = _TRIALS.with_only_columns(_CONFIG_TEXT, _METADATA_TEXT, TrialRow.us).where(TrialRow.us != 0)


class StudyReader:
    """Builds `StudySummary` and `Study` records from a database's rows."""

    def __init__(self, database: Database) -> None:
        self._database, self._loads = database, database.dialect.loads
        # Shapes share most of their configs, so each is decoded once.
        self._knobs = functools.lru_cache(_CACHED_CONFIGS)(self._decode_knobs)
        self._host = functools.lru_cache(_CACHED_CONFIGS)(lambda text: tuple(self._loads(text).get("host", ())))

    def ids(self, kernels: Sequence[str]) -> list[int]:
        """Returns the ids of these kernels' studies, or of all if none is named. The setup searched last comes last."""
        query = sa.select(StudyRow.id).join(SetupRow).order_by(SetupRow.searched_at, StudyRow.id)
        query = query.where(SetupRow.kernel.in_(kernels)) if kernels else query
        return self._database.run(lambda connection: list(connection.scalars(query)), write=False)

    def summaries(self, ids: Sequence[int], *, counted: bool) -> list[StudySummary]:
        """Returns the summaries of these studies. Without `counted`, their `totals` may be None."""
        found: list[StudySummary] = []
        # Read once, so that a search which starts meanwhile cannot make two setups of one device look current.
        setups = self._database.run(_setups, write=False)
        for start in range(0, len(ids), _STUDIES_PER_TRANSACTION):
            read = functools.partial(self._summaries, ids=ids[start : start + _STUDIES_PER_TRANSACTION], setups=setups)
            found += self._database.run(read, write=False)
        return [self._counted(each) if counted and each.totals is None else each for each in found]

    def study(self, study_id: int) -> Study:
        """Returns one study, with its trials."""

        def read(connection: sa.Connection) -> tuple[dict[str, Any], Sequence[Any]]:
            row = connection.execute(_STUDIES, {"ids": [study_id]}).one()
            return _fields(row, _setups(connection)), connection.execute(_TRIALS, {"study": study_id}).all()

        fields, rows = self._database.run(read, write=False)
        trials = list(map(self._trial, rows))
        outcomes = [(t.outcome.status, t.outcome.phase, t.outcome.message, t.config) for t in trials]
        return Study(**fields, known_trials=trials, totals=Totals.of(outcomes, lambda config: config))

    def trial(self, study_id: int, config: Config) -> Trial | None:
        """Returns one config's trial, or None if it has not been tried."""
        found = self._database.run(lambda connection: self._trials(connection, study_id, [config]), write=False)
        return next(iter(found), None)

    def times(self, study_id: int) -> list[TrialTime]:
        """Returns the times of a study's correct trials, in the order in which they finished."""
        rows: Sequence[Any] = self._database.run(
            lambda connection: connection.execute(_TIMES, {"study": study_id}).all(), write=False
        )
        return [TrialTime(*self._knobs(config, self._host(metadata)), us) for config, metadata, us in rows]

    def _summaries(
        self, connection: sa.Connection, ids: Sequence[int], setups: dict[int, dict[str, Any]]
    ) -> list[StudySummary]:
        has_totals, found = self._database.has_totals, {}
        for row in connection.execute(_STUDIES_WITH_TOTALS if has_totals else _STUDIES, {"ids": ids}).all():
            trials = self._trials(connection, row.id, [each["config"] for each in row.finalists or ()])
            stored = totals.parse(row.totals) if has_totals and row.totals else None
            found[row.id] = StudySummary(**_fields(row, setups), known_trials=trials, totals=stored)
        return [found[study_id] for study_id in ids]

    def _counted(self, summary: StudySummary) -> StudySummary:
        counted = self._database.run(lambda connection: totals.count(connection, summary.id), write=False)
        return dataclasses.replace(summary, totals=counted)

    def _trials(self, connection: sa.Connection, study_id: int, configs: Sequence[Config]) -> list[Trial]:
        if not configs:
            return []
        keys = {f"key{n}": self._database.dialect.index_key(canonical(config)) for n, config in enumerate(configs)}
        rows = connection.execute(_trials_by_key(len(keys)), keys | {"study": study_id}).all()
        return list(map(self._trial, rows))

    def _trial(self, row: Sequence[Any]) -> Trial:
        config, metadata, finished_at, *outcome = row
        outcome.append(self._loads(metadata))
        return Trial(self._loads(config), Outcome(*outcome), finished_at)

    def _decode_knobs(self, text: str, host: tuple[str, ...]) -> tuple[Config, str]:
        config = self._loads(text)
        return config, canonical({name: value for name, value in config.items() if name not in host})


@functools.cache
def _trials_by_key(count: int) -> sa.Executable:
    # Given IN, PostgreSQL may read all the study's trials and filter them.
    return sa.union_all(*(_TRIALS.where(TrialRow.key == sa.bindparam(f"key{n}")).order_by(None) for n in range(count)))


def current_setups(rows: Iterable[sa.Row[Any]]) -> list[sa.Row[Any]]:
    """Returns the most recently searched setup of each kernel and device."""
    # Ties are broken by content and not by id, because ids depend on the order in which databases were merged.
    ordered = sorted(rows, key=lambda row: (row.searched_at, _setup_values(row)))
    return list({(row.kernel, row.device): row for row in ordered}.values())


def _setup_values(row: sa.Row[Any]) -> list[str]:
    return [getattr(row, name) for name in Setup.__dataclass_fields__]


def _setups(connection: sa.Connection) -> dict[int, dict[str, Any]]:
    """Returns the fields that each setup gives its studies, by its id."""
    rows = connection.execute(_SETUPS).all()
    current = {row.id for row in current_setups(rows)}
    return {
        row.id: {
            "setup": Setup(*_setup_values(row)),
            "key_rules": row.key_rules,
            "stale": row.id not in current,
            "ceilings": row.ceilings,
        }
        for row in rows
    }


def _fields(row: sa.Row[Any], setups: dict[int, dict[str, Any]]) -> dict[str, Any]:
    """Returns the fields of a study that do not come from its trials."""
    rebenchmark = None
    if row.finalists is not None:
        rebenchmark = Rebenchmark(parse_finalists(row.finalists), row.default_config, row.seen_until, row.reach)
    own = {"id": row.id, "shape": row.shape, "work": row.work, "rebenchmark": rebenchmark}
    return setups[row.setup_id] | own | {"peer_times": parse_peer_times(row.race)}


def parse_finalists(stored: list[dict[str, Any]]) -> list[Finalist]:
    """Returns the records in a `finalists` column."""
    return [Finalist(**each) for each in stored]


def parse_calls(stored: list[dict[str, Any]]) -> list[ShapeCalls]:
    """Returns the records in a `calls` column."""
    return [ShapeCalls(**each) for each in stored]


def parse_peer_times(stored: dict[str, Any] | None) -> PeerTimes | None:
    """Returns the record in a `race` column, if it has one."""
    if not stored:
        return None
    return PeerTimes(Finalist(**stored["ours"]), {name: Finalist(**peer) for name, peer in stored["peers"].items()})
