import os

import pytest
import torch

GPU = "xpu" if torch.xpu.is_available() else "cuda" if torch.cuda.is_available() else None

# Triton fixes its mode on import, so one run of the tests has either a GPU or the interpreter in this process.
os.environ["TRITON_INTERPRET"] = "0" if GPU else "1"
for name in ("TUNER_TABLES", "TUNER_DB", "TUNER_MISSES", "TUNER_ALIASES"):
    os.environ.pop(name, None)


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
    """The interpreter patches all of triton.language again on each call of a helper. Once a launch is enough."""
    from triton.runtime import interpreter

    launch, call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__
    patched = set()

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call_quickly(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_quickly)
        yield


@pytest.fixture(autouse=True)
def own_device_locks(tmp_path_factory, monkeypatch):
    """Tests judge no times, so they need not wait for each other's devices."""
    monkeypatch.setattr("tuner.benchmark.device_lock.FOLDER", tmp_path_factory.getbasetemp())
