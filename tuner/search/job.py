"""A whole `tuner search`: checks the request, starts the workers, and has each model of device search every shape."""

import dataclasses
import logging
import queue
import threading
from collections.abc import Sequence

from tuner.backends.base import Device
from tuner.fleet.base import Fleet, Seat
from tuner.fleet.local import Local
from tuner.search.budget import Budget
from tuner.search.crew import Crew, Result, Watch, changes
from tuner.search.plan import Plan, Request, budget_of, planned, shares_of, spaces_of, turn_ends
from tuner_db import Store

log = logging.getLogger(__name__)


def run(request: Request, device: Device, watch: Watch) -> list[Result]:
    return run_all([request], Local([device]), watch)


def run_all(requests: Sequence[Request], fleet: Fleet, watch: Watch) -> list[Result]:
    """Searches several kernels in turn. The first request's limits, and its time, are for all of them."""
    budget = budget_of(requests[0], fleet.timing)
    plans = [planned(request, fleet.timing) for request in requests]
    flat = iter(shares_of([weight for plan in plans for weight in plan.weights]))
    shares = [[next(flat) for _ in plan.shapes] for plan in plans]
    results: list[Result] = []
    for index, plan in enumerate(plans):
        own = dataclasses.replace(budget, deadline=turn_ends(budget.deadline, [sum(each) for each in shares[index:]]))
        with Store(plan.request.db, create=True) as store:
            crews = _Shift(plan, plans[index + 1 :], store, own, shares[index], watch).run(fleet)
        results += [result for crew in crews for result in crew.results]
        budget = dataclasses.replace(budget, deadline=budget.deadline + max(crew.waited_s for crew in crews))
    return results


class _Shift:
    """One kernel's search, with a thread for each seat."""

    def __init__(
        self, plan: Plan, later: Sequence[Plan], store: Store, budget: Budget, shares: list[float], watch: Watch
    ) -> None:
        self._plan, self._later, self._store, self._budget = plan, later, store, budget
        self._shares, self._watch = shares, watch
        self._crews: dict[str, Crew] = {}
        self._joined: set[Seat] = set()
        self._lock = threading.Lock()
        self._ended: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run(self, fleet: Fleet) -> list[Crew]:
        request, threads = self._plan.request, []
        try:
            with fleet.seats(request.kernel, request.timeout_s, len(self._plan.shapes), self._budget.trials) as groups:
                for seat in (seat for group in groups for seat in group):
                    threads.append(threading.Thread(target=self._sit, args=(seat,), daemon=True))
                    threads[-1].start()
                # A seat that is still waiting for its device is not needed once its model's shapes are done.
                while not self._finished(groups):
                    if error := self._ended.get():
                        raise error
        finally:
            for thread in threads:
                thread.join()
        return [self._crews[model] for model in sorted(self._crews)]

    def _finished(self, groups: Sequence[Sequence[Seat]]) -> bool:
        with self._lock:
            return all(map(self._joined.intersection, groups)) and all(crew.done for crew in self._crews.values())

    def _sit(self, seat: Seat) -> None:
        try:
            with seat:
                crew = self._crew_for(seat)
                if crew.setup == seat.setup:
                    crew.work(seat, self._watch)
                else:
                    # Their results would make each other's stale.
                    log.warning(
                        "Left out %s, which differs from its like: %s.", seat.label, changes(crew.setup, seat.setup)
                    )
        except BaseException as error:
            self._ended.put(error)
        else:
            self._ended.put(None)

    def _crew_for(self, seat: Seat) -> Crew:
        with self._lock:
            if (model := seat.setup.device) not in self._crews:
                # A later kernel's bad input must not wait for this one's search.
                for plan in self._later:
                    spaces_of(plan, seat.info)
                self._crews[model] = Crew(self._plan, self._store, seat, self._budget, self._shares)
            self._joined.add(seat)
            return self._crews[model]
