"""The child that runs a job, for as long as the job is its own."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from tuner.serve import answers
from tuner.serve.machine import Site
from tuner_db import StoreError
from tuner_db.connection import Database
from tuner_db.jobs import Job, JobQueue

_BEAT_S = 0.5
# The child ends after this share of the lease with no beat stored, and so before another server can take its job.
_FENCE = 0.8


class Turn:
    def __init__(self, db: str, job: Job, lease_s: float) -> None:
        self._db, self._job, self._lease_s = db, job, lease_s
        self._jobs = JobQueue(Database(db, create=False))
        self._notes = answers.Notes()
        self._notes.lines += job.updates.get("notes", [])
        self._progress: list[dict[str, Any]] = []
        self._told = job.updates
        self._began: float | None = None
        self._beating = threading.Lock()

    def run(self, site: Site, specs: Mapping[str, str]) -> dict[str, Any]:
        self._beat()
        threading.Thread(target=self._keep_beating, daemon=True).start()
        try:
            return self._search(site, specs)
        finally:
            with contextlib.suppress(StoreError):
                self._beat()

    def _search(self, site: Site, specs: Mapping[str, str]) -> dict[str, Any]:
        from tuner import api, templates
        from tuner.workloads.sources import Entry

        options, watch = dict(self._job.request), self._watch
        loaded = {name: templates.load(specs[name]) for name in self._job.kernels}
        entries = [
            Entry(specs[e["kernel"]], loaded[e["kernel"]], e["shape"], e["count"]) for e in options.pop("shapes")
        ]
        if options["time_s"]:
            options["time_s"] = max(options["time_s"] - self._job.spent_s, 1e-3)
        for field, keyword in (("time_s", "time"), ("timeout_s", "timeout"), ("settings", "set")):
            options[keyword] = options.pop(field)
        self._began = time.monotonic()
        found = api.search(shapes=entries, db=self._db, progress=watch, **site._asdict(), **options)
        if self._job.attempt > 1:
            # The trials of earlier attempts are this job's too.
            since = self._job.started_at or 0.0
            counts = [sum(trial.finished_at >= since for trial in result.study.trials) for result in found]
            found = [api.SearchResult.of(r.study, r.default.config, n) for r, n in zip(found, counts, strict=True)]
        answer = answers.of_search(found)
        return answer | {"studies": [result.study.id for result in found]}

    def _watch(self, label: str) -> Callable[[int, int, float], None]:
        entry: dict[str, Any] = {"label": label, "done": 0, "total": None, "best_us": None}
        self._progress.append(entry)
        return lambda done, total, us: entry.update(done=done, total=total, best_us=us if us < math.inf else None)

    def _keep_beating(self) -> None:
        while True:
            time.sleep(_BEAT_S)
            with contextlib.suppress(StoreError):
                self._beat()

    def _beat(self) -> None:
        with self._beating:
            news = {"progress": [dict(entry) for entry in self._progress], "notes": list(self._notes.lines)}
            now = time.monotonic()
            spent_s = self._job.spent_s + (now - self._began if self._began else 0)
            if not self._jobs.heartbeat(self._job, spent_s, None if news == self._told else news):
                os._exit(0)
            self._told = news
            # The alarm is not handled, so it ends this process whatever that is stuck in.
            signal.setitimer(signal.ITIMER_REAL, max(now + _FENCE * self._lease_s - time.monotonic(), 1e-3))
