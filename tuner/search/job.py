"""A whole `tuner search`: checks the request, starts the workers, and searches each shape."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tuner import shapes, templates
from tuner.devices.base import Device
from tuner.errors import BadInput
from tuner.measure.bench import Bench
from tuner.search import leads, limits, loop, space
from tuner_db import Setup, Store, Study, canonical
from tuner_kernels import Template
from tuner_kernels.template import Config, Shape

log = logging.getLogger(__name__)

DEFAULT_TRIALS = {"device": 160, "interpreter": 8}


@dataclass(frozen=True)
class Request:
    kernel: str
    shapes: Sequence[str]
    db: str
    trials: int | None = None
    time_s: float | None = None  # for all shapes together
    timeout_s: float = 60.0
    exhaustive: bool = False
    settings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    retry: str | None = None
    seed: int = 0


@dataclass(frozen=True)
class Result:
    study: Study
    measured: int
    default: Config


@dataclass(frozen=True)
class Job:
    """A request that has passed its checks, with its workers running."""

    request: Request
    template: Template
    shapes: list[tuple[Shape, space.SearchSpace]]
    trials: float
    end: float
    store: Store
    bench: Bench

    def search(self, watch: Callable[[str], loop.Progress]) -> list[Result]:
        """`watch(label)` is called as each shape starts, and gives what is told of its progress."""
        request, store, bench, hardware = self.request, self.store, self.bench, self.bench.info.hardware
        earlier = store.studies(self.template.name)
        screenings = store.screenings(self.template.name, f"{hardware.backend}:{hardware.arch}")
        _announce_staleness(earlier, bench.setup)
        results: list[Result] = []
        for shape, configs in self.shapes:
            now = time.monotonic()
            deadline = now + (self.end - now) / (len(self.shapes) - len(results))
            budget = loop.Budget(self.trials, deadline, request.timeout_s, request.retry, request.seed, bench.check)
            study_id = store.begin_study(bench.setup, shapes.key_rules(self.template), shape)
            progress = watch(store.study(study_id).title)
            known = leads.gather(bench.setup, shape, configs, earlier, screenings, [r.study for r in results])
            measured = loop.search(store, study_id, configs, bench.track(shape, request.seed), budget, known, progress)
            results.append(Result(store.study(study_id), measured, configs.default))
        return results


def run(request: Request, device: Device, watch: Callable[[str], loop.Progress]) -> list[Result]:
    with started(request, device) as job:
        return job.search(watch)


@contextlib.contextmanager
def started(request: Request, device: Device) -> Iterator[Job]:
    end = time.monotonic() + (request.time_s or math.inf)
    template = templates.load(request.kernel)
    wanted = list({canonical(shape): shape for shape in (shapes.parse(template, s) for s in request.shapes)}.values())
    if device.timing == "interpreter":
        for shape in wanted:
            limits.check_interpretable(template, shape)
    unbounded = request.exhaustive or request.time_s
    trials = request.trials or (math.inf if unbounded else DEFAULT_TRIALS[device.timing])

    with Store(request.db, create=True) as store, Bench(request.kernel, device, request.timeout_s, trials) as bench:
        hardware = bench.info.hardware
        for shape in wanted:
            limits.check_fits(template, shape, hardware.name, bench.info.memory_bytes)
        spaces = [space.build(template, shape, hardware, request.settings) for shape in wanted]
        if request.exhaustive and any(each.sampled for each in spaces):
            raise BadInput(f"the space has over {space.MOST_CONFIGS:,} configs: narrow it with --set, or use --trials")
        yield Job(request, template, list(zip(wanted, spaces, strict=True)), trials, end, store, bench)


def _announce_staleness(earlier: list[Study], setup: Setup) -> None:
    outdated = [s for s in earlier if not s.stale and s.setup.device == setup.device and s.setup != setup]
    if outdated:
        before, now = dataclasses.asdict(outdated[0].setup), dataclasses.asdict(setup)
        changes = ", ".join(f"{name} {before[name]} to {now[name]}" for name in now if before[name] != now[name])
        log.warning(
            "Changed since the last search: %s. The results for %d stored shape(s) are now stale, and will not be "
            "exported: search each again to verify it.", changes, len(outdated),
        )  # fmt: skip
