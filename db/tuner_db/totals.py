"""Counts a study's trials, and stores the totals with the study so that a reader need not count them again.

The stored totals are only a cache. A trigger clears them when a trial changes, and a reader then counts for itself.
"""

import contextlib
import dataclasses
import functools
from typing import Any

import sqlalchemy as sa

from tuner_db.connection import Database
from tuner_db.errors import StoreError
from tuner_db.records import Config, Failure, Totals
from tuner_db.schema import StudyRow, TrialRow

_OUTCOMES = (
    sa.select(TrialRow.status, TrialRow.phase, TrialRow.message, TrialRow.id)
    .where(TrialRow.study_id == sa.bindparam("study"))
    .order_by(TrialRow.finished_at, TrialRow.id)
)
_CONFIG = sa.select(TrialRow.config).where(TrialRow.id == sa.bindparam("trial"))


def count(connection: sa.Connection, study_id: int) -> Totals:
    """Returns a study's totals, from its trials."""

    def config_of(trial_id: int) -> Config:
        return connection.execute(_CONFIG, {"trial": trial_id}).scalar_one()

    return Totals.of(connection.execute(_OUTCOMES, {"study": study_id}).all(), config_of)


def parse(stored: dict[str, Any]) -> Totals:
    """Returns the totals that `save` stored."""
    return Totals(stored["counts"], [Failure(**each) for each in stored["failures"]], stored["first_config"])


def save(connection: sa.Connection, study_id: int) -> None:
    """Counts a study's trials and stores the totals. It must run in a write transaction."""
    counted = dataclasses.asdict(count(connection, study_id))
    connection.execute(sa.update(StudyRow).filter_by(id=study_id).values(totals=counted))


def save_missing(database: Database) -> None:
    """Stores the totals of every study that has none, each in a transaction of its own."""
    if not database.has_totals:
        return
    missing = sa.select(StudyRow.id).where(StudyRow.totals.is_(None))
    # The results are already stored, so a failure here only leaves readers more to count.
    with contextlib.suppress(StoreError):
        for study_id in database.run(lambda connection: connection.scalars(missing).all(), write=False):
            database.run(functools.partial(save, study_id=study_id), write=True)
