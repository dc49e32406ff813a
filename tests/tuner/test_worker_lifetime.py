"""Workers that start before the device is known, and that outlive a session."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
import uuid
import weakref

import pytest
import torch

from tests.support import DOUBLE, processes_with, python, wait_until
from tests.tuner import timed_devices
from tests.tuner.scripted import Server
from tests.tuner.test_validate_and_verify import card  # noqa: F401
from tests.tuner.timed_devices import Card
from tuner import backends
from tuner.backends.intel.device import XpuDevice
from tuner.backends.interpreter import Interpreter
from tuner.backends.nvidia import CudaDevice
from tuner.benchmark import early_start, local
from tuner.benchmark.process import ChildProcess, RestartingWorker, SearchEnded
from tuner_kernels import Template

PLAIN = f"{timed_devices.__file__}:plain"
OTHER = f"{__file__}:other"

other = Template(
    name="other",
    shape={"n": int},
    space={"N": [0]},
    default={"N": 0},
    inputs=lambda shape, device: (torch.rand(shape["n"], device=device),),
    launch=lambda config, x: x + 2,
    reference=lambda x: x + 2,
)


class NotStarted:
    """Stands in for a process or a fork server, and keeps its environment."""

    def __init__(self, load, environment):
        self.environment, self.closed = environment, False

    def close(self):
        self.closed = True


@pytest.fixture
def spare(monkeypatch):
    monkeypatch.setattr(early_start, "ChildProcess", NotStarted)
    monkeypatch.setattr(early_start, "ForkServer", NotStarted)
    return early_start.SpareWorkers()


@pytest.mark.parametrize("kind", [CudaDevice, XpuDevice, Interpreter])
def test_a_spare_serves_each_kind_of_device_once(spare, kind):
    spare.start(on_gpu=kind is not Interpreter)
    environment = kind(0).environment()
    taken = spare.benchmark_process(environment)
    assert environment.items() <= taken.environment.items()
    assert spare.benchmark_process(environment) is None
    spare.close()
    assert not taken.closed


def test_spares_with_another_environment_are_not_used(spare):
    spare.start(on_gpu=True)
    started, environment = [spare._process, spare._fork_server], {"TRITON_INTERPRET": "0", "TRITON_KERNEL_DUMP": "1"}
    assert spare.benchmark_process(Interpreter(0).environment()) is None
    assert environment.items() <= spare.fork_server(environment).environment.items()
    spare.close()
    assert [each.closed for each in started] == [True, True]


@pytest.mark.usefixtures("spawned_workers")
def test_a_spare_process_serves_first_and_is_replaced_when_it_dies():
    process = ChildProcess(functools.partial(os.putenv, "SPARE", "1"))
    with contextlib.closing(RestartingWorker(functools.partial(Server, 0), {}, process)) as worker:
        assert worker.call(lambda server: server.pid()) == process._child.pid
        assert worker.try_config(lambda server: server.job("abort"), timeout_s=60, phase="run").status == "crash"
        assert not worker.running
        assert worker.call(lambda server: server.pid()) != process._child.pid


@pytest.mark.usefixtures("card")
def test_kernels_share_workers_until_the_timer_changes_and_leave_no_inputs_behind():
    workers, device = [], backends.with_timer(Card(0, 1), "events")
    with local.SharedWorkers(60) as shared:
        for kernel, on in ((PLAIN, device), (OTHER, device), (OTHER, backends.with_timer(device, "profiler"))):
            with shared.session(kernel, on) as session:
                assert session.benchmarker({"n": 4}, seed=0).submit({"N": 0}).result().status == "ok"
                workers.append(session._worker)
                inputs = weakref.ref(session._worker.worker._accuracy.inputs[0])
            assert inputs() is None
    assert workers[0] is workers[1] is not workers[2]


@pytest.mark.usefixtures("card")
def test_a_trial_that_outlasts_its_session_is_stopped_before_the_device_is_released(monkeypatch):
    monkeypatch.setattr(local, "_ABANDONED_TRIAL_S", 0.01)
    running, stopped, held = threading.Event(), threading.Event(), []
    with local.open_session(PLAIN, Card(0, 1), 60) as session:
        session._worker.worker.run_trial = lambda *_: (running.set(), stopped.wait(60))
        session._worker.interrupt = lambda: (held.append(session._device_lock._file is not None), stopped.set())
        trial = session.benchmarker({"n": 4}, seed=0).submit({"N": 0})
        assert running.wait(60)
    assert held == [True]
    assert isinstance(trial.exception(60), SearchEnded)


@pytest.mark.service
def test_a_worker_imports_no_database_code_and_exits_quietly():
    code = """
import os, sys
from tuner.benchmark import early_start
os.dup2(1, 2)
early_start._load_benchmark_worker(on_gpu=True)
import tuner.benchmark.compile_worker
print(sys.modules.keys() & {"sqlalchemy", "optuna"}, sys.modules["torch"].cuda.is_initialized())
"""
    assert python(code, PYTHONPATH=":".join(sys.path)) == "set() False\n"


@pytest.mark.service
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_search_that_is_stopped_during_its_imports_leaves_no_process(tmp_path, stop, status):
    marker = uuid.uuid4().hex
    # The spares are those for a GPU, and the import that follows their start never ends.
    code = """
import os, signal, sys, time
from tuner import cli
from tuner.benchmark import early_start

class Slow:
    def find_spec(name, *_):
        if name == "torch":
            os.write(1, b"\\n")
            time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
early_start.has_gpu = lambda: True
sys.meta_path.insert(0, Slow)
cli.main(sys.argv[1:])
"""
    command = [sys.executable, "-c", code, "search", "--kernel", DOUBLE, "--shape", "n=8"]
    environment = os.environ | {"MARKER": marker}
    with subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE) as search:
        search.stdout.readline()
        # The search, and a process and its group's leader for each spare.
        count = len(processes_with(marker))
        search.send_signal(stop)
    assert (count, search.returncode) == (5, status)
    wait_until(lambda: not processes_with(marker))
