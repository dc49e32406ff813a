"""The service's queue. Each change is one conditional statement, so servers that share it need no other lock.

A change is repeated if its connection drops. If it had been committed, the repeat answers as if another had made it.
"""

import time
from dataclasses import dataclass, fields
from typing import Any, Literal

import sqlalchemy as sa

from tuner_db.engine import Database
from tuner_db.models import JobRow

State = Literal["queued", "running", "done", "failed", "cancelled"]
OPEN = ("queued", "running")


class QueueFull(Exception):
    pass


@dataclass(frozen=True)
class Heading:
    """A job less its large parts."""

    id: int
    state: State
    device: str  # the model that it is for
    kernels: list[str]
    turn: int  # how often a server has taken it
    beats: int  # rises for as long as its holder lives
    submitted_at: float
    started_at: float | None
    ended_at: float | None


@dataclass(frozen=True)
class Job(Heading):
    request: dict[str, Any]
    spent_s: float
    news: dict[str, Any]  # what it has told so far
    ending: dict[str, Any]


class Jobs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, key: str, device: str, kernels: list[str], request: dict[str, Any], most: int) -> tuple[Job, bool]:
        """The open job with this key, and whether it is new. At most `most` jobs are open."""
        values = {"key": key, "open_key": key, "device": device, "kernels": kernels, "request": request}

        def add(connection: sa.Connection) -> tuple[Job, bool]:
            if row := connection.execute(_select(Job).where(JobRow.open_key == key)).first():
                return Job(**row._asdict()), False
            if connection.execute(sa.select(sa.func.count()).where(JobRow.state.in_(OPEN))).scalar_one() >= most:
                raise QueueFull
            fresh = {"state": "queued", "turn": 0, "beats": 0, "spent_s": 0.0, "news": {}, "ending": {}}
            added = sa.insert(JobRow).values(values | fresh | {"submitted_at": time.time()})
            return Job(**connection.execute(added.returning(*_columns(Job))).one()._asdict()), True

        return self._database.run(add, write=True)

    def get(self, job_id: int) -> Job | None:
        return next(iter(self._read(Job, _select(Job).where(JobRow.id == job_id))), None)

    def latest(self, key: str) -> Job | None:
        query = _select(Job).where(JobRow.key == key).order_by(JobRow.id.desc()).limit(1)
        return next(iter(self._read(Job, query)), None)

    def newest(self, limit: int, state: State | None = None, before: int | None = None) -> list[Heading]:
        query = _select(Heading).order_by(JobRow.id.desc()).limit(limit)
        query = query.where(JobRow.state == state) if state else query
        return self._read(Heading, query.where(JobRow.id < before) if before else query)

    def open(self) -> list[Heading]:
        """Oldest first."""
        return self._read(Heading, _select(Heading).where(JobRow.state.in_(OPEN)).order_by(JobRow.id))

    def take(self, seen: Heading) -> Job | None:
        """Starts a new turn, unless anything has happened to the job since it was seen."""
        same = sa.update(JobRow).filter_by(id=seen.id, state=seen.state, turn=seen.turn, beats=seen.beats)
        taken = same.values(state="running", turn=seen.turn + 1, started_at=seen.started_at or time.time())
        # A repeat cannot tell its own turn from a rival's, so it leaves the job to fall silent and be taken again.
        row = self._database.run(
            lambda connection: connection.execute(taken.returning(*_columns(Job))).first(), write=True
        )
        return Job(**row._asdict()) if row else None

    def beat(self, job: Job, spent_s: float, news: dict[str, Any] | None = None) -> bool:
        """Says that the holder lives. False if its turn is over: the job was cancelled, or taken by another."""
        told = {} if news is None else {"news": news}
        return self._changed(_held(job).values(beats=JobRow.beats + 1, spent_s=spent_s, **told))

    def release(self, job: Job) -> bool:
        return self._changed(_held(job).values(state="queued"))

    def end(self, job: Job, state: State, ending: dict[str, Any]) -> bool:
        return self._changed(_held(job).values(state=state, ending=ending, open_key=None, ended_at=time.time()))

    def cancel(self, job_id: int) -> bool:
        still_open = sa.update(JobRow).where(JobRow.id == job_id, JobRow.state.in_(OPEN))
        return self._changed(still_open.values(state="cancelled", open_key=None, ended_at=time.time()))

    def _read(self, kind: type, query: sa.Select[Any]) -> list[Any]:
        return self._database.run(lambda connection: [kind(*row) for row in connection.execute(query)], write=False)

    def _changed(self, statement: sa.Update) -> bool:
        return self._database.run(lambda connection: connection.execute(statement).rowcount == 1, write=True)


def _columns(kind: type) -> list[Any]:
    return [getattr(JobRow, field.name) for field in fields(kind)]


def _select(kind: type) -> sa.Select[Any]:
    return sa.select(*_columns(kind))


def _held(job: Job) -> sa.Update:
    return sa.update(JobRow).filter_by(id=job.id, state="running", turn=job.turn)
