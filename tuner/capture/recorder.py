"""Runs inside the user's program: launches its kernels with no autotuning, and records the first launch of each key."""

import contextlib
import copy
import dataclasses
import fcntl
import hashlib
import inspect
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from tuner.backends import interpreter_bf16, interpreter_speed
from tuner.capture import configs
from tuner.capture import folder as captures
from tuner.capture.folder import Launch
from tuner.capture.snapshot import KernelCall, Snapshot, Variant
from tuner.errors import TunerError, describe_error
from tuner.search.space import distinct
from tuner_kernels.runtime import identity, interception
from tuner_kernels.template import Config, Shape


@dataclass
class _Key:
    """What this process knows of one kernel and key."""

    configs: list[Any]  # the library's, after pruning. Those that could not be launched are dropped from the front
    folder: Path | None = None  # None if the key is not recorded
    # A launch with an empty grid cannot be checked or timed, so a later one is recorded.
    only_empty_grids: bool = False


def start() -> None:
    """Record this process's launches into the capture that $TUNER_CAPTURE names."""
    interception.install(Recorder(Path(os.environ[captures.FOLDER_VARIABLE])).handlers)


@contextlib.contextmanager
def recording(folder: Path) -> Iterator[None]:
    """Record the launches inside the `with` block."""
    previous = interception.install(Recorder(folder).handlers)
    try:
        # Dynamo would take the launches into its graph.
        with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext():
            yield
    finally:
        interception.install(previous)


class Recorder:
    """Handles a process's launches. A launch that cannot be recorded is noted in the capture, and still runs."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._options = folder, captures.read_options(folder)
        self._keys: dict[tuple[Any, ...], _Key] = {}
        self._lock = threading.RLock()
        if triton.knobs.runtime.interpret:
            # Later kernels get this one's results as their inputs.
            interpreter_bf16.patch()
            interpreter_speed.patch()
        self.handlers = interception.Handlers(self._autotuned, self._plain if self._options.plain_kernels else None)

    def _autotuned(self, autotuner: Any, _: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Launch with the first config that fits the device, without benchmarking."""
        key = self._note_call(autotuner, args, kwargs)
        while True:
            autotuner.best_config = config = key.configs[0]
            try:
                if config.pre_hook:
                    config.pre_hook(_by_name(autotuner, args, kwargs) | config.all_kwargs())
                return autotuner.fn.run(*args, **kwargs, **config.all_kwargs())
            except Exception as error:
                if len(key.configs) == 1 or not _autotuner_skips(error):
                    raise
                key.configs = key.configs[1:]

    def _plain(self, kernel: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._note_call(kernel, args, kwargs)
        return run(kernel, *args, **kwargs)

    def _note_call(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Key:
        shape = identity.launch_shape(kernel, args, kwargs)
        with self._lock:
            key = self._keys.get(name := (id(kernel), kernel, *shape.values()))
            if key is None or key.only_empty_grids:
                is_new, key = key is None, _Key(self._listed_configs(kernel, args, kwargs))
                # Nothing runs in a warm-up, and a graph capture allows no copy to the host.
                if kwargs.get("warmup") or _capturing_a_graph():
                    return key
                given = _by_name(kernel, args, kwargs)
                if is_new and len(getattr(kernel, "configs", ())) > 1:
                    # The autotuner does this after its benchmarks, which honours `reset_to_zero`.
                    kernel.pre_hook(given | key.configs[0].all_kwargs(), reset_only=True)
                key.only_empty_grids = _has_empty_grid(kernel, key.configs[0], given)
                if not key.only_empty_grids:
                    key.folder = self._record(kernel, shape, key.configs, args, kwargs)
                self._keys[name] = key
        if key.folder and not kwargs.get("warmup"):
            with contextlib.suppress(OSError):
                captures.write_private(key.folder / captures.CALLS_FILE, b".", "ab")
        return key

    def _listed_configs(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if isinstance(kernel, Autotuner):
            # A copy, since `nargs` would keep the launch's tensors in memory for the rest of the program.
            pruner = copy.copy(kernel)
            pruner.nargs = dict(zip(kernel.arg_names, args, strict=False))
            return list(pruner.prune_configs(kwargs) if len(kernel.configs) > 1 else kernel.configs)
        given, wanted = _by_name(kernel, args, kwargs), {name.lower() for name in self._options.settings}
        # An argument can be a knob only if the grid is a function, which then follows its value.
        knobs = [name for name in identity.key_names(kernel) if name.lower() in wanted and name in given]
        values = {name: given[name] for name in knobs if callable(given["grid"])}
        stages = 3 if triton.knobs.runtime.interpret or torch.version.cuda else 2
        return [triton.Config(values, given.get("num_warps") or 4, given.get("num_stages", stages))]

    def _record(self, kernel: Any, shape: Shape, listed: list[Any], args: Any, kwargs: dict[str, Any]) -> Path | None:
        """Save the launch, unless another process has. Return its folder."""
        if not captures.matches(name := identity.kernel_name(kernel), self._options.patterns):
            return None
        version = identity.kernel_version(kernel)
        folder = self._folder / hashlib.sha256(repr((name, version, shape)).encode()).hexdigest()[: captures.ID_DIGITS]
        # With no space left even for the note, the program must still go on.
        with contextlib.suppress(OSError), (self._folder / captures.OPTIONS_FILE).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if folder.exists():
                return folder
            folder.mkdir(mode=0o700)
            try:
                added = self._added_configs(kernel, listed, args, kwargs)
                self._save(folder, kernel, shape, listed, added, _by_name(kernel, args, kwargs))
            except Exception as error:
                for file in folder.iterdir():
                    file.unlink()
                reason = str(error) if isinstance(error, TunerError) else describe_error(error)
                captures.write_private(folder / captures.SKIPPED_FILE, f"{name}: {reason}")
        return folder

    def _save(
        self, folder: Path, kernel: Any, shape: Shape, listed: list[Any], added: list[Any], given: dict[str, Any]
    ) -> None:
        knobs = distinct(map(identity.knobs_of, listed))
        variants: dict[str, Variant] = {}
        for config in listed + added:
            # A grid or a heuristic may refuse a config that the library never meant to run.
            with contextlib.suppress(*(() if config in listed[:1] else (Exception,))):
                variants.setdefault(configs.recorded_key(identity.knobs_of(config)), _variant(kernel, config, given))
        jit = identity.jit_function(kernel)
        arguments = {name: value for name, value in given.items() if name not in ("grid", "warmup")}
        snapshot = Snapshot(KernelCall(jit, arguments, variants))
        launch = Launch(
            kernel=identity.kernel_name(kernel),
            version=identity.kernel_version(kernel),
            shape=shape,
            autotuned=kernel is not jit,
            uses_dot=snapshot.uses_dot,
            storages=snapshot.storages,
            listed=[each for each in knobs if configs.recorded_key(each) in variants],
            recorded=list(map(json.loads, variants)),
        )
        used = sum(file.stat().st_size for file in self._folder.glob("*/*.bin"))
        if used + launch.nbytes > self._options.max_bytes:
            limit = f"{self._options.max_bytes / 2**20:,.0f} MiB"
            raise TunerError(f"the capture is at its limit of {limit}: raise --max-size, or narrow it with --kernel")
        if len(captures.launch_folders(self._folder)) > captures.MAX_LAUNCHES:
            raise TunerError(f"the capture is at its limit of {captures.MAX_LAUNCHES:,} keys: narrow it with --kernel")
        snapshot.write(folder)
        captures.write_private(folder / captures.CALLS_FILE, b"")
        captures.write_private(unfinished := folder / "unfinished", json.dumps(dataclasses.asdict(launch)))
        unfinished.rename(folder / captures.LAUNCH_FILE)

    def _added_configs(self, kernel: Any, listed: list[Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """Return the configs that `--set` and `--widen` may add, and that the library's pruning accepts."""
        knobs = distinct(map(identity.knobs_of, listed))
        settings = configs.own_settings(knobs, self._options.settings)
        # Each new config is a changed copy of one with the same block sizes, so it has the right `pre_hook`.
        bases = {
            _block_sizes(each): identity.config_with(each, listed) for each in configs.expand(knobs, settings, False)
        }
        bases |= {_block_sizes(identity.knobs_of(config)): config for config in reversed(listed)}
        wanted = distinct(configs.expand(knobs, settings, True) + configs.expand(knobs, {}, True))
        added = [identity.config_with(each, [bases[_block_sizes(each)]]) for each in wanted]
        if not (prune := getattr(kernel, "early_config_prune", None)):
            return added
        try:
            return list(prune(added, _by_name(kernel, args, {}), **kwargs))
        except Exception:
            return []


def _variant(kernel: Any, config: Any, given: dict[str, Any]) -> Variant:
    """Compute a config's arguments and grid. The grid function is not saved, as its closure may hold a model."""
    own = config.all_kwargs()
    inner = kernel.fn if isinstance(kernel, Autotuner) else kernel
    while isinstance(inner, Heuristics):
        for name, heuristic in inner.values.items():
            own[name] = heuristic(given | own)
        inner = inner.fn
    if inner is not identity.jit_function(kernel):
        raise TunerError(f"its autotuner wraps a {type(inner).__name__}, which cannot be launched apart from it")
    grid = given["grid"]
    if callable(grid):
        parameters = inspect.signature(inner.fn).parameters
        grid = grid({name: (given | own).get(name, parameter.default) for name, parameter in parameters.items()})
    return Variant(own, tuple(map(int, grid)), config.pre_hook)


def _has_empty_grid(kernel: Any, config: Any, given: dict[str, Any]) -> bool:
    # Any error here recurs when the launch is saved, which reports it.
    with contextlib.suppress(Exception):
        return 0 in _variant(kernel, config, given).grid
    return False


def _by_name(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(kernel.arg_names, args, strict=False)) | kwargs


def _block_sizes(knobs: Config) -> str:
    return configs.recorded_key({name: value for name, value in knobs.items() if name not in configs.WIDENED})


def _autotuner_skips(error: Exception) -> bool:
    """Return whether Triton's autotuner would go on to the next config after this error."""
    # The interpreter runs a static_assert as an assert.
    interpreted = isinstance(error, InterpreterError) and isinstance(error.__cause__, AssertionError)
    return interpreted or isinstance(error, OutOfResources | CompileTimeAssertionFailure | PTXASError)


def _capturing_a_graph() -> bool:
    gpus = [gpu for gpu in (torch.cuda, torch.xpu) if gpu.is_initialized()]
    return any(getattr(gpu, "is_current_stream_capturing", bool)() for gpu in gpus)
