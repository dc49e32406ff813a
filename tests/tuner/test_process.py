import functools
import uuid
from operator import methodcaller

import pytest

from tests.support import processes_with, wait_until
from tests.tuner.scripted import Server
from tuner.benchmark.compile_pool import CompilePool
from tuner.benchmark.process import RestartingWorker
from tuner.benchmark.spawning import ForkServer
from tuner.errors import TunerError

pytestmark = pytest.mark.usefixtures("spawned_workers")


@pytest.fixture
def marker():
    return uuid.uuid4().hex


@pytest.fixture(params=["spawned", "forked"])
def origin(marker, request):
    server = ForkServer(int, {"MARKER": marker}) if request.param == "forked" else None
    yield server or {"MARKER": marker}
    if server:
        server.close()
    wait_until(lambda: not processes_with(marker))


@pytest.fixture
def attempt(origin, request):
    worker = RestartingWorker(functools.partial(Server, getattr(request, "param", 0)), origin)

    def run(act, timeout_s=60):
        return worker.try_config(lambda s: s.job(act), timeout_s=timeout_s, phase="compile", prepare=lambda s: s.pid())

    yield run
    worker.close()


@pytest.mark.parametrize(("act", "words"), [("abort", "LLVM ERROR"), ("poison", "context is lost")])
def test_a_crash_costs_one_trial_and_a_new_worker(attempt, act, words):
    outcomes = [attempt(act if number == 3 else "fine") for number in range(1, 11)]
    assert [outcome.status for outcome in outcomes] == ["ok", "ok", "crash"] + ["ok"] * 7
    assert words in outcomes[2].message
    assert len({outcome.kernel_metadata["pid"] for outcome in outcomes if outcome.status == "ok"}) == 2


def test_a_slow_compile_is_killed_with_its_children(attempt, origin, marker):
    outcome = attempt("slow compiler", timeout_s=2)
    assert (outcome.status, outcome.phase, outcome.timeout_s) == ("timeout", "compile", 2)
    # A fork server stays.
    wait_until(lambda: len(processes_with(marker)) <= isinstance(origin, ForkServer))


def test_a_fork_server_that_dies_is_replaced(marker):
    server = ForkServer(int, {"MARKER": marker})
    server._process.kill()
    server._process.wait()
    worker = RestartingWorker(functools.partial(Server, 0), server)
    assert worker.try_config(methodcaller("job", "fine"), timeout_s=60, phase="compile").status == "ok"
    assert "signal 6" in worker.try_config(methodcaller("job", "abort"), timeout_s=60, phase="compile").message
    worker.close()
    server.close()


def test_a_hang_is_told_apart_and_work_goes_on(attempt):
    outcome = attempt("hang", timeout_s=1)
    assert (outcome.status, outcome.phase) == ("timeout", "run")
    assert attempt("fine").status == "ok"


@pytest.mark.parametrize("attempt", [2], indirect=True)
def test_start_up_does_not_count(attempt):
    assert attempt("fine", timeout_s=1).status == "ok"


@pytest.mark.parametrize("act", ["leak", "leak until killed"])
def test_a_leak_is_not_blamed_on_the_config_that_meets_it(attempt, act):
    outcomes = [attempt(act) for _ in range(60)]
    assert {outcome.status for outcome in outcomes} == {"ok"}
    assert outcomes[48].kernel_metadata["pid"] != outcomes[49].kernel_metadata["pid"]


def test_a_config_that_exhausts_a_fresh_worker_is_blamed(attempt):
    attempt("fine")
    assert attempt("too large").status == "invalid"


def test_a_pool_replaces_a_lost_worker_with_nothing_to_prepare():
    with CompilePool(functools.partial(Server, 0), {}, 1) as pool:
        assert [pool.try_config(methodcaller("job", act), timeout_s=60).status for act in ("abort", "fine")] == [
            "crash",
            "ok",
        ]


def test_a_worker_that_cannot_start_fails_the_job():
    worker = RestartingWorker(functools.partial(Server, "never"), {})
    with pytest.raises(TunerError, match="TypeError"):
        worker.call(lambda server: server.pid())
    worker.close()
