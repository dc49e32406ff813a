"""What the routes do."""

import contextlib
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Sequence
from typing import Any

from tuner import results
from tuner.benchmark.process import ChildProcess, WorkerLost
from tuner.errors import BadInput, TunerError
from tuner.serve import answers, limits
from tuner.serve.catalogue import Catalogue
from tuner.serve.chores import Chores
from tuner.serve.limits import Refused
from tuner.serve.machine import Site
from tuner.serve.runner import LONGEST_S, Runner
from tuner_db import Store, canonical
from tuner_db.jobs import Job, JobQueue, QueueFull

_CHORES_AT_ONCE = 4


class Service:
    def __init__(self, db: str, site: Site, registered: Sequence[str]) -> None:
        with contextlib.ExitStack() as stack:
            self._db = db
            self._store = stack.enter_context(Store(db, create=True))
            self.catalogue = stack.enter_context(contextlib.closing(Catalogue(registered, site)))
            self.jobs = JobQueue(self._store.database)
            self.runner = Runner(db, self.jobs, self.catalogue, site)
            stack.callback(self.runner.stop)
            self._opened = stack.pop_all()
        self._chores: set[ChildProcess[Chores]] = set()
        self._room = threading.Semaphore(_CHORES_AT_ONCE)
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for worker in list(self._chores):
            worker.close()
        self._opened.close()

    def submit(self, asked: dict[str, Any]) -> tuple[Job, bool]:
        """The job that does this work, and whether it is new."""
        limits.check_shapes(len(asked["shapes"]))
        self._check_device(asked["device"])
        # A job with another timer would make everyone else's results stale.
        if (timer := asked.get("timer")) not in (None, own := self.catalogue.machine.timer):
            raise BadInput(f"this server's timer is {own}, not {timer}: drop --timer, or give it to `tuner serve`")
        request = {name: value for name, value in asked.items() if name not in ("device", "timer")}
        request["shapes"] = self.catalogue.entries(asked["shapes"], asked["settings"])
        model = self.catalogue.machine.model
        key = hashlib.sha256(canonical(request | {"device": model}).encode()).hexdigest()
        # A retry asks for exactly that: to measure again.
        if not request["retry"] and (last := self.jobs.latest(key)) and (done := self._still_good(last)):
            return done, False
        kernels = list(dict.fromkeys(entry["kernel"] for entry in request["shapes"]))
        try:
            added = self.jobs.add(key, model, kernels, request, limits.MOST_OPEN_JOBS)
        except QueueFull:
            full = f"the queue is at its limit of {limits.MOST_OPEN_JOBS} jobs: wait for one to end, or cancel one"
            raise Refused(429, full) from None
        self.runner.wake()
        return added

    def job(self, job_id: int) -> Job:
        if job := self.jobs.get(job_id):
            return job
        raise Refused(404, f"there is no job {job_id}: /v1/jobs lists them")

    def cancel(self, job_id: int) -> Job:
        self.jobs.cancel(job_id)
        # The state decides, since a cancel that was repeated after a dropped connection reports no change.
        if (job := self.job(job_id)).state == "cancelled":
            self.runner.kill(job_id)
        return job

    def best(self, kernel: str, shape: str, device: str | None) -> list[dict[str, Any]]:
        """One for each device model. Where several samples share the key, the last searched speaks, as in a table."""
        name, key = self.catalogue.key(kernel, shape)
        studies = map(self._store.study, self._store.current_study_ids(name, key))
        won = [s for s in studies if s.best and (device is None or s.setup.device.lower() == device.lower())]
        latest = {
            s.setup.device: s for s in sorted(won, key=lambda s: s.rebenchmark.seen_until if s.rebenchmark else 0)
        }
        if not latest:
            raise Refused(404, f"there is no current result for {name} {shape}: search it first")
        return [results.SearchResult.of(latest[model]).to_dict() for model in sorted(latest)]

    def export(self, asked: dict[str, Any]) -> dict[str, Any]:
        machine, device = self.catalogue.machine, asked["device"].lower()
        if any(mark in (asked["kernel"] or "") for mark in ":/"):
            raise BadInput("a server reads no file that a request names: give the kernel's name")
        if device != "none":
            self._check_device(device)
            # As in a local export, only a GPU checks rows unasked.
            device = "none" if not machine.labels or (device == "auto" and machine.interpreted) else machine.labels[0]
        return self._chore("export", asked, device, self.catalogue.specs)

    def dashboard(self) -> str:
        return self._chore("dashboard")

    def discreet(self, message: str) -> str:
        """A database's URL may hold a password."""
        return message.replace(self._db, "the server's database") if "://" in self._db else message

    def _still_good(self, job: Job) -> Job | None:
        """A finished job with its results as they stand now, unless they are stale or would be after a search."""
        if job.state != "done" or job.result["versions"] != self.catalogue.versions(job.kernels):
            return None
        studies = [self._store.study(study_id) for study_id in job.result["studies"]]
        if any(study.stale or study.best is None for study in studies):
            return None
        defaults = [result["default"]["config"] for result in job.result["results"]]
        answer = answers.of_search(
            [results.SearchResult.of(study, default, 0) for study, default in zip(studies, defaults, strict=True)]
        )
        return dataclasses.replace(job, updates={}, result=answer)

    def _check_device(self, wanted: str) -> None:
        if not (machine := self.catalogue.machine).has(wanted):
            own = ",".join(machine.labels) or machine.kind
            raise BadInput(f"this server runs on {own}, not {wanted}: drop --device, or use another server")

    def _chore(self, method: str, *args: Any) -> Any:
        # Waiting here would use up the threads that the other routes need.
        if not self._room.acquire(blocking=False):
            raise Refused(503, f"the server is building {_CHORES_AT_ONCE} tables or dashboards already: try again")
        try:
            with contextlib.closing(ChildProcess(functools.partial(Chores, self._db), {})) as worker:
                self._chores.add(worker)
                try:
                    return getattr(worker.proxy(LONGEST_S), method)(*args)
                finally:
                    self._chores.discard(worker)
        except WorkerLost as error:
            raise Refused(503, "the server is stopping: try again") if self._closed else TunerError(error) from error
        finally:
            self._room.release()
