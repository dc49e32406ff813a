"""What becomes of a job whose child dies."""

import contextlib
import signal
from unittest import mock

import pytest

from tests.tuner import scripted
from tuner.server import job_worker
from tuner.server.device import DeviceOptions
from tuner_db.connection import Database
from tuner_db.jobs import JobQueue


@pytest.mark.parametrize(("cause", "state"), [(signal.SIGALRM, "queued"), (signal.SIGKILL, "failed")])
def test_only_its_own_alarm_puts_a_job_back_in_the_queue(tmp_path, monkeypatch, cause, state):
    monkeypatch.setattr(job_worker, "JobWorker", scripted.DyingJobWorker)
    with contextlib.closing(Database(db := str(tmp_path / "t.db"), create=True)) as database:
        jobs = JobQueue(database)
        job, _ = jobs.add("a", "Card", ["gemm"], {"signal": cause}, 1)
        job_worker.JobDispatcher(db, jobs, mock.Mock(specs={}), DeviceOptions("cpu", None))._run(jobs.claim(job))
        assert jobs.get(job.id).state == state
