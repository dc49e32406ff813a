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
from tuner.search.ahead import Lookahead
from tuner.search.budget import EFFORTS, Budget
from tuner_db import Setup, Store, Study, canonical
from tuner_kernels import Template
from tuner_kernels.template import Config, Shape

log = logging.getLogger(__name__)

_INTERPRETER_TRIALS = 8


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
    effort: str | None = None
    sampler: str = "guided"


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
    budget: Budget  # its deadline is for all shapes together
    store: Store
    bench: Bench

    def search(self, watch: Callable[[str], loop.Progress]) -> list[Result]:
        """`watch(label)` is called as each shape starts, and gives what is told of its progress."""
        request, store, bench, hardware = self.request, self.store, self.bench, self.bench.info.hardware
        earlier = store.studies(self.template.name)
        screenings = store.screenings(self.template.name, f"{hardware.backend}:{hardware.arch}")
        _announce_staleness(earlier, bench.setup)
        searched = [study.shape for study in earlier if study.setup == bench.setup and study.final]
        budget = dataclasses.replace(self.budget, check=bench.check)
        ahead = Lookahead(bench, self.shapes, request.settings, budget, lambda shape: shape not in searched)
        known = {study.id: study for study in earlier}
        results: list[Result] = []
        for index, (shape, _) in enumerate(self.shapes):
            now = time.monotonic()
            share = dataclasses.replace(budget, deadline=now + (budget.deadline - now) / (len(self.shapes) - index))
            configs = ahead.begin(index)
            study_id = store.begin_study(bench.setup, shapes.key_rules(self.template), shape)
            progress = watch(store.study(study_id).title)
            found = leads.gather(bench.setup, shape, configs, list(known.values()), screenings)
            measured = loop.search(store, study_id, configs, bench.track(shape, request.seed), share, found, progress)
            known[study_id] = store.study(study_id)
            results.append(Result(known[study_id], measured, configs.default))
        return results


def run(request: Request, device: Device, watch: Callable[[str], loop.Progress]) -> list[Result]:
    with started(request, device) as job:
        return job.search(watch)


@contextlib.contextmanager
def started(request: Request, device: Device) -> Iterator[Job]:
    budget = _budget(request, device)
    template = templates.load(request.kernel)
    wanted = list({canonical(shape): shape for shape in (shapes.parse(template, s) for s in request.shapes)}.values())
    if device.timing == "interpreter":
        for shape in wanted:
            limits.check_interpretable(template, shape)

    trials = budget.trials * len(wanted)
    with Store(request.db, create=True) as store, Bench(request.kernel, device, request.timeout_s, trials) as bench:
        hardware = bench.info.hardware
        for shape in wanted:
            limits.check_fits(template, shape, hardware.name, bench.info.memory_bytes)
        spaces = [space.build(template, shape, hardware, request.settings) for shape in wanted]
        if request.exhaustive and any(each.sampled for each in spaces):
            raise BadInput(f"the space has over {space.MOST_CONFIGS:,} configs: narrow it with --set, or use --trials")
        yield Job(request, template, list(zip(wanted, spaces, strict=True)), budget, store, bench)


def _budget(request: Request, device: Device) -> Budget:
    """With no limit given, a search runs at normal effort."""
    if request.effort and request.exhaustive:
        raise BadInput("--effort stops a search early, and --exhaustive tries everything: drop one")
    trials, effort = request.trials or math.inf, request.effort
    if not (request.trials or request.time_s or request.exhaustive or effort):
        trials, effort = (trials, "normal") if device.timing == "device" else (_INTERPRETER_TRIALS, None)
    deadline = time.monotonic() + (request.time_s or math.inf)
    return Budget(
        trials, deadline, request.timeout_s, request.retry, request.seed,
        effort=EFFORTS[effort] if effort else None, sampler=request.sampler,
    )  # fmt: skip


def _announce_staleness(earlier: list[Study], setup: Setup) -> None:
    outdated = [s for s in earlier if not s.stale and s.setup.device == setup.device and s.setup != setup]
    if outdated:
        before, now = dataclasses.asdict(outdated[0].setup), dataclasses.asdict(setup)
        changes = ", ".join(f"{name} {before[name]} to {now[name]}" for name in now if before[name] != now[name])
        log.warning(
            "Changed since the last search: %s. The results for %d stored shape(s) are now stale, and will not be "
            "exported: search each again to verify it.", changes, len(outdated),
        )  # fmt: skip
