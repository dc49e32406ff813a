import importlib.util
import os
import sys
from pathlib import Path

import pytest

from tuner_kernels.integrations.vllm import installed


@pytest.fixture(autouse=True)
def vllm_is_found_afresh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    installed.folder.cache_clear()
    yield
    installed.folder.cache_clear()


@pytest.fixture
def real_vllm(monkeypatch):
    """The vLLM that Python finds, or else the source that `make test-service` unpacks."""
    if not importlib.util.find_spec("vllm"):
        if not (source := Path(sys.prefix, "vllm-source")).is_dir():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs vLLM: run scripts/vllm-source {source}")
        monkeypatch.syspath_prepend(source)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


@pytest.fixture
def no_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
