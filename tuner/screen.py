"""`tuner screen`: compiles configs for a GPU that need not be present, and stores the resources that each uses."""

import dataclasses
import functools
import logging
import math
import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, field
from typing import Any

import triton
from triton.runtime.cache import triton_key

from tuner import templates
from tuner.backends import choose_target
from tuner.backends.base import USAGE_FIELDS, Target, Usage
from tuner.backends.triton_hooks import intercepted, main_launch
from tuner.benchmark.compile_pool import CompilePool, max_workers
from tuner.benchmark.compile_worker import meta_inputs, shared_memory_error
from tuner.benchmark.kernel_errors import check_toolchain, describe_launch_error
from tuner.errors import BadInput, HostFault
from tuner.search import space
from tuner.search.options import Progress
from tuner.template_checks import checked
from tuner.workloads import shapes
from tuner_db import Outcome, Screened, Screening, Store, canonical
from tuner_kernels.runtime import launch_options
from tuner_kernels.template import Config, Shape, Template
from tuner_kernels.version import template_version

log = logging.getLogger(__name__)

# In a result's `kernel_metadata`: the `Usage` fields of each launch but the main one, by the kernel's name.
OTHER_KERNELS = "other_kernels"


@dataclass(frozen=True)
class ScreenOptions:
    """The options of `tuner screen`."""

    kernel: str
    shape: str
    target: str
    db: str
    trials: int | None = None
    timeout_s: float = 300.0
    settings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    seed: int = 0


def plan(options: ScreenOptions) -> tuple[Template, Target, Shape, list[Config]]:
    """Returns what the options name, and the configs to compile."""
    template, target = templates.load(options.kernel), choose_target(options.target)
    shape = shapes.parse(template, options.shape)
    configs = _sample(space.build(template, shape, target.hardware, options.settings), options.trials, options.seed)
    return template, target, shape, configs


def run(options: ScreenOptions, progress: Progress) -> list[Screened]:
    """Returns each config's resource usage, compiling those not yet stored for this template and compiler."""
    template, target, shape, configs = plan(options)
    log.warning(
        "Compiling for %s (compiler: %s). Nothing runs, and these are not times.", target.hardware.name, target.compiler
    )

    with Store(options.db, create=True) as store, compile_pool(options.kernel, shape, target, len(configs)) as pool:
        version = pool.call(lambda worker: worker.version())
        # A search looks screenings up by architecture, whichever card they were made for.
        arch = f"{target.hardware.backend}:{target.hardware.arch}"
        screening = Screening(template.name, version, arch, target.compiler, shape)
        stored = store.screenings(template.name, screening.target)
        known = {
            canonical(each.config): each
            for found, entries in stored
            for each in entries
            # Failures are compiled again, and so are rows that lack a field which was added later.
            if found == screening and each.kernel_metadata.keys() >= set(USAGE_FIELDS)
        }
        unknown = [config for config in configs if canonical(config) not in known]
        for screened in compile_configs(pool, unknown, options.timeout_s, progress):
            # Only a baseline keeps the other kernels.
            main: Any = {name: value for name, value in screened.kernel_metadata.items() if name != OTHER_KERNELS}
            known[canonical(screened.config)] = dataclasses.replace(screened, kernel_metadata=main)
            store.record_screened(screening, known[canonical(screened.config)])
    return [known[canonical(config)] for config in configs]


def compile_pool(kernel: str, shape: Shape, target: Target, configs: int) -> "CompilePool[ScreenWorker]":
    """Returns workers for compiling this many configs of a shape."""
    factory = functools.partial(ScreenWorker, kernel, shape, target)
    return CompilePool(factory, {"TRITON_INTERPRET": "0"}, min(max_workers(reserved_cores=0), configs))


def compile_configs(
    pool: "CompilePool[ScreenWorker]", configs: Sequence[Config], timeout_s: float, progress: Progress
) -> Iterator[Screened]:
    """Compiles configs in parallel, and yields each result as it comes."""

    def screen(config: Config) -> Screened:
        outcome = pool.try_config(lambda worker: worker.screen(config), timeout_s=timeout_s)
        return Screened(config, outcome.kernel_metadata, outcome.message)

    for done, future in enumerate(as_completed([pool.threads.submit(screen, config) for config in configs]), 1):
        yield future.result()
        progress(done, len(configs), math.inf)


def as_row(screened: Screened) -> dict[str, Any]:
    """Returns a config's result as `screen --json` prints it."""
    usage = dict.fromkeys(USAGE_FIELDS) | dict(screened.kernel_metadata)
    return {"config": screened.config, **usage, "error": screened.error or None}


def _sample(configs: space.SearchSpace, count: int | None, seed: int) -> list[Config]:
    """Returns up to `count` legal configs: the default and the template's picks, then the rest in random order."""
    legal = {canonical(config): config for config in configs.legal}
    first = [key for key in map(canonical, (configs.default, *configs.picks)) if key in legal]
    return [legal[key] for key in dict.fromkeys(first + random.Random(seed).sample(list(legal), len(legal)))][:count]


class ScreenWorker:
    """Compiles one shape's configs for an offline target, in a child process."""

    def __init__(self, kernel: str, shape: Shape, target: Target) -> None:
        self._template, self._target = templates.load(kernel), target
        self._version = template_version(self._template, target.hardware.backend)
        try:
            self._inputs = meta_inputs(checked(self._template, "inputs"), shape)
        except BadInput as error:
            raise BadInput(f"screening needs `inputs` to work on meta tensors: {error}") from error
        target.open()
        # Hashing Triton is slow the first time, and must not count against the first config.
        triton_key()

    def version(self) -> str:
        """Returns the template's version on the target's backend."""
        return self._version

    def screen(self, config: Config) -> Outcome:
        """Compiles a config. The outcome's `kernel_metadata` has the `Usage` fields of the main kernel.

        If `launch` starts more kernels, it also has `OTHER_KERNELS`.
        """
        built: list[tuple[dict[str, Any], str]] = []
        usages: dict[str, Usage] = {}
        launches: Counter[str] = Counter()

        def build(kernel: Any, kwargs: dict[str, Any], launch: functools.partial[Any]) -> None:
            launches[name := kernel.fn.__name__] += 1
            if launches[name] > 1:
                name += f" (launch {launches[name]})"
            try:
                usages[name] = self._target.build(kernel, launch)
                built.append((kwargs, name))
            except Exception as error:
                check_toolchain(error, kernel, lambda: self._target.build(kernel, launch))
                raise

        start = time.perf_counter()
        try:
            with intercepted(build):
                self._template.launch(launch_options.to_triton(dict(config), triton.__version__), *self._inputs)
        except HostFault:
            raise
        except Exception as error:
            return Outcome("invalid", "compile", describe_launch_error(error, config))
        if not built:
            return Outcome("invalid", "compile", "`launch` started no Triton kernel")
        problem = shared_memory_error(
            max(usage.shared for usage in usages.values()), self._target.hardware.shared_bytes
        )
        metadata: Any = dataclasses.asdict(usages.pop(main_launch(built, config)[1]))
        if usages:
            metadata[OTHER_KERNELS] = {name: dataclasses.asdict(usage) for name, usage in usages.items()}
        return Outcome(
            "invalid" if problem else "ok",
            "compile",
            problem,
            compile_s=time.perf_counter() - start,
            kernel_metadata=metadata,
        )
