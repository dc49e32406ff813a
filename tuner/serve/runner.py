"""Takes jobs from the queue, one at a time, and runs each in a child that dies with the server."""

import functools
import logging
import signal
import threading
import time
from typing import Any

from tuner.benchmark.process import ChildProcess, WorkerLost
from tuner.errors import TunerError, describe_error
from tuner.serve.catalogue import Catalogue
from tuner.serve.machine import Site
from tuner.serve.turn import Turn
from tuner_db.jobs import Job, JobQueue

log = logging.getLogger(__name__)

# A running job that has been silent for this long has lost its server.
LEASE_S = 20.0
# About the longest that a pipe can be waited on.
LONGEST_S = 24 * 24 * 3600
_POLL_S = 0.5


class Runner:
    def __init__(self, db: str, jobs: JobQueue, catalogue: Catalogue, site: Site) -> None:
        self._db, self._jobs, self._catalogue, self._site = db, jobs, catalogue, site
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._wake = threading.Event()
        self._stopping = False
        self._running: tuple[int, ChildProcess[Turn]] | None = None
        # When each beat was first seen. Silence is timed here, because the hosts' clocks may disagree.
        self._seen: dict[tuple[int, int, int], float] = {}

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def kill(self, job_id: int) -> None:
        if (running := self._running) and running[0] == job_id:
            running[1].close()

    def stop(self) -> None:
        """The running job goes back to the queue."""
        self._stopping = True
        self.wake()
        if running := self._running:
            running[1].close()
        if self._thread.is_alive():
            self._thread.join(LEASE_S)

    def _serve(self) -> None:
        while not self._stopping:
            self._wake.clear()
            try:
                if job := self._next():
                    self._run(job)
                    continue
            except Exception as error:
                # A job that was taken falls silent, and is taken again.
                log.warning("The queue is held up, and will be tried again: %s", describe_error(error))
                self._wake.wait(10 * _POLL_S)
            self._wake.wait(_POLL_S)

    def _next(self) -> Job | None:
        catalogue, waiting, now = self._catalogue, self._jobs.open(), time.monotonic()
        beats = [(each.id, each.attempt, each.heartbeats) for each in waiting]
        self._seen = {beat: self._seen.get(beat, now) for beat in beats}
        for each, beat in zip(waiting, beats, strict=True):
            free = each.state == "queued" or now - self._seen[beat] > LEASE_S
            ours = each.device == catalogue.machine.model and catalogue.specs.keys() >= set(each.kernels)
            if free and ours and (job := self._jobs.claim(each)):
                return job
        return None

    def _run(self, job: Job) -> None:
        ending = self._ending(job)
        if ending is None:
            self._jobs.release(job)
        else:
            # This changes nothing if the job was cancelled, or is another server's by now.
            self._jobs.finish(job, "failed" if ending["error"] else "done", ending)

    def _ending(self, job: Job) -> dict[str, Any] | None:
        """None if the job was interrupted through no fault of its own."""
        worker = ChildProcess(functools.partial(Turn, self._db, job, LEASE_S), {})
        self._running = job.id, worker
        try:
            versions = self._catalogue.versions(job.kernels)
            if self._stopping:
                return None
            ending = worker.proxy(LONGEST_S, "search").run(self._site, self._catalogue.specs)
            return ending | {"versions": versions}
        except (TunerError, WorkerLost) as error:
            fenced = isinstance(error, WorkerLost) and error.signal == signal.SIGALRM
            if fenced:
                log.warning("Job %d could not write to the database in time, and goes back to the queue.", job.id)
            status = error.exit_status if isinstance(error, TunerError) else 1
            return None if self._stopping or fenced else {"error": str(error), "exit_status": status}
        finally:
            self._running = None
            worker.close()
