"""A worker's server that misbehaves on request. It imports no torch, so it starts at once.

The faults are real signals and processes. The out-of-memory text is that of torch's c10/cuda/CUDACachingAllocator.cpp,
and SIGKILL is what Linux's OOM killer sends.
"""

import os
import signal
import subprocess
import time

from tuner.benchmark.process import report_phase
from tuner_db import Outcome


class Server:
    def __init__(self, start_s):
        time.sleep(start_s)
        self.jobs = 0

    def pid(self):
        return os.getpid()

    def job(self, act):
        self.jobs += 1
        if act == "abort":
            # As LLVM's report_fatal_error does. A bad access on a GPU raises an exception instead: that is "poison".
            print("LLVM ERROR: Cannot select", flush=True)
            os.abort()
        if act == "slow compiler":
            subprocess.run(["sleep", "600"])
        if act == "hang":
            report_phase("run")
            time.sleep(600)
        if act == "poison":
            return Outcome("crash", "run", "the context is lost")
        if act == "too large" or (act == "leak" and self.jobs == 50):
            return Outcome("invalid", "run", "OutOfMemoryError: CUDA out of memory")
        if act == "leak until killed" and self.jobs == 50:
            os.kill(os.getpid(), signal.SIGKILL)
        return Outcome("ok", "run", us=1.0, kernel_metadata={"pid": os.getpid()})


class DyingJobWorker:
    """Stands in for the child that runs a service's job."""

    def __init__(self, db, job, lease_s):
        self.signal = job.request["signal"]

    def run(self, site, specs):
        signal.raise_signal(self.signal)


class NativeBuildChecks:
    """Stands in for the doctor's `DeviceChecks`, whose `timer` opens the XPU and so turns on native builds."""

    def timer(self, method):
        return os.environ.setdefault("TRITON_XPU_GEN_NATIVE_CODE", "1")

    def lookup(self, table, size):
        return os.environ.get("TRITON_XPU_GEN_NATIVE_CODE")
