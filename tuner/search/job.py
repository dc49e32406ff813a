"""A whole `tuner search`: checks the request, starts the workers, and searches each shape."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tuner import shapes
from tuner.devices.base import Device
from tuner.measure.bench import Bench
from tuner.search import leads, loop, peers, space
from tuner.search.ahead import Lookahead
from tuner.search.budget import Budget
from tuner.search.plan import Plan, Request, budget_of, planned, shares_of, spaces_of, turn_ends
from tuner_db import Setup, Store, Study
from tuner_kernels import Template
from tuner_kernels.template import Config, Shape

log = logging.getLogger(__name__)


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
            share = dataclasses.replace(budget, deadline=turn_ends(budget.deadline, shares[index:]))
            configs = ahead.begin(index)
            study_id = begin_study(store, bench.setup, self.template, request.kernel, shape)
            progress = watch(store.study(study_id).title)
            found = leads.gather(bench.setup, shape, configs, list(known.values()), screenings)
            measured = loop.search(store, study_id, configs, bench.track(shape, request.seed), share, found, progress)
            known[study_id] = store.study(study_id)
            results[order[index]] = Result(known[study_id], measured, configs.default)
        found_for = [results[place] for place in sorted(results)]
        if not request.peers:
            return found_for
        peers.measure(store, bench, [result.study for result in found_for], request.seed)
        return [dataclasses.replace(result, study=store.study(result.study.id)) for result in found_for]


def begin_study(store: Store, setup: Setup, template: Template, source: str, shape: Shape) -> int:
    """With what readers of the database need to know of the template."""
    study_id = store.begin_study(setup, shapes.key_rules(template) | {"source": source}, shape)
    if template.flops and template.bytes:
        store.record_work(study_id, {"flops": float(template.flops(shape)), "bytes": float(template.bytes(shape))})
    return study_id


def run(request: Request, device: Device, watch: Callable[[str], loop.Progress]) -> list[Result]:
    return run_all([request], device, watch)


def run_all(requests: Sequence[Request], device: Device, watch: Callable[[str], loop.Progress]) -> list[Result]:
    """Searches several kernels in turn. The first request's limits, and its time, are for all of them."""
    budget = budget_of(requests[0], device)
    plans = [planned(request, device) for request in requests]
    flat = iter(shares_of([weight for plan in plans for weight in plan.weights]))
    shares = [[next(flat) for _ in plan.shapes] for plan in plans]
    results: list[Result] = []
    for index, plan in enumerate(plans):
        deadline = turn_ends(budget.deadline, [sum(each) for each in shares[index:]])
        with _started(plan, device, dataclasses.replace(budget, deadline=deadline), shares[index]) as job:
            if index == 0:
                # A later kernel's bad input must not wait for this one's search.
                for later in plans[1:]:
                    spaces_of(later, job.bench.info)
            results += job.search(watch)
    return results


@contextlib.contextmanager
def _started(plan: Plan, device: Device, budget: Budget, shares: list[float]) -> Iterator[Job]:
    request, trials = plan.request, budget.trials * len(plan.shapes)
    with Store(request.db, create=True) as store, Bench(request.kernel, device, request.timeout_s, trials) as bench:
        spaces = list(zip(plan.shapes, spaces_of(plan, bench.info), strict=True))
        yield Job(request, plan.template, spaces, budget, store, bench, shares)


def _announce_staleness(earlier: list[Study], setup: Setup) -> None:
    outdated = [s for s in earlier if not s.stale and s.setup.device == setup.device and s.setup != setup]
    if outdated:
        before, now = dataclasses.asdict(outdated[0].setup), dataclasses.asdict(setup)
        changes = ", ".join(f"{name} {before[name]} to {now[name]}" for name in now if before[name] != now[name])
        log.warning(
            "Changed since the last search: %s. The results for %d stored shape(s) are now stale, and will not be "
            "exported: search each again to verify it.", changes, len(outdated),
        )  # fmt: skip
