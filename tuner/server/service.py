"""The logic behind the routes, with no HTTP framework in it."""

import contextlib
import dataclasses
import functools
import hashlib
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner import api, kernel_names
from tuner.benchmark.process import ChildProcess, WorkerLost
from tuner.errors import BadInput, TunerError
from tuner.server import pages, protocol
from tuner.server.catalogue import Catalogue
from tuner.server.device import DeviceOptions
from tuner.server.job_worker import MAX_WAIT_S, JobDispatcher, WarningCollector
from tuner.server.protocol import Refused
from tuner.tables.export import export_table
from tuner_db import Store, canonical
from tuner_db.jobs import OPEN, Job, JobQueue, QueueFull

_MAX_EXPORT_WORKERS = 4


class Service:
    """One server's state: its database, kernels and job queue. `registered` has the operator's --kernel values."""

    def __init__(self, db: str, options: DeviceOptions, registered: Sequence[str]) -> None:
        with contextlib.ExitStack() as stack:
            self._db = db
            self._store = stack.enter_context(Store(db, create=True))
            self.catalogue = stack.enter_context(contextlib.closing(Catalogue(registered, options)))
            self.jobs = JobQueue(self._store.database)
            self.dispatcher = JobDispatcher(db, self.jobs, self.catalogue, options)
            stack.callback(self.dispatcher.stop)
            self._resources = stack.pop_all()
        self._export_workers: set[ChildProcess[ExportWorker]] = set()
        self._export_slots = threading.Semaphore(_MAX_EXPORT_WORKERS)
        self._closed = False

    def close(self) -> None:
        """Kills all child processes, puts the running job back in the queue, and closes the database."""
        self._closed = True
        for child in list(self._export_workers):
            child.close()
        self._resources.close()

    def submit(self, search: dict[str, Any]) -> tuple[Job, bool]:
        """Queues a `schemas.Search`, unless an identical job is open or done. Returns the job, and if it is new."""
        protocol.check_shape_count(len(search["shapes"]))
        self._check_device(search["device"])
        # A job with another timer would make everyone else's results stale.
        if (timer := search.get("timer")) not in (None, own := self.catalogue.device.timer):
            raise BadInput(f"this server's timer is {own}, not {timer}: drop --timer, or give it to `tuner serve`")
        request = {name: value for name, value in search.items() if name not in ("device", "timer")}
        # Without it, the request has the key that an older server gave the same job.
        if not request.get("ratios"):
            request.pop("ratios", None)
        request["shapes"] = self.catalogue.entries(search["shapes"], search["settings"])
        model = self.catalogue.device.model
        key = _job_key(request | {"shapes": sorted(request["shapes"], key=canonical)}, model)
        # An older server's key kept the shapes in the order given.
        last = self.jobs.latest(key) or self.jobs.latest(_job_key(request, model))
        if last and last.state in OPEN:
            return last, False
        # --retry asks to measure again, so a finished job cannot answer it.
        if last and not request["retry"] and (reused := self._reuse(last, request["shapes"])):
            return reused, False
        kernels = list(dict.fromkeys(entry["kernel"] for entry in request["shapes"]))
        try:
            added = self.jobs.add(key, model, kernels, request, protocol.MAX_OPEN_JOBS)
        except QueueFull:
            message = f"the queue is at its limit of {protocol.MAX_OPEN_JOBS} jobs: wait for one to end, or cancel one"
            raise Refused(429, message) from None
        self.dispatcher.wake()
        return added

    def job(self, job_id: int) -> Job:
        """Returns a job, or refuses with 404."""
        if job := self.jobs.get(job_id):
            return job
        raise Refused(404, f"there is no job {job_id}: /queue and /v1/jobs list them")

    def cancel(self, job_id: int) -> Job:
        """Cancels a job if it is still open, kills its worker, and returns the job."""
        self.jobs.cancel(job_id)
        # Go by the state: a cancel that was repeated after a dropped connection reports that it changed nothing.
        if (job := self.job(job_id)).state == "cancelled":
            self.dispatcher.kill(job_id)
        return job

    def best(self, kernel: str, shape: str, device: str | None) -> list[dict[str, Any]]:
        """Returns a shape's current result on each device model, or only on `device`.

        If several samples have the same keys, the one searched last is used, as in an exported table.
        """
        name, key = self.catalogue.lookup_key(kernel, shape)
        studies = map(self._store.summary, self._store.current_study_ids(name, key))
        finished = [s for s in studies if s.best and (device is None or s.setup.device.lower() == device.lower())]
        finished.sort(key=lambda study: study.rebenchmarked_at)
        latest = {study.setup.device: study for study in finished}
        if not latest:
            raise Refused(404, f"there is no current result for {name} {shape}: search it first")
        return [api.SearchResult.of(latest[model]).to_dict() for model in sorted(latest)]

    def export(self, request: dict[str, Any]) -> dict[str, Any]:
        """Builds the table for a `schemas.Export`. Returns the fields of `schemas.Table`, or "error" and "notes"."""
        own, device = self.catalogue.device, request["device"].lower()
        kernels = [request["kernel"]] if isinstance(request["kernel"], str) else request["kernel"] or []
        if any(kernel_names.is_file(kernel) or "/" in kernel for kernel in kernels):
            raise BadInput("a server reads no file that a request names: give the kernel's name")
        if device != "none":
            self._check_device(device)
            # As in a local export, `auto` checks rows only on a GPU.
            device = "none" if not own.labels or (device == "auto" and own.interpreted) else own.labels[0]
        with self._export_worker() as worker:
            return worker.export(request | {"kernel": kernels}, device, self.catalogue.specs)

    def dashboard(self) -> str:
        """Returns the HTML page of `tuner report`."""
        # This is read before the results, so that the page learns of any that are stored in between.
        status = self.status()
        with self._export_worker() as worker:
            return worker.dashboard([self.job(job_id) for job_id in status["open_jobs"]], status)

    def status(self) -> dict[str, Any]:
        """Returns the database's revision and the open jobs' ids, which tell a dashboard if it is out of date."""
        return {"revision": self._store.revision(), "open_jobs": [job.id for job in self.jobs.open()]}

    def redact(self, message: str) -> str:
        """Removes the database's URL, which may hold a password, from a message for a client."""
        return message.replace(self._db, "the server's database") if "://" in self._db else message

    def _reuse(self, job: Job, entries: Sequence[Mapping[str, Any]]) -> Job | None:
        """Returns a finished job with its current results in the order of `entries`, or None if they are outdated."""
        if job.state != "done" or job.result["versions"] != self.catalogue.versions(job.kernels):
            return None
        studies = [self._store.summary(study_id) for study_id in job.result["studies"]]
        if any(study.stale or study.best is None for study in studies):
            return None
        found = [
            api.SearchResult.of(study, stored["default"]["config"], measured=0)
            for study, stored in zip(studies, job.result["results"], strict=True)
        ]
        # As from a search, the results are by kernel, then model, then shape.
        kernels = [entry["kernel"] for entry in entries]
        places = {(entry["kernel"], canonical(entry["shape"])): place for place, entry in enumerate(entries)}
        found.sort(
            key=lambda x: (kernels.index(x.kernel), x.device, places.get((x.kernel, canonical(x.shape | x.sample)), 0))
        )
        return dataclasses.replace(job, updates={}, result=protocol.job_result(found))

    def _check_device(self, wanted: str) -> None:
        if not (device := self.catalogue.device).matches(wanted):
            own = ",".join(device.labels) or device.kind
            raise BadInput(f"this server runs on {own}, not {wanted}: drop --device, or use another server")

    @contextlib.contextmanager
    def _export_worker(self) -> Iterator["ExportWorker"]:
        """Starts a child process for one request, and gives a proxy of its worker."""
        # Waiting for a slot would use up the threads that the other routes need.
        if not self._export_slots.acquire(blocking=False):
            raise Refused(503, f"the server is building {_MAX_EXPORT_WORKERS} tables or dashboards already: try again")
        try:
            with contextlib.closing(ChildProcess(functools.partial(ExportWorker, self._db))) as child:
                self._export_workers.add(child)
                try:
                    yield child.proxy(MAX_WAIT_S)
                finally:
                    self._export_workers.discard(child)
        except WorkerLost as error:
            raise Refused(503, "the server is stopping: try again") if self._closed else TunerError(error) from error
        finally:
            self._export_slots.release()


def _job_key(request: Mapping[str, Any], model: str) -> str:
    return hashlib.sha256(canonical({**request, "device": model}).encode()).hexdigest()


class ExportWorker:
    """Builds a table or the dashboard in a child process. Either can take long, and would slow other routes."""

    def __init__(self, db: str) -> None:
        self._db = db

    def dashboard(self, open_jobs: Sequence[Job], status: Mapping[str, Any]) -> str:
        """Returns the HTML page of `tuner report`."""
        return pages.dashboard(self._db, open_jobs, status)

    def export(self, request: Mapping[str, Any], device: str, specs: Mapping[str, str]) -> dict[str, Any]:
        """Builds a table, and checks its rows on `device`. An error is returned, with the warnings that led to it."""
        warnings = WarningCollector()
        with tempfile.TemporaryDirectory() as folder:
            try:
                # `api.export` would export only the kernels whose templates it is given.
                result = export_table(
                    Path(folder, f"table.{request['format']}"),
                    self._db,
                    kernels=request["kernel"],
                    templates=specs,
                    device=device,
                    must_check=request["device"] != "auto",
                    max_configs=request["max_configs"],
                    allow_interpreter=request["allow_interpreter"],
                )
            except TunerError as error:
                return {"error": str(error), "exit_status": error.exit_status, "notes": warnings.lines}
            return {
                "table": result.path.read_text(encoding="utf-8"),
                "rows": result.rows,
                "unchecked": result.unchecked,
                "remarks": result.remarks,
                "notes": warnings.lines,
            }
