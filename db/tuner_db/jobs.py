"""The server's job queue.

Each state change is one conditional statement, so several servers can share a queue with no other lock. A change is
retried if the connection drops. If the first try had been committed, the retry reports that someone else made it.
"""

import time
from dataclasses import dataclass, fields
from typing import Any, Literal

import sqlalchemy as sa

from tuner_db.connection import Database
from tuner_db.schema import JobRow

State = Literal["queued", "running", "done", "failed", "cancelled"]
OPEN = ("queued", "running")

# The record fields whose columns have other names.
_COLUMNS = {"attempt": "turn", "heartbeats": "beats", "updates": "news", "result": "ending"}


class QueueFull(Exception):
    """The queue already has the maximum number of open jobs."""


@dataclass(frozen=True)
class JobSummary:
    """A job without its large JSON fields, for listing and polling."""

    id: int
    state: State
    device: str  # the device model that the job is for
    kernels: list[str]
    attempt: int  # how many times a server has claimed it
    heartbeats: int  # keeps rising while the server that claimed it is alive
    submitted_at: float
    started_at: float | None
    ended_at: float | None


@dataclass(frozen=True)
class Job(JobSummary):
    """A search request in the queue, with its progress and result."""

    request: dict[str, Any]
    spent_s: float  # seconds of searching, over all attempts
    updates: dict[str, Any]  # the progress and warnings that it has reported so far
    result: dict[str, Any]  # empty until it has finished


class JobQueue:
    """Adds, claims and finishes jobs.

    A job is open while it is queued or running. A server calls `claim`, then `heartbeat` regularly, then `finish` or
    `release`. Those three return False if the job has since been cancelled or claimed by another server.
    """

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(
        self, key: str, device: str, kernels: list[str], request: dict[str, Any], max_open: int
    ) -> tuple[Job, bool]:
        """Queues a job unless one with this key is open. Returns the job and whether it is new, or raises QueueFull."""
        values = {"key": key, "open_key": key, "device": device, "kernels": kernels, "request": request}

        def add(connection: sa.Connection) -> tuple[Job, bool]:
            if row := connection.execute(_select(Job).where(JobRow.open_key == key)).first():
                return Job(*list(row)), False
            if connection.execute(sa.select(sa.func.count()).where(JobRow.state.in_(OPEN))).scalar_one() >= max_open:
                raise QueueFull
            initial = {"state": "queued", "turn": 0, "beats": 0, "spent_s": 0.0, "news": {}, "ending": {}}
            added = sa.insert(JobRow).values(values | initial | {"submitted_at": time.time()})
            return Job(*connection.execute(added.returning(*_columns(Job))).one()), True

        return self._database.run(add, write=True)

    def get(self, job_id: int) -> Job | None:
        """Returns the job with this id, if there is one."""
        return next(iter(self._read(Job, _select(Job).where(JobRow.id == job_id))), None)

    def latest(self, key: str) -> Job | None:
        """Returns the newest job with this key, in any state."""
        query = _select(Job).where(JobRow.key == key).order_by(JobRow.id.desc()).limit(1)
        return next(iter(self._read(Job, query)), None)

    def newest(self, limit: int, state: State | None = None, before: int | None = None) -> list[JobSummary]:
        """Returns a page of jobs, newest first, optionally only those in `state` or with an id below `before`."""
        query = _select(JobSummary).order_by(JobRow.id.desc()).limit(limit)
        query = query.where(JobRow.state == state) if state else query
        return self._read(JobSummary, query.where(JobRow.id < before) if before else query)

    def open(self) -> list[JobSummary]:
        """Returns the queued and running jobs, oldest first."""
        return self._read(JobSummary, _select(JobSummary).where(JobRow.state.in_(OPEN)).order_by(JobRow.id))

    def claim(self, seen: JobSummary) -> Job | None:
        """Starts a new attempt at a job. Returns None if the job has changed since the caller read `seen`."""
        unchanged = sa.update(JobRow).filter_by(id=seen.id, state=seen.state, turn=seen.attempt, beats=seen.heartbeats)
        claimed = unchanged.values(state="running", turn=seen.attempt + 1, started_at=seen.started_at or time.time())
        # A retry cannot tell its own committed claim from another server's, so it returns None. The job then gets no
        # heartbeats, and is claimed again when its lease expires.
        row = self._database.run(
            lambda connection: connection.execute(claimed.returning(*_columns(Job))).first(), write=True
        )
        return Job(*row) if row else None

    def heartbeat(self, job: Job, spent_s: float, updates: dict[str, Any] | None = None) -> bool:
        """Records that this attempt is still alive, along with any new progress."""
        values = {} if updates is None else {"news": updates}
        return self._changed(_update_if_held(job).values(beats=JobRow.beats + 1, spent_s=spent_s, **values))

    def release(self, job: Job) -> bool:
        """Puts a running job back in the queue."""
        return self._changed(_update_if_held(job).values(state="queued"))

    def finish(self, job: Job, state: State, result: dict[str, Any]) -> bool:
        """Closes a running job with its last state and its result."""
        finished = _update_if_held(job).values(state=state, ending=result, open_key=None, ended_at=time.time())
        return self._changed(finished)

    def cancel(self, job_id: int) -> bool:
        """Cancels a job. Returns False if it was not open."""
        still_open = sa.update(JobRow).where(JobRow.id == job_id, JobRow.state.in_(OPEN))
        return self._changed(still_open.values(state="cancelled", open_key=None, ended_at=time.time()))

    def _read(self, kind: type, query: sa.Select[Any]) -> list[Any]:
        return self._database.run(lambda connection: [kind(*row) for row in connection.execute(query)], write=False)

    def _changed(self, statement: sa.Update) -> bool:
        return self._database.run(lambda connection: connection.execute(statement).rowcount == 1, write=True)


def _columns(kind: type) -> list[Any]:
    return [getattr(JobRow, _COLUMNS.get(field.name, field.name)) for field in fields(kind)]


def _select(kind: type) -> sa.Select[Any]:
    return sa.select(*_columns(kind))


def _update_if_held(job: Job) -> sa.Update:
    """Returns an UPDATE that matches the job only while this attempt is the running one."""
    return sa.update(JobRow).filter_by(id=job.id, state="running", turn=job.attempt)
