"""Launches someone else's kernel with the config that the tables hold for it, in place of its autotuner."""

import threading
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import MockTensor

from tuner_kernels.backends import hardware_of
from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import identity, launch_options, lookup
from tuner_kernels.runtime.captured_rows import CapturedRows
from tuner_kernels.runtime.interception import unhooked_jit_runs
from tuner_kernels.runtime.launch_key import LaunchKeys, device_of
from tuner_kernels.template import Shape

# The errors for which Triton's autotuner passes over a config.
_DOES_NOT_FIT = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
_ATTRIBUTE = "_tuner_launcher"
_AUTOTUNER_GLOBALS = vars(triton.runtime.autotuner)


@dataclass(slots=True)
class PinnedChoice(lookup.Choice):
    """A choice with the library's Config object, which is None for a miss. `config` holds its keyword arguments."""

    chosen: triton.Config | None = None
    # For a miss, its key in the autotuner's `cache`.
    cache_key: tuple[Any, ...] | None = None


class Launcher:
    """Runs the launches of one autotuner, or of one jit function that has none."""

    def __init__(self, kernel: Any) -> None:
        self.kernel, self.rows = kernel, CapturedRows(kernel)
        self.key = LaunchKeys(kernel).key
        # The entries of the autotuner's `cache` that came from a table.
        self._cached: dict[Hashable, triton.Config] = {}
        # Triton's autotuner keeps a launch's arguments in an attribute, so two threads must not be in it at once.
        self._autotuning = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Become None in a pickle or a deep copy of the kernel, which a lock would make impossible."""
        return type(None), ()

    def run_autotuned(self, run: Callable[..., Any], args: Any, kwargs: dict[str, Any], on_miss: str) -> Any:
        """Launch an autotuner's kernel with its row's Config. A miss goes to `run`, the autotuner's own method."""
        kernel, key = self.kernel, self.key(args, kwargs)
        choice: Any = lookup.choices.get(key) or self._first_launch(key, args, kwargs, on_miss)
        if (config := choice.chosen) is not None:
            launch = self._before_launch(config, choice.config, args, kwargs)
            try:
                result = launch(*args, **kwargs, **choice.config)
            except _DOES_NOT_FIT as error:
                if on_miss == "error":
                    raise
                self._discard_row(choice, error)
                self._drop_from_cache(args, kwargs)
            else:
                choice.calls += 1
                return result
        choice.calls += (has_choice := len(kernel.configs) > 1)
        # Triton's own `run` would only compute the key again, once it has tuned it. A library's may do more.
        is_tritons_run = getattr(run, "__globals__", None) is _AUTOTUNER_GLOBALS
        if has_choice and is_tritons_run and (config := self._autotuned_config(choice, args, kwargs)) is not None:
            knobs = config.all_kwargs()
            return self._before_launch(config, knobs, args, kwargs)(*args, **kwargs, **knobs)
        with self._autotuning:
            return run(kernel, *args, **kwargs)

    def run_plain(self, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Launch a jit function with its row's knobs in place of the caller's, or as written if it has no row."""
        key = self.key(args, kwargs)
        choice: Any = lookup.choices.get(key) or self._first_launch(key, args, kwargs, "autotune")
        if choice.chosen is not None:
            new_args, new_kwargs = overridden(self.kernel, args, kwargs, choice.config)
            try:
                result = run(self.kernel, *new_args, **new_kwargs)
            except _DOES_NOT_FIT as error:
                self._discard_row(choice, error)
            else:
                choice.calls += 1
                return result
        choice.calls += 1
        return run(self.kernel, *args, **kwargs)

    def warm_up(self, args: Any, kwargs: dict[str, Any], on_miss: str) -> list[Any] | None:
        """Compile only the config that a launch with these arguments would run. Return None if it has no row."""
        mocked = [*map(MockTensor.wrap_dtype, args)]
        choice = self.choose(hardware_of(device_of([*args, *kwargs.values()])), mocked, kwargs, on_miss)
        return None if choice.chosen is None else [self.kernel.fn.warmup(*args, **kwargs, **choice.config)]

    def choose(self, hardware: Hardware, args: Sequence[Any], kwargs: dict[str, Any], on_miss: str) -> PinnedChoice:
        """Look up a launch's config. If `on_miss` is "error", a miss of an autotuner with a choice raises."""
        shape = identity.launch_shape(self.kernel, args, kwargs)
        served, config = self.rows.find(shape, hardware, args, kwargs, nearest=on_miss == "nearest")
        if config is None and on_miss == "error" and len(getattr(self.kernel, "configs", ())) > 1:
            reason = "the library's pruning rejects the row" if served == "illegal" else "no table has a usable row"
            raise LookupError(
                f"{reason} for {self._describe(shape)} on {hardware.name}: tune that launch with `tuner tune`, or "
                "set on_miss to autotune or nearest"
            )
        knobs = config.all_kwargs() if config else {}
        return PinnedChoice(self.rows.name, shape, hardware, knobs, served, chosen=config)

    def _autotuned_config(self, choice: PinnedChoice, args: Any, kwargs: dict[str, Any]) -> triton.Config | None:
        """Return the config that the autotuner has cached for a launch with no row, or None if it has yet to tune."""
        if (key := choice.cache_key) is None:
            key = self._autotuners_key(args, kwargs)
            # If a key argument is a tensor, Triton tunes again for each new one, so that key cannot be reused.
            if not any(map(identity.dtypes_in, key)):
                choice.cache_key = key
        return self.kernel.cache.get(key)

    def _before_launch(self, config: triton.Config, knobs: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Do what the autotuner does before it launches a config, and return the function that launches."""
        self.kernel.best_config = config
        if config.pre_hook is not None:
            config.pre_hook(self._named(args, kwargs) | knobs)
        launch = self.kernel.fn.run
        unhooked = unhooked_jit_runs.get(getattr(launch, "__func__", None))
        return MethodType(unhooked, launch.__self__) if unhooked else launch

    def _first_launch(self, key: tuple[Any, ...], args: Any, kwargs: dict[str, Any], on_miss: str) -> lookup.Choice:
        with lookup.choices_lock:
            if cached := lookup.choices.get(key):
                return cached
            choice = self.choose(hardware_of(key[1]), args, kwargs, on_miss)
            if isinstance(self.kernel, Autotuner) and len(self.kernel.configs) > 1:
                _time_on_host_if_interpreted(self.kernel)
                if choice.chosen is None:
                    self._drop_from_cache(args, kwargs)
                else:
                    self._finish_as_if_tuned(choice, key[1], args, kwargs)
            return lookup.remember(key, choice)

    def _finish_as_if_tuned(
        self, choice: PinnedChoice, device: torch.device, args: Any, kwargs: dict[str, Any]
    ) -> None:
        """Do what the autotuner does after benchmarking a new key: zero `reset_to_zero`, and cache the config."""
        kernel, key = self.kernel, self._autotuners_key(args, kwargs)
        # A graph would repeat the reset at each replay.
        if key not in kernel.cache and not kwargs.get("warmup") and not _is_capturing(device):
            # Since 3.8, Triton does not benchmark the only config that pruning leaves.
            always = launch_options.version_of(triton.__version__) < (3, 8)
            if always or len(self.rows.pruned(kernel.configs, args, kwargs)) > 1:
                kernel.pre_hook(self._named(args, kwargs) | choice.config, reset_only=True)
        kernel.cache[key] = self._cached[key] = choice.chosen

    def _drop_from_cache(self, args: Any, kwargs: dict[str, Any]) -> None:
        """Make the autotuner tune this key, if its cached config came from a row that no longer serves."""
        key = self._autotuners_key(args, kwargs)
        if (config := self._cached.pop(key, None)) is not None and self.kernel.cache.get(key) is config:
            del self.kernel.cache[key]

    def _discard_row(self, choice: PinnedChoice, error: Exception) -> None:
        if choice.served == "exact":
            message = f"The row for {self._describe(choice.shape)} cannot run here, and is not used: {error}"
            warnings.warn(message, stacklevel=2)
        lookup.flush_calls(choice)
        choice.served, choice.chosen = "illegal", None

    def _autotuners_key(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        given = {name: value for name, value in self._named(args, kwargs).items() if name in self.kernel.arg_names}
        dtypes = [str(value.dtype) for value in given.values() if hasattr(value, "dtype")]
        return (*(given[name] for name in self.kernel.keys if name in given), *dtypes)

    def _named(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, args, strict=False)) | kwargs

    def _describe(self, shape: Shape) -> str:
        return f"{self.rows.name} with {', '.join(f'{name}={value}' for name, value in shape.items())}"


def launcher_of(kernel: Any) -> Launcher:
    """Return the kernel's launcher, which is kept on the kernel. A copy of a kernel gets its own."""
    launcher = kernel.__dict__.get(_ATTRIBUTE)
    if launcher is None or launcher.kernel is not kernel:
        launcher = kernel.__dict__[_ATTRIBUTE] = Launcher(kernel)
    return launcher


def overridden(
    kernel: Any, args: Sequence[Any], kwargs: dict[str, Any], knobs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return a launch's arguments with these knobs in place of any of the same name, by position or keyword."""
    new_args, new_kwargs = list(args), kwargs | knobs
    for name in knobs.keys() & kernel.arg_names[: len(args)]:
        new_args[kernel.arg_names.index(name)] = new_kwargs.pop(name)
    return new_args, new_kwargs


def _is_capturing(device: torch.device) -> bool:
    return getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)()


def _time_on_host_if_interpreted(autotuner: Any) -> None:
    """Replace Triton's own benchmarkers, which need a GPU's driver. A library's `do_bench` stays."""
    deprecated = autotuner.num_warmups is not None or autotuner.num_reps is not None or autotuner.use_cuda_graph
    own = vars(autotuner).get("do_bench") or autotuner._do_bench
    if isinstance(identity.jit_function(autotuner), InterpretedFunction) and (deprecated or not own):
        autotuner.do_bench = _host_milliseconds


def _host_milliseconds(call: Callable[[], Any], quantiles: Sequence[float]) -> list[float]:
    start = time.perf_counter()
    call()
    return [1e3 * (time.perf_counter() - start)] * len(quantiles)
