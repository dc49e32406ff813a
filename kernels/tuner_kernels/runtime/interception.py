"""Routes the Triton launches of a whole process through handlers, to capture them or to pin their configs."""

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import triton
from torch._C._dynamo import eval_frame
from triton.runtime import Autotuner
from triton.runtime.interpreter import InterpretedFunction

from tuner_kernels.runtime.identity import jit_function

# Takes the kernel, its class's own `run`, and that method's positional and keyword arguments.
Handler = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_Function = TypeVar("_Function", bound=Callable[..., Any])

_LEFT_ALONE = "_tuner_left_alone"


class Handlers(NamedTuple):
    """What runs in place of a launch. None leaves those launches alone."""

    autotuned: Handler | None = None
    # For jit functions that have no autotuner. It costs every launch in the process a little time.
    plain: Handler | None = None


_handlers = Handlers()
# What each hook on a jit function's `run` replaced. Calling that saves passing a launch's arguments on once more.
unhooked_jit_runs: dict[Any, Callable[..., Any]] = {}


def install(handlers: Handlers) -> Handlers:
    """Use these handlers for all kernels, whenever they were or will be defined. Return the ones that they replace."""
    global _handlers
    if handlers.autotuned or handlers.plain:
        _hook_autotuners()
    if handlers.plain:
        _hook_jit_functions()
    previous, _handlers = _handlers, handlers
    return previous


def installed() -> Handlers:
    """Return the handlers in use."""
    return _handlers


def mark_configured(kernel: Any) -> None:
    """Keep the `plain` handler away from a kernel's jit function, since a wrapper chooses its config."""
    leave_alone(jit_function(kernel))


def leave_alone(kernel: Any) -> None:
    """Keep the handlers away from this autotuner or jit function."""
    setattr(kernel, _LEFT_ALONE, True)


def is_left_alone(kernel: Any) -> bool:
    """Return whether the handlers never see this kernel. Those of `tuner_kernels` look up their own configs."""
    return hasattr(kernel, _LEFT_ALONE) or str(jit_function(kernel).fn.__module__).startswith("tuner_kernels.")


@functools.cache
def _hook_autotuners() -> None:
    init = Autotuner.__init__

    @functools.wraps(init)
    def init_and_hook(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        # While it traces a launch, torch calls `triton.autotune` to hold the launch's options or pruned configs.
        caller = sys._getframe(1).f_back
        if caller and caller.f_globals.get("__name__", "").startswith("torch._higher_order_ops."):
            leave_alone(self)
        else:
            _hook_autotuner(self)

    Autotuner.__init__ = init_and_hook
    _hook_run(Autotuner)
    for each in gc.get_objects():
        if issubclass(type(each), Autotuner) and hasattr(each, "fn"):
            _hook_autotuner(each)


def _hook_autotuner(autotuner: Any) -> None:
    """Hook its class. That is checked for each new autotuner, since a library may have replaced `Autotuner.run`."""
    if jit_function(autotuner) is not autotuner:
        mark_configured(autotuner)
    for kind in type(autotuner).__mro__:
        if "run" not in vars(kind) or not issubclass(kind, Autotuner):
            continue
        # A subclass that ends in its base's `run` is left to do its own work first.
        names = getattr(getattr(vars(kind)["run"], "__code__", None), "co_names", ())
        if kind is Autotuner or not {"super", "Autotuner"} & {*names}:
            _hook_run(kind)
            return


def _hook_run(kind: Any) -> None:
    original = kind.run
    if getattr(original, "__code__", None) in _hook_codes:
        return

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (handler := _handlers.autotuned) and not hasattr(self, _LEFT_ALONE):
            return handler(self, original, args, kwargs)
        return original(self, *args, **kwargs)

    _hook_codes.add(run.__code__)
    kind.run = hidden_from_dynamo(run)


_hook_codes: set[object] = set()


@functools.cache
def _hook_jit_functions() -> None:
    def hooked(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(self: Any, *args: Any, **kwargs: Any) -> Any:
            handler = _handlers.plain
            if not handler or hasattr(self, _LEFT_ALONE) or str(self.fn.__module__).startswith("tuner_kernels."):
                return original(self, *args, **kwargs)
            return handler(self, original, args, kwargs)

        return hidden_from_dynamo(run)

    for kind in (triton.JITFunction, InterpretedFunction):
        original, kind.run = kind.run, hooked(kind.run)
        unhooked_jit_runs[kind.run] = original


def constant_under_compile(function: _Function) -> _Function:
    """Make torch.compile call a function while tracing, and keep its result as a constant of the graph.

    `torch.compiler.assume_constant_result` does the same, but imports the whole compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def hidden_from_dynamo(run: Any) -> Any:
    """Do what `torch.compiler.disable` does, for launches after a graph break. That imports the whole compiler."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(run.__code__, eval_frame._FrameExecStrategy(skip, skip))
    run._torchdynamo_disable = True
    return run
