"""One shape's search: propose, measure, store, and hold the final."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Protocol

from tuner.backends.base import SHORT_KERNEL_US
from tuner.search import final
from tuner.search.agenda import Agenda, reached
from tuner.search.budget import Budget
from tuner.search.leads import Leads
from tuner.search.space import SearchSpace
from tuner_db import Outcome, Rebenchmark, Store, Study
from tuner_kernels.template import Config


class Track(final.Racetrack, Protocol):
    best_us: float

    @property
    def width(self) -> int:
        """How many trials to keep in flight."""

    def built(self) -> Sequence[Config]:
        """The configs that were compiled before this search asked for them."""

    def submit(self, config: Config) -> Future[Outcome]: ...

    def abandon(self) -> None: ...


# Told after each trial: how many have ended, how many there will be at most, and the best time so far.
Progress = Callable[[int, int, float], None]


def search(
    store: Store, study_id: int, space: SearchSpace, track: Track, budget: Budget, leads: Leads,
    progress: Progress = lambda *_: None,
) -> int:  # fmt: skip
    """Resumes the study, and returns how many configs it measured."""
    agenda = Agenda(space, store.study(study_id), budget, leads)
    track.best_us = min((trial.outcome.us or math.inf for trial in agenda.kept), default=math.inf)
    flying: dict[Future[Outcome], Config] = {}
    measured = 0
    # Even with no time left a search needs its default, or there would be nothing to compare with.
    urgent = agenda.owes_default
    while True:
        end = budget.deadline
        while len(flying) < track.width and (time.monotonic() < end or (urgent and not flying)):
            if (config := agenda.next(track.built())) is None:
                # One slow compile must not hold up a search that has a result.
                if budget.effort and track.best_us < math.inf and agenda.content:
                    end = min(end, time.monotonic() + budget.effort.patience_s)
                break
            flying[track.submit(config)] = config
        left_s = None if urgent or end == math.inf else max(end - time.monotonic(), 0)
        if not (done := wait(flying, left_s, FIRST_COMPLETED).done):
            break
        for future in done:
            config, outcome = flying.pop(future), future.result()
            store.record(study_id, config, outcome, retried=config in agenda.retries)
            agenda.tell(config, outcome.us)
            track.best_us = min(track.best_us, outcome.us or math.inf)
            urgent &= config != space.default
            measured += 1
            progress(measured, measured + len(flying) + agenda.left, track.best_us)
    track.abandon()
    if measured and (flying or agenda.left):
        progress(measured, measured, track.best_us)
    _conclude(store, store.study(study_id), space, track, budget)
    return measured


def _conclude(store: Store, study: Study, space: SearchSpace, track: Track, budget: Budget) -> None:
    held, effort = study.rebenchmark, budget.effort
    reach = held.coverage if held else None
    cut_short = time.monotonic() >= budget.deadline or len(study.trials) >= budget.trials
    if effort and not (cut_short or reached(study, space, budget)):
        reach = {"effort": effort.name, "knobs": space.knobs}
    if held and _settled(study, space):
        if reach != held.coverage:
            store.record_rebenchmark(study.id, dataclasses.replace(held, coverage=reach))
        return
    entrants = [trial for trial in study.trials if space.allows(trial.config)]
    most = effort.finalists if effort and track.best_us > SHORT_KERNEL_US else final.MOST_ENTRANTS
    if finalists := final.hold(track, entrants, space.default, lambda *trial: store.record(study.id, *trial), most):
        store.record_rebenchmark(study.id, Rebenchmark(finalists, space.default, study.trials[-1].finished_at, reach))


def _settled(study: Study, space: SearchSpace) -> bool:
    """Whether the stored final has seen every correct trial and this default, and its winner still stands."""
    held, best = study.rebenchmark, study.best
    if not (held and best and held.default == space.default and space.allows(best.config)):
        return False
    correct = [trial for trial in study.trials if trial.outcome.us]
    # A merge brings in trials that ended before this final, and that it never saw.
    fastest = min((t for t in correct if space.allows(t.config)), key=lambda trial: trial.outcome.us or math.inf)
    raced = any(finalist.config == fastest.config for finalist in held.finalists)
    return raced and all(trial.finished_at <= held.seen_until for trial in correct)
