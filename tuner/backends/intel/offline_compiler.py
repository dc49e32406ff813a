"""A script that compiles launches to SPIR-V, in the offline toolchain's Python: Triton XPU 3.3, no torch, no tuner.

It reads pickled requests from stdin until end of file, and pickles a response to stdout for each.
"""

import functools
import importlib.abc
import importlib.util
import os
import pickle
import sys
import traceback
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import triton
import triton.language as tl
from triton.backends import backends
from triton.backends.compiler import GPUTarget


class _MockImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Mocks the modules that this environment lacks, so that a kernel file with host code can be imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        return importlib.util.spec_from_loader(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: MagicMock(name=name)


def _prepare_triton() -> None:
    # The backend would build a SYCL library only to name the architecture.
    parser = SimpleNamespace(parse_device_arch=lambda _: "")
    backends["intel"].compiler.__init__.__globals__["compile_module_from_src"] = lambda *_: parser
    _import("offline_descriptors", Path(__file__).with_name("offline_descriptors.py")).install()
    # Accept and ignore `flatten`, a scheduling hint from later Triton versions.
    start_range = tl.range.__init__
    tl.range.__init__ = lambda self, *args, flatten=False, **kwargs: start_range(self, *args, **kwargs)


@functools.cache
def _import(name: str, file: Path) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_kernel(request: dict[str, Any]) -> Any:
    mocks, file = _MockImporter(), Path(request["file"])
    # A package's __init__ is skipped, since it imports host code.
    for name, folders in request["packages"].items():
        if name not in sys.modules:
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = folders
            mocks.exec_module(sys.modules[name])
    if "." not in request["module"] and str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    sys.meta_path.append(mocks)
    try:
        kernel = getattr(_import(request["module"], file), request["kernel"])
    finally:
        sys.meta_path.remove(mocks)
    while not isinstance(kernel, triton.JITFunction):
        kernel = kernel.fn
    return kernel


def _argument(value: Any) -> Any:
    match value:
        case {"tensor": dtype, "address": address}:
            return SimpleNamespace(dtype=dtype, data_ptr=lambda: address)
        case {"dtype": name}:
            return tl.dtype(name)
        case tuple():
            return tuple(map(_argument, value))
    return value


def _compile(request: dict[str, Any]) -> dict[str, Any]:
    target = GPUTarget("xpu", request["target"], 32)
    methods = {"get_current_target": lambda: target, "get_current_device": int, "get_current_stream": int}
    triton.runtime.driver.set_active(SimpleNamespace(**methods))
    kernel = _load_kernel(request)
    # Otherwise the kernel would reuse its last target, and keep every binary in memory.
    kernel.device_caches.clear()
    kwargs = {name: _argument(value) for name, value in request["kwargs"].items()}
    compiled = kernel.run(*_argument(request["args"]), grid=None, warmup=True, **kwargs)
    return {
        "asm": {stage: compiled.asm[stage] for stage in ("ttgir", "llir", "spv")},
        "metadata": {name: value for name, value in compiled.metadata._asdict().items() if name != "target"},
        "signature": compiled.src.signature,
    }


def _describe_error(error: BaseException) -> str:
    if not isinstance(error, triton.CompilationError):
        return "".join(traceback.format_exception(error))
    # The innermost error is the one that says what is wrong.
    while isinstance(error.__cause__, triton.CompilationError):
        error = error.__cause__
    return f"{error}\n{error.__cause__ or ''}"


def main() -> None:
    """Serves compile requests until stdin is closed."""
    # What a kernel's file or the compiler prints must stay out of the responses.
    requests, responses = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    _prepare_triton()
    while requests.peek():
        request = pickle.load(requests)
        try:
            response = _compile(request)
        except Exception as error:
            response = {"error": _describe_error(error)}
        pickle.dump(response, responses)
        responses.flush()


if __name__ == "__main__":
    main()
