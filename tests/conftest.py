import contextlib
import gc
import os

import pytest
import torch

GPU = "xpu" if torch.xpu.is_available() else "cuda" if torch.cuda.is_available() else None

# Triton fixes its mode on import, so one run of the tests has either a GPU or the interpreter in this process.
os.environ["TRITON_INTERPRET"] = "0" if GPU else "1"
for name in ("TUNER_TABLES", "TUNER_DB", "TUNER_MISSES", "TUNER_ALIASES"):
    os.environ.pop(name, None)
if not GPU:
    # The tensors are small, and threads would spin on the cores that other tests are using.
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    torch.set_num_threads(1)
# torch and transformers leave a million objects, which each full collection visits.
gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Where kernels run in this process."""
    if request.param == "cpu" and GPU:
        pytest.skip("this process compiles for a GPU")
    torch.manual_seed(0)
    return torch.device("cpu" if request.param == "cpu" else GPU)


@pytest.fixture
def gpu():
    return torch.device(GPU)


@pytest.fixture(autouse=True)
def no_tables_left_over():
    yield
    from tuner_kernels.runtime import lookup, pinning, plans

    pinning.unpin()
    plans.cache.clear()
    lookup.forget()


@pytest.fixture(autouse=True, scope="session")
def quick_interpreter():
    from tuner.backends import interpreter_speed

    interpreter_speed.patch()


@pytest.fixture(autouse=True)
def own_device_locks(tmp_path_factory, monkeypatch):
    """Tests judge no times, so they need not wait for each other's devices."""
    monkeypatch.setattr("tuner.benchmark.device_lock.FOLDER", tmp_path_factory.getbasetemp())


@pytest.fixture(autouse=True, scope="session")
def forked_workers():
    """A GPU's driver does not survive a fork, so with one the workers start as they do for users."""
    from tests.forked_workers import ForkedWorkers

    with contextlib.closing(ForkedWorkers()) as workers, pytest.MonkeyPatch.context() as patch:
        if not GPU:
            patch.setattr("tuner.benchmark.process.spawn", workers.spawn)
        yield


@pytest.fixture
def spawned_workers(monkeypatch):
    """Starts each worker in a new interpreter, as it starts for users."""
    from tuner.benchmark.spawning import spawn

    monkeypatch.setattr("tuner.benchmark.process.spawn", spawn)
