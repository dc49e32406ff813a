"""Calls the function that $TUNER_STARTUP names, just before a Python process defines its first Triton kernel.

`tuner capture` and `tuner pin` put this folder on a program's PYTHONPATH, so Python runs this file in the program and
in its child processes. It imports nothing early: the program may yet set TRITON_INTERPRET or CUDA_VISIBLE_DEVICES.
"""

import functools
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
from typing import Any

# These define kernels while they are being imported, when the startup function could not import them.
_DEPENDENCIES = ("torch", "triton", "tuner", "tuner_kernels")


class _TritonFinder:
    """Wraps `triton.jit` once Triton has been imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "triton":
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(_import_and_wrap_jit, spec.loader.exec_module)
        return spec


def _import_and_wrap_jit(execute: Any, triton: Any) -> None:
    execute(triton)
    jit = triton.jit

    @functools.wraps(jit)
    def start_and_jit(*args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] not in _DEPENDENCIES:
            _start()
        return jit(*args, **kwargs)

    triton.jit = start_and_jit


@functools.cache
def _start() -> None:
    try:
        function = pkgutil.resolve_name(os.environ["TUNER_STARTUP"])
    except ImportError as error:
        raise SystemExit(f"tuner: {sys.executable} cannot import {error.name}: install triton-tuner there") from error
    function()


def _run_next_sitecustomize() -> None:
    """Run the file of the same name that this one hides, if there is one."""
    others = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(os.path.abspath(__file__))]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if os.environ.get("TUNER_STARTUP"):
    sys.meta_path.insert(0, _TritonFinder())
_run_next_sitecustomize()
