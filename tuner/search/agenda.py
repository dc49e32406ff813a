"""What a search measures next, and when it has had enough."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tuner.search.budget import EFFORTS, Budget, Effort
from tuner.search.leads import Leads
from tuner.search.proposer import Proposer
from tuner.search.space import SearchSpace, within
from tuner_db import Outcome, Study, canonical
from tuner_kernels.template import Config

# Timing a binary that exists takes a small part of the time in which a busy pool delivers one more.
_BUILT_PRICE = 0.1
# One is timed while the next waits. More would be chosen blind, and gain nothing.
_BUILT_IN_FLIGHT = 2
_OPENING_PROPOSALS = 12
# Once the likeliest configs are built, one more compile leaves the device and the other cores waiting for it.
_LONE_COMPILE_PRICE = 2


class Agenda:
    """In order: the default, retries, earlier winners and picks, then proposals, of built configs before others."""

    def __init__(self, space: SearchSpace, study: Study, budget: Budget, leads: Leads) -> None:
        stored, candidates = study.trials, space.candidates
        due = [trial.config for trial in stored if _due_again(trial.outcome, budget)]
        self.retries = [config for config in due if config == space.default or within(space.knobs, config)]
        self.kept = [trial for trial in stored if trial.config not in self.retries]
        self.owes_default = all(trial.config != space.default for trial in self.kept)

        self._proposer = Proposer(candidates, (budget.seed + len(stored)) % 2**32, budget.sampler, leads.neighbours)
        for trial in self.kept:
            self._proposer.tell(trial.config, trial.outcome.us)
        known = {canonical(trial.config) for trial in stored}
        fresh = [config for config in _named(space, leads.first) if canonical(config) not in known]
        left = len(fresh) + int(np.count_nonzero(self._proposer.untried & ~candidates.mask(fresh + self.retries)))
        wanted = 0 if reached(study, space, budget) and not self.retries else min(budget.trials - len(stored), left)
        self._room = int(max(wanted, space.default in fresh))
        self._first = sorted(self.retries + fresh[: self._room], key=lambda config: config != space.default)
        self._room -= len(fresh[: self._room])

        self._spill_free, self._last = candidates.mask(leads.spill_free), candidates.mask(leads.last)
        # Trials of other values say little of today's.
        widened = study.rebenchmark and study.rebenchmark.coverage and not _covers(study.rebenchmark.coverage, space)
        self._trials = 0 if widened else sum(within(space.knobs, trial.config) for trial in self.kept)
        self._compiles, self._found = 0, any(trial.outcome.us for trial in self.kept)
        self._hinted = min(self._room, budget.effort.fewest if budget.effort else math.inf) / 2
        self._space, self._budget = space, budget
        self._owed: float | None = None
        self._built_flying: list[Config] = []
        self._built = 0, candidates.mask(())

    @property
    def left(self) -> int:
        """How many more trials there will be, as far as can be told."""
        effort = self._budget.effort
        compiles = max(effort.most - self._compiles - len(self._first), 0) if effort else self._room
        return len(self._first) + min(self._room, compiles)

    @property
    def content(self) -> bool:
        """Once `next` gives None: whether that is by choice, and not for want of configs or of a result."""
        return bool(self._room) and not (self._built_flying or self.retries)

    def next(self, built: Sequence[Config]) -> Config | None:
        """None if nothing is worth starting now. `built` are the configs that need no compile."""
        if self._first:
            self._proposer.start(config := self._first.pop(0))
        elif self._room and (proposal := self._propose(built)) is not None:
            config = proposal
            self._room, self._hinted = self._room - 1, self._hinted - 1
        else:
            return None
        self._trials += 1
        if config in built:
            self._built_flying.append(config)
        else:
            self._compiles += 1
        return config

    def tell(self, config: Config, us: float | None) -> None:
        self._proposer.tell(config, us)
        self._found |= us is not None
        if config in self._built_flying:
            self._built_flying.remove(config)

    def _propose(self, built: Sequence[Config]) -> Config | None:
        effort, untried = self._budget.effort, self._proposer.untried
        if built:
            if len(self._built_flying) >= _BUILT_IN_FLIGHT:
                return None
            least_gain = (effort or EFFORTS["normal"]).least_gain
            config = self._proposer.ask(self._built_mask(built), least_gain * _BUILT_PRICE)
            if config is not None:
                return config
            if self._built_flying:
                return None
        if effort and self._compiles >= effort.most:
            return None
        preferred = [self._spill_free] * (self._hinted > 0) + [~self._last]
        among = next((mask for mask in preferred if (mask & untried).any()), untried)
        if effort and self._found and self._may_stop(effort, built):
            return self._proposer.ask(among, effort.least_gain * (_LONE_COMPILE_PRICE if self._owed == 0 else 1))
        return self._proposer.ask(among)

    def _built_mask(self, built: Sequence[Config]) -> np.ndarray:
        """There may be thousands, and they seldom change between two proposals."""
        if len(built) != self._built[0]:
            self._built = len(built), self._space.candidates.mask(built)
        return self._built[1]

    def _may_stop(self, effort: Effort, built: Sequence[Config]) -> bool:
        """Other shapes' binaries stand in for most of the fewest trials, and for all if they include the likeliest."""
        if self._trials >= effort.fewest and not built:
            return True
        if built and not self._space.candidates.modelled:
            self._owed = effort.fewest / 2
        elif built and self._owed is None:
            likely = opening(self._space, self._budget)
            prepared = sum(config in built for config in likely) > len(likely) / 2
            self._owed = 0 if prepared else effort.fewest / 4
        return self._owed is not None and self._compiles >= self._owed


def opening(space: SearchSpace, budget: Budget) -> list[Config]:
    """The configs that a search of this space is likely to want built, before anything is known of it."""
    proposer, named = Proposer(space.candidates, budget.seed, budget.sampler), _named(space, [])
    for config in named:
        proposer.start(config)
    asked = (proposer.ask(proposer.untried) for _ in range(_OPENING_PROPOSALS))
    wanted = itertools.chain(named, (config for config in asked if config is not None))
    return list(itertools.islice(wanted, int(min(budget.trials, len(named) + _OPENING_PROPOSALS))))


def reached(study: Study, space: SearchSpace, budget: Budget) -> bool:
    """Whether an earlier search of at least these values ran its course, at this effort or more."""
    reach = study.rebenchmark.coverage if study.rebenchmark and study.best else None
    if not (budget.effort and reach):
        return False
    return _covers(reach, space) and EFFORTS[reach["effort"]].most >= budget.effort.most


def _covers(reach: dict[str, Any], space: SearchSpace) -> bool:
    return all(set(values) <= set(reach["knobs"].get(name, ())) for name, values in space.knobs.items())


def _named(space: SearchSpace, winners: Sequence[Config]) -> list[Config]:
    usable = [config for config in winners if within(space.knobs, config) and space.allows(config)]
    return list({canonical(config): config for config in (space.default, *usable, *space.picks)}.values())


def _due_again(outcome: Outcome, budget: Budget) -> bool:
    if outcome.status == "timeout" and (outcome.timeout_s or 0) < budget.timeout_s:
        return True
    if outcome.kernel_metadata.get("check", budget.check) != budget.check:
        return True
    return budget.retry == "all" or (budget.retry == "failed" and outcome.status != "ok")
