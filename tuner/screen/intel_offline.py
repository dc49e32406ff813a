"""Compiles one captured launch to SPIR-V. It runs in the offline toolchain: Triton XPU 3.3, no torch, and no tuner.

The request is pickled on stdin, and the answer into the file that the argument names.
"""

import importlib.abc
import importlib.util
import pickle
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import triton
import triton.language as tl
from triton.backends import backends
from triton.backends.compiler import GPUTarget


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for what this environment lacks, so that a file with host code in it can still be imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        return importlib.util.spec_from_loader(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: MagicMock(name=name)


def _prepare_triton(description: dict[str, Any]) -> None:
    # The backend would build a SYCL library only to name the architecture.
    parser = SimpleNamespace(parse_device_arch=lambda _: "")
    backends["intel"].compiler.__init__.__globals__["compile_module_from_src"] = lambda *_: parser
    target = GPUTarget("xpu", description, 32)
    answers = {"get_current_target": lambda: target, "get_current_device": int, "get_current_stream": int}
    triton.runtime.driver.set_active(SimpleNamespace(**answers))

    # Two things that newer kernels name: descriptors, in branches not taken here, and a scheduling hint.
    tl.make_tensor_descriptor = tl._experimental_make_tensor_descriptor
    start_range = tl.range.__init__
    tl.range.__init__ = lambda self, *args, flatten=False, **kwargs: start_range(self, *args, **kwargs)


def _load_kernel(request: dict[str, Any]) -> Any:
    absent, file = _Absent(), Path(request["file"])
    # A package's __init__ is skipped, since it leads to host code.
    for name, folders in request["packages"].items():
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = folders
        absent.exec_module(sys.modules[name])
    if "." not in request["module"]:
        sys.path.append(str(file.parent))
    spec: Any = importlib.util.spec_from_file_location(request["module"], file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.meta_path.append(absent)
    spec.loader.exec_module(module)
    sys.meta_path.remove(absent)

    kernel = getattr(module, request["kernel"])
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


def main() -> None:
    request = pickle.load(sys.stdin.buffer)
    _prepare_triton(request["target"])
    kwargs = {name: _argument(value) for name, value in request["kwargs"].items()}
    try:
        compiled = _load_kernel(request).run(*_argument(request["args"]), grid=None, warmup=True, **kwargs)
    except triton.CompilationError as error:
        # The innermost error is the one that says what is wrong.
        while isinstance(error.__cause__, triton.CompilationError):
            error = error.__cause__
        sys.exit(f"{error}\n{error.__cause__ or ''}")
    answer = compiled.asm["spv"], compiled.metadata.build_flags, compiled.metadata.shared
    Path(sys.argv[1]).write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    main()
