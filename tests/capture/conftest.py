import os
import sys

import pytest

from tuner_kernels.runtime import interception


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, filter(None, sys.path))))
    yield
    interception.install(interception.Handlers())


@pytest.fixture
def on(device):
    """The options of `tune` for the device that this process uses."""
    return ("--device", "cpu", "--allow-interpreter") if device.type == "cpu" else ()
