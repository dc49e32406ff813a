"""A whole `tuner search`: checks the request, starts the workers, and searches each shape."""

import contextlib
import dataclasses
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tuner import shapes, templates
from tuner.devices.base import Device, DeviceInfo
from tuner.errors import BadInput
from tuner.measure.bench import Bench
from tuner.search import leads, limits, loop, space
from tuner.search.ahead import Lookahead
from tuner.search.budget import EFFORTS, Budget
from tuner.shapefiles.workload import Entry
from tuner_db import Setup, Store, Study, canonical
from tuner_kernels import Template
from tuner_kernels.template import Config, Shape

log = logging.getLogger(__name__)

_INTERPRETER_TRIALS = 8
# About where a data-centre GPU turns from memory-bound to compute-bound. Only the ratios of costs matter.
_FLOPS_PER_BYTE = 200
# This much of the time is split evenly, so that the rarest shape is searched too.
_EVEN_SHARE = 0.25


@dataclass(frozen=True)
class Request:
    kernel: str
    shapes: Sequence[str | Shape]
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
    counts: Sequence[int] = ()  # how often each shape is called; once, if not given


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
    shares: list[float]  # of the time, for each shape

    def search(self, watch: Callable[[str], loop.Progress]) -> list[Result]:
        """`watch(label)` is called as each shape starts, and gives what is told of its progress."""
        request, store, bench, hardware = self.request, self.store, self.bench, self.bench.info.hardware
        earlier = store.studies(self.template.name)
        screenings = store.screenings(self.template.name, f"{hardware.backend}:{hardware.arch}")
        _announce_staleness(earlier, bench.setup)
        searched = [study.shape for study in earlier if study.setup == bench.setup and study.final]
        budget = dataclasses.replace(self.budget, check=bench.check)
        order = list(range(len(self.shapes)))
        if request.time_s:
            # The first shape pays for the compiles that later ones reuse, so it should be the one with most time.
            order.sort(key=lambda place: -self.shares[place])
        queue, shares = [self.shapes[place] for place in order], [self.shares[place] for place in order]
        ahead = Lookahead(bench, queue, request.settings, budget, lambda shape: shape not in searched)
        known = {study.id: study for study in earlier}
        results: dict[int, Result] = {}
        for index, (shape, _) in enumerate(queue):
            share = dataclasses.replace(budget, deadline=_turn_ends(budget.deadline, shares[index:]))
            configs = ahead.begin(index)
            study_id = store.begin_study(bench.setup, shapes.key_rules(self.template), shape)
            progress = watch(store.study(study_id).title)
            found = leads.gather(bench.setup, shape, configs, list(known.values()), screenings)
            measured = loop.search(store, study_id, configs, bench.track(shape, request.seed), share, found, progress)
            known[study_id] = store.study(study_id)
            results[order[index]] = Result(known[study_id], measured, configs.default)
        return [results[place] for place in sorted(results)]


@dataclass(frozen=True)
class _Plan:
    """A request that has passed the checks that need no worker."""

    request: Request
    template: Template
    shapes: list[Shape]
    weights: list[float]


def requests_for(entries: Sequence[Entry], **options: Any) -> list[Request]:
    """One for each kernel."""
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.kernel, []).append(entry)
    return [
        Request(kernel, [entry.shape for entry in group], counts=[entry.count for entry in group], **options)
        for kernel, group in groups.items()
    ]


def run(request: Request, device: Device, watch: Callable[[str], loop.Progress]) -> list[Result]:
    return run_all([request], device, watch)


def run_all(requests: Sequence[Request], device: Device, watch: Callable[[str], loop.Progress]) -> list[Result]:
    """Searches several kernels in turn. The first request's limits, and its time, are for all of them."""
    budget = _budget(requests[0], device)
    plans = [_plan(request, device) for request in requests]
    flat = iter(_shares([weight for plan in plans for weight in plan.weights]))
    shares = [[next(flat) for _ in plan.shapes] for plan in plans]
    results: list[Result] = []
    for index, plan in enumerate(plans):
        deadline = _turn_ends(budget.deadline, [sum(each) for each in shares[index:]])
        with _started(plan, device, dataclasses.replace(budget, deadline=deadline), shares[index]) as job:
            if index == 0:
                # A later kernel's bad input must not wait for this one's search.
                for later in plans[1:]:
                    _spaces(later, job.bench.info)
            results += job.search(watch)
    return results


@contextlib.contextmanager
def started(request: Request, device: Device) -> Iterator[Job]:
    budget, plan = _budget(request, device), _plan(request, device)
    with _started(plan, device, budget, _shares(plan.weights)) as job:
        yield job


@contextlib.contextmanager
def _started(plan: _Plan, device: Device, budget: Budget, shares: list[float]) -> Iterator[Job]:
    request, trials = plan.request, budget.trials * len(plan.shapes)
    with Store(request.db, create=True) as store, Bench(request.kernel, device, request.timeout_s, trials) as bench:
        spaces = list(zip(plan.shapes, _spaces(plan, bench.info), strict=True))
        yield Job(request, plan.template, spaces, budget, store, bench, shares)


def _plan(request: Request, device: Device) -> _Plan:
    template = templates.load(request.kernel)
    wanted: dict[str, Shape] = {}
    counts: Counter[str] = Counter()
    for given, count in zip(request.shapes, request.counts or [1] * len(request.shapes), strict=True):
        shape = shapes.parse(template, given) if isinstance(given, str) else given
        wanted[canonical(shape)] = shape
        counts[canonical(shape)] += count
    if device.timing == "interpreter":
        for shape in wanted.values():
            limits.check_interpretable(template, shape)
    weights = [counts[key] * (_cost(template, shape) if request.time_s else 1) for key, shape in wanted.items()]
    return _Plan(request, template, list(wanted.values()), weights)


def _spaces(plan: _Plan, info: DeviceInfo) -> list[space.SearchSpace]:
    for shape in plan.shapes:
        limits.check_fits(plan.template, shape, info.hardware.name, info.memory_bytes)
    spaces = [space.build(plan.template, shape, info.hardware, plan.request.settings) for shape in plan.shapes]
    if plan.request.exhaustive and any(each.sampled for each in spaces):
        raise BadInput(f"the space has over {space.MOST_CONFIGS:,} configs: narrow it with --set, or use --trials")
    return spaces


def _cost(template: Template, shape: Shape) -> float:
    """A roofline, since the units of `Template.cost` differ between templates. With no figures, all cost the same."""
    flops = template.flops(shape) if template.flops else 0
    return max(flops, _FLOPS_PER_BYTE * template.bytes(shape) if template.bytes else 0, 1)


def _shares(weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [_EVEN_SHARE / len(weights) + (1 - _EVEN_SHARE) * weight / total for weight in weights]


def _turn_ends(deadline: float, shares: Sequence[float]) -> float:
    """When the first of these must end. What earlier turns left over, or overran, is spread over the rest."""
    now = time.monotonic()
    return now + (deadline - now) * shares[0] / sum(shares)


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
