"""Runs queued jobs: `JobDispatcher` claims one at a time, and runs it in a `JobWorker` child process.

Servers may share a queue. A running job writes heartbeats to the database, and any server may claim a job whose
heartbeats have stopped for LEASE_S. A worker that cannot write one kills itself before then, so no job runs twice.
"""

import contextlib
import functools
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Mapping
from typing import Any

from tuner import api
from tuner.benchmark.process import ChildProcess, WorkerLost
from tuner.errors import TunerError, describe_error
from tuner.search.options import Progress
from tuner.server import protocol
from tuner.server.catalogue import Catalogue
from tuner.server.device import DeviceOptions
from tuner_db import Store, StoreError, format_kv, summarize_error
from tuner_db.jobs import Job, JobQueue

log = logging.getLogger(__name__)

LEASE_S = 20.0
# For calls that have no deadline. It is about the longest that a pipe can be waited on.
MAX_WAIT_S = 24 * 24 * 3600

_POLL_S = 0.5
_MAX_MESSAGE_LENGTH = 500
_HEARTBEAT_S = 0.5
# A worker kills itself after this fraction of the lease without a stored heartbeat.
_WATCHDOG_FRACTION = 0.8


class JobDispatcher:
    """A thread of the server that claims the oldest job that it can run, and waits for that job's worker."""

    def __init__(self, db: str, jobs: JobQueue, catalogue: Catalogue, options: DeviceOptions) -> None:
        self._db, self._jobs, self._catalogue, self._options = db, jobs, catalogue, options
        self._thread = threading.Thread(target=self._loop, daemon=True)
        self._wake = threading.Event()
        self._stopping = False
        self._running: tuple[int, ChildProcess[JobWorker]] | None = None
        # When each job's latest heartbeat was first seen. This host's clock is used, because hosts' clocks may differ.
        self._first_seen: dict[tuple[int, int, int], float] = {}

    def start(self) -> None:
        """Starts taking jobs."""
        self._thread.start()

    def wake(self) -> None:
        """Checks the queue now, without waiting for the next poll."""
        self._wake.set()

    def kill(self, job_id: int) -> None:
        """Kills the job's worker, if this server is running it."""
        if (running := self._running) and running[0] == job_id:
            running[1].close()

    def stop(self) -> None:
        """Stops taking jobs, and puts the running one back in the queue."""
        self._stopping = True
        self.wake()
        if running := self._running:
            running[1].close()
        if self._thread.is_alive():
            self._thread.join(LEASE_S)

    def _loop(self) -> None:
        while not self._stopping:
            self._wake.clear()
            try:
                if job := self._claim_next():
                    self._run(job)
                    continue
            except Exception as error:
                # If a job had been claimed, its lease expires and it is claimed again.
                log.warning("The queue is held up, and will be tried again: %s", describe_error(error))
                self._wake.wait(10 * _POLL_S)
            self._wake.wait(_POLL_S)

    def _claim_next(self) -> Job | None:
        """Claims the oldest job for this device and these kernels that is queued, or whose lease has expired."""
        catalogue, open_jobs, now = self._catalogue, self._jobs.open(), time.monotonic()
        heartbeats = [(each.id, each.attempt, each.heartbeats) for each in open_jobs]
        self._first_seen = {heartbeat: self._first_seen.get(heartbeat, now) for heartbeat in heartbeats}
        for each, heartbeat in zip(open_jobs, heartbeats, strict=True):
            free = each.state == "queued" or now - self._first_seen[heartbeat] > LEASE_S
            runnable = each.device == catalogue.device.model and catalogue.specs.keys() >= set(each.kernels)
            if free and runnable and (job := self._jobs.claim(each)):
                return job
        return None

    def _run(self, job: Job) -> None:
        result = self._run_in_child(job)
        if result is None:
            self._jobs.release(job)
        else:
            # This changes nothing if the job was cancelled, or if another server has claimed it.
            self._jobs.finish(job, "failed" if result["error"] else "done", result)

    def _run_in_child(self, job: Job) -> dict[str, Any] | None:
        """Returns the job's result, or None if it was interrupted and should be queued again."""
        child = ChildProcess(functools.partial(JobWorker, self._db, job, LEASE_S))
        self._running = job.id, child
        try:
            versions = self._catalogue.versions(job.kernels)
            if self._stopping:
                return None
            return child.proxy(MAX_WAIT_S, "search").run(self._options, self._catalogue.specs) | {"versions": versions}
        except (TunerError, WorkerLost) as error:
            watchdog_fired = isinstance(error, WorkerLost) and error.signal == signal.SIGALRM
            if watchdog_fired:
                log.warning("Job %d could not write to the database in time, and goes back to the queue.", job.id)
            status = error.exit_status if isinstance(error, TunerError) else 1
            return None if self._stopping or watchdog_fired else {"error": str(error), "exit_status": status}
        finally:
            self._running = None
            child.close()


class JobWorker:
    """Runs one job's search in a child process, and stores its progress with each heartbeat.

    The process exits as soon as a heartbeat finds that the job was cancelled, or claimed by another server.
    """

    def __init__(self, db: str, job: Job, lease_s: float) -> None:
        self._db, self._job, self._lease_s = db, job, lease_s
        store = Store(db)
        self._jobs, self._failures = JobQueue(store.database), FailedTrials(store, job)
        self._warnings = WarningCollector()
        self._warnings.lines += job.updates.get("notes", [])
        self._progress: list[dict[str, Any]] = []
        self._stored_updates = job.updates
        self._started_at: float | None = None
        self._heartbeat_lock = threading.Lock()

    def run(self, options: DeviceOptions, specs: Mapping[str, str]) -> dict[str, Any]:
        """Runs the search, and returns the job's result. `specs` gives each kernel's --kernel value."""
        self._heartbeat()
        threading.Thread(target=self._heartbeat_loop, daemon=True).start()
        try:
            found = self._search(options, specs)
            return protocol.job_result(found) | {"studies": [result.study.id for result in found]}
        finally:
            with contextlib.suppress(StoreError):
                self._heartbeat()

    def _search(self, options: DeviceOptions, specs: Mapping[str, str]) -> list[api.SearchResult]:
        from tuner import templates
        from tuner.workloads.sources import Entry

        # The stored request has the fields of `schemas.Search`.
        request = dict(self._job.request)
        loaded = {name: templates.load(specs[name]) for name in self._job.kernels}
        entries = [
            Entry(specs[each["kernel"]], loaded[each["kernel"]], each["shape"], each["count"])
            for each in request.pop("shapes")
        ]
        for entry in entries:
            entry.workloads["file", f"job {self._job.id}"] = entry.count
        time_s = request.pop("time_s")
        self._started_at = time.monotonic()
        found = api.search(
            shapes=entries,
            time=max(time_s - self._job.spent_s, 1e-3) if time_s else None,
            timeout=request.pop("timeout_s"),
            set=request.pop("settings"),
            db=self._db,
            progress=self._track_progress,
            **options._asdict(),
            **request,
        )
        return found if self._job.attempt == 1 else list(map(self._count_all_attempts, found))

    def _count_all_attempts(self, result: api.SearchResult) -> api.SearchResult:
        """Returns the result with the trials of the job's earlier attempts counted in `measured`."""
        measured = sum(trial.finished_at >= (self._job.started_at or 0.0) for trial in result.study.trials)
        return api.SearchResult.of(result.study, result.default.config, measured)

    def _track_progress(self, label: str) -> Progress:
        entry: dict[str, Any] = {"label": label, "done": 0, "total": None, "best_us": None}
        self._progress.append(entry)
        return lambda done, total, us: entry.update(done=done, total=total, best_us=us if us < math.inf else None)

    def _heartbeat_loop(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_S)
            with contextlib.suppress(StoreError):
                self._heartbeat()

    def _heartbeat(self) -> None:
        with self._heartbeat_lock:
            progress = [dict(entry) for entry in self._progress]
            failures = self._failures.read({entry["label"]: entry["done"] for entry in progress})
            updates = {"progress": progress, "failures": failures, "notes": list(self._warnings.lines)}
            now = time.monotonic()
            spent_s = self._job.spent_s + (now - self._started_at if self._started_at else 0)
            if not self._jobs.heartbeat(self._job, spent_s, None if updates == self._stored_updates else updates):
                os._exit(0)
            self._stored_updates = updates
            # The watchdog. SIGALRM has no handler, so it kills this process even if it is stuck in native code.
            deadline = now + _WATCHDOG_FRACTION * self._lease_s
            signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-3))


class FailedTrials:
    """Reads the commonest causes of failure of a job's shapes from the database, while they are being searched."""

    def __init__(self, store: Store, job: Job) -> None:
        self._store, self._job = store, job
        self._study_ids: dict[str, int] = {}
        self._done: dict[str, int] = {}
        self._causes: dict[str, list[dict[str, Any]]] = {}

    def read(self, done: Mapping[str, int]) -> list[dict[str, Any]]:
        """Returns the fields of each `schemas.Failure`. `done` has each shape's label, and its trials so far."""
        changed = [label for label, count in done.items() if count != self._done.get(label, 0)]
        if any(label not in self._study_ids for label in changed):
            studies = self._store.summaries(*self._job.kernels, counted=False)
            self._study_ids = {s.title: s.id for s in studies if s.setup.device == self._job.device and not s.stale}
        for label in filter(self._study_ids.__contains__, changed):
            totals = self._store.summary(self._study_ids[label]).totals
            assert totals
            self._causes[label] = [
                {"label": label, "count": each.count, "status": each.status, "phase": each.phase}
                | {"message": summarize_error(each.message)[:_MAX_MESSAGE_LENGTH], "config": format_kv(each.config)}
                for each in totals.failures
            ]
        self._done = dict(done)
        return [cause for causes in self._causes.values() for cause in causes]


class WarningCollector(logging.Handler):
    """Takes over this process's "tuner" logger, and keeps its warnings so that the client can print them."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        logging.getLogger("tuner").handlers = [self]

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())
