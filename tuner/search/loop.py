"""One shape's search: propose, measure, store, and hold the final."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Protocol

from tuner.search import final
from tuner.search.leads import Leads
from tuner.search.proposer import Proposer
from tuner.search.space import SearchSpace, within
from tuner_db import Final, Outcome, Store, Study, Trial, canonical
from tuner_kernels.template import Config


class Track(final.Racetrack, Protocol):
    width: int  # how many trials to keep in flight
    best_us: float

    def submit(self, config: Config) -> Future[Outcome]: ...

    def abandon(self) -> None: ...


@dataclass(frozen=True)
class Budget:
    trials: float = math.inf  # distinct configs, stored ones included
    deadline: float = math.inf  # on time.monotonic()
    timeout_s: float = 0.0
    retry: str | None = None  # "failed" or "all"
    seed: int = 0
    check: str | None = None  # trials that another version of the check judged are measured again


# Told after each trial: how many have ended, how many there will be at most, and the best time so far.
Progress = Callable[[int, int, float], None]


def search(
    store: Store, study_id: int, space: SearchSpace, track: Track, budget: Budget, leads: Leads,
    progress: Progress = lambda *_: None,
) -> int:  # fmt: skip
    """Resumes the study, and returns how many configs it measured."""
    stored = store.study(study_id).trials
    agenda = _Agenda(space, stored, budget, leads)
    track.best_us = min((trial.outcome.us or math.inf for trial in agenda.kept), default=math.inf)
    flying: dict[Future[Outcome], Config] = {}
    upcoming, measured = iter(agenda), 0
    # Even with no time left a search needs its default, or there would be nothing to compare with.
    urgent = agenda.owes_default
    while True:
        in_time = time.monotonic() < budget.deadline
        while len(flying) < track.width and (in_time or (urgent and not flying)):
            if (config := next(upcoming, None)) is None:
                break
            flying[track.submit(config)] = config
        if not flying or not (in_time or urgent):
            break
        left_s = None if urgent or budget.deadline == math.inf else budget.deadline - time.monotonic()
        for future in wait(flying, left_s, FIRST_COMPLETED).done:
            config, outcome = flying.pop(future), future.result()
            store.record(study_id, config, outcome, retried=config in agenda.retries)
            agenda.proposer.tell(config, outcome.us)
            urgent &= config != space.default
            measured += 1
            progress(measured, agenda.size, track.best_us)
    track.abandon()

    study = store.study(study_id)
    if not _settled(study, space):
        entrants = [trial for trial in study.trials if space.allows(trial.config)]
        if finalists := final.hold(track, entrants, space.default, lambda *trial: store.record(study_id, *trial)):
            store.record_final(study_id, Final(finalists, space.default, study.trials[-1].finished_at))
    return measured


class _Agenda:
    """What to measure, in order: the default, retries, earlier winners and picks, then the proposer's configs."""

    def __init__(self, space: SearchSpace, stored: list[Trial], budget: Budget, leads: Leads) -> None:
        legal = {canonical(config) for config in (*space.legal, *space.picks)}
        due = [trial.config for trial in stored if _due_again(trial.outcome, budget)]
        self.retries = [config for config in due if config == space.default or within(space.knobs, config)]
        self.kept = [trial for trial in stored if trial.config not in self.retries]
        self.owes_default = all(trial.config != space.default for trial in self.kept)

        known = {canonical(trial.config) for trial in stored}
        wanted = {canonical(config): config for config in (space.default, *leads.first, *space.picks)}
        legal.add(canonical(space.default))
        fresh = [config for key, config in wanted.items() if key in legal - known]
        room = min(budget.trials - len(stored), len(legal - known))
        self._room = int(max(room, space.default in fresh))
        self._first = sorted(self.retries + fresh[: self._room], key=lambda config: config != space.default)
        self._leads = leads
        self.size = self._room + len(self.retries)

        self.proposer = Proposer(space, (budget.seed + len(stored)) % 2**32)
        for trial in self.kept:
            self.proposer.tell(trial.config, trial.outcome.us)
        for config in self._first:
            self.proposer.exclude(config)

    def __iter__(self) -> Iterator[Config]:
        yield from self._first
        spill_free, not_last = self.proposer.subset(self._leads.spill_free), ~self.proposer.subset(self._leads.last)
        count = self.size - len(self._first)
        for number in range(count):
            preferred = (spill_free, not_last) if number < count / 2 else (not_last,)
            if (config := self.proposer.ask(*preferred)) is not None:
                yield config


def _due_again(outcome: Outcome, budget: Budget) -> bool:
    if outcome.status == "timeout" and (outcome.timeout_s or 0) < budget.timeout_s:
        return True
    if outcome.facts.get("check", budget.check) != budget.check:
        return True
    return budget.retry == "all" or (budget.retry == "failed" and outcome.status != "ok")


def _settled(study: Study, space: SearchSpace) -> bool:
    """Whether the stored final has seen every correct trial and this default, and its winner still stands."""
    held, best = study.final, study.best
    if not (held and best and held.default == space.default and space.allows(best.config)):
        return False
    return all(trial.finished_at <= held.seen_until for trial in study.trials if trial.outcome.status == "ok")
