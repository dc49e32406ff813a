"""The devices of one model, working through a job's shapes."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tuner.fleet.base import Seat
from tuner.measure.bench import Bench
from tuner.search import leads, loop, peers
from tuner.search.ahead import Lookahead
from tuner.search.budget import Budget
from tuner.search.plan import Plan, spaces_of, turn_ends
from tuner.workloads import shapes
from tuner_db import Setup, Store, Study
from tuner_kernels import Template
from tuner_kernels.template import Config, Shape

log = logging.getLogger(__name__)

# Called as each shape starts, with its label. It gives what is told of that shape's progress.
Watch = Callable[[str], loop.Progress]


@dataclass(frozen=True)
class Result:
    study: Study
    measured: int
    default: Config


class Crew:
    """Each seat takes the next shape, and searches it to the end of its final."""

    def __init__(self, plan: Plan, store: Store, first: Seat, budget: Budget, shares: Sequence[float]) -> None:
        """`budget`'s deadline is for all shapes together, and `shares` says how they split it."""
        self._plan, self._store, self.setup = plan, store, first.setup
        self._budget = dataclasses.replace(budget, check=first.check)
        hardware, name = first.info.hardware, plan.template.name
        earlier = store.studies(name)
        _announce_staleness(earlier, self.setup)
        self._known = {study.id: study for study in earlier}
        self._screenings = store.screenings(name, f"{hardware.backend}:{hardware.arch}")

        self._order = list(range(len(plan.shapes)))
        if plan.request.time_s:
            # The first shape pays for the compiles that later ones reuse, so it should be the one with most time.
            self._order.sort(key=lambda place: -shares[place])
        spaces = spaces_of(plan, first.info)
        self._queue = [(plan.shapes[place], spaces[place]) for place in self._order]
        self._shares = [shares[place] for place in self._order]
        searched = [study.shape for study in earlier if study.setup == self.setup and study.rebenchmark]
        # Only this host's pool can be kept busy from here, and with a single worker there is never one to spare.
        self._ahead = None
        if isinstance(first, Bench) and len(first.pool) > 1:
            settings = plan.request.settings
            self._ahead = Lookahead(first, self._queue, settings, self._budget, lambda shape: shape not in searched)

        self._lock = threading.Lock()
        self._taken = self._seats = 0
        self.waited_s = 0.0  # for other searches, which is not taken from this one's time
        self._results: dict[int, Result] = {}

    @property
    def done(self) -> bool:
        return len(self._results) == len(self._queue)

    @property
    def results(self) -> list[Result]:
        # Ceilings are measured with the first shape, and on another seat a later one may end before that.
        ceilings = self._results[self._order[0]].study.ceilings
        found = (self._results[place] for place in sorted(self._results))
        return [dataclasses.replace(each, study=dataclasses.replace(each.study, ceilings=ceilings)) for each in found]

    def work(self, seat: Seat, watch: Watch) -> None:
        waited_s = seat.claim()
        with self._lock:
            if not self._seats:
                self._budget = dataclasses.replace(self._budget, deadline=self._budget.deadline + waited_s)
                self.waited_s = waited_s
            self._seats += 1
        while True:
            with self._lock:
                if (index := self._taken) == len(self._queue):
                    return
                self._taken += 1
            self._results[self._order[index]] = self._search(seat, index, watch)

    def _search(self, seat: Seat, index: int, watch: Watch) -> Result:
        store, request, (shape, space) = self._store, self._plan.request, self._queue[index]
        deadline = turn_ends(self._budget.deadline, self._shares[index:], self._seats)
        # A copy, so that its arrays go when its search ends.
        space = self._ahead.begin(index) if self._ahead else dataclasses.replace(space)
        study_id = begin_study(store, self.setup, self._plan.template, request.kernel, shape)
        progress = watch(store.study(study_id).title)
        found = leads.gather(self.setup, shape, space, list(self._known.values()), self._screenings)
        track, budget = seat.track(shape, request.seed), dataclasses.replace(self._budget, deadline=deadline)
        measured = loop.search(store, study_id, space, track, budget, found, progress)
        if request.peers and index == 0 and not self.setup.interpreted:
            store.record_ceilings(self.setup, dataclasses.asdict(seat.ceilings()))
        if request.peers:
            peers.race(store, track, store.study(study_id))
        self._known[study_id] = study = store.study(study_id)
        return Result(study, measured, space.default)


def begin_study(store: Store, setup: Setup, template: Template, source: str, shape: Shape) -> int:
    """With what readers of the database need to know of the template."""
    study_id = store.begin_study(setup, shapes.key_rules(template) | {"source": source}, shape)
    if template.flops and template.bytes:
        store.record_work(study_id, {"flops": float(template.flops(shape)), "bytes": float(template.bytes(shape))})
    return study_id


def changes(before: Setup, now: Setup) -> str:
    old, new = dataclasses.asdict(before), dataclasses.asdict(now)
    return ", ".join(f"{name} {old[name]} to {new[name]}" for name in new if old[name] != new[name])


def _announce_staleness(earlier: list[Study], setup: Setup) -> None:
    if outdated := [s for s in earlier if not s.stale and s.setup.device == setup.device and s.setup != setup]:
        log.warning(
            "Changed since the last search: %s. The results for %d stored shape(s) are now stale, and will not be "
            "exported: search each again to verify it.", changes(outdated[0].setup, setup), len(outdated),
        )  # fmt: skip
