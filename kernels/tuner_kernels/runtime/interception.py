"""Routes the Triton launches of a whole process through handlers, to capture them or to pin their configs."""

import functools
import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
from triton.runtime import Autotuner
from triton.runtime.interpreter import InterpretedFunction

from tuner_kernels.runtime.identity import jit_function

# Takes the kernel, its class's own `run`, and that method's positional and keyword arguments.
Handler = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_CONFIGURED = "_tuner_configured"


class Handlers(NamedTuple):
    """What runs in place of a launch. None leaves those launches alone."""

    autotuned: Handler | None = None
    # For jit functions that have no autotuner. It costs every launch in the process a little time.
    plain: Handler | None = None


_handlers = Handlers()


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
    setattr(jit_function(kernel), _CONFIGURED, True)


@functools.cache
def _hook_autotuners() -> None:
    init = Autotuner.__init__

    @functools.wraps(init)
    def init_and_hook(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        _hook_autotuner(self)

    Autotuner.__init__ = init_and_hook
    _hook_run(Autotuner)
    for each in gc.get_objects():
        if issubclass(type(each), Autotuner) and hasattr(each, "fn"):
            _hook_autotuner(each)


def _hook_autotuner(autotuner: Any) -> None:
    """Hook its class. That is checked for each new autotuner, since a library may have replaced `Autotuner.run`."""
    if hasattr(autotuner.fn, "fn"):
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
        if handler := _handlers.autotuned:
            return handler(self, original, args, kwargs)
        return original(self, *args, **kwargs)

    _hook_codes.add(run.__code__)
    kind.run = run


_hook_codes: set[object] = set()


@functools.cache
def _hook_jit_functions() -> None:
    def hooked(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(self: Any, *args: Any, **kwargs: Any) -> Any:
            handler = _handlers.plain
            if not handler or hasattr(self, _CONFIGURED) or self.fn.__module__.startswith("tuner_kernels."):
                return original(self, *args, **kwargs)
            return handler(self, original, args, kwargs)

        return run

    for kind in (triton.JITFunction, InterpretedFunction):
        kind.run = hooked(kind.run)
