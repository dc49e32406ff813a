"""A whole `tuner screen`."""

import functools
import logging
import random
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, field

from tuner import templates
from tuner.backends import choose_target
from tuner.backends.base import USAGE_FIELDS
from tuner.benchmark.compile_pool import CompilePool, max_workers
from tuner.screen.screener import Screener
from tuner.search import space
from tuner.workloads import shapes
from tuner_db import Screened, Screening, Store, canonical
from tuner_kernels.template import Config

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    kernel: str
    shape: str
    target: str
    db: str
    trials: int | None = None
    timeout_s: float = 300.0
    settings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    seed: int = 0


def run(request: Request, progress: Callable[[int, int], None]) -> list[Screened]:
    """Each config's compile facts. Those already stored for this template and compiler are not compiled again."""
    template, target = templates.load(request.kernel), choose_target(request.target)
    shape = shapes.parse(template, request.shape)
    configs = _sample(space.build(template, shape, target.hardware, request.settings), request.trials, request.seed)
    log.warning(
        "Compiling for %s with %s. Nothing runs, and these are not times.", target.hardware.name, target.compiler
    )

    workers = min(max_workers(reserved_cores=0), len(configs))
    make_server = functools.partial(Screener, request.kernel, shape, target)
    with Store(request.db, create=True) as store, CompilePool(make_server, {"TRITON_INTERPRET": "0"}, workers) as pool:
        version = pool.call(lambda worker: worker.version())
        # A search looks screenings up by architecture, whichever card they were made for.
        arch = f"{target.hardware.backend}:{target.hardware.arch}"
        screening = Screening(template.name, version, arch, target.compiler, shape)
        stored = store.screenings(template.name, screening.target)
        known = {
            canonical(each.config): each
            for found, entries in stored
            for each in entries
            # Failures are compiled again, and so are rows from before a figure was added.
            if found == screening and each.kernel_metadata.keys() >= set(USAGE_FIELDS)
        }

        def screen(config: Config) -> Screened:
            outcome = pool.try_config(lambda worker: worker.screen(config), timeout_s=request.timeout_s)
            return Screened(config, outcome.kernel_metadata, outcome.message)

        futures = [pool.threads.submit(screen, config) for config in configs if canonical(config) not in known]
        for done, future in enumerate(as_completed(futures), 1):
            store.record_screened(screening, screened := future.result())
            known[canonical(screened.config)] = screened
            progress(done, len(futures))
    return [known[canonical(config)] for config in configs]


def _sample(configs: space.SearchSpace, count: int | None, seed: int) -> list[Config]:
    """The default and the picks where the space has them, then the rest in random order."""
    legal = {canonical(config): config for config in configs.legal}
    first = [key for key in map(canonical, (configs.default, *configs.picks)) if key in legal]
    return [legal[key] for key in dict.fromkeys(first + random.Random(seed).sample(list(legal), len(legal)))][:count]
