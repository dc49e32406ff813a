"""The search of one shape: choose a config, measure it, store the result, and at the end re-benchmark the best."""

import itertools
import logging
import math
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

import numpy as np

from tuner.benchmark import host_faults
from tuner.benchmark.interface import Benchmarker
from tuner.search import rebenchmark
from tuner.search.options import Budget, Progress
from tuner.search.samplers import make_proposer
from tuner.search.space import SearchSpace, distinct, within
from tuner.search.stopping import EarlyStopping, RepeatedFailure, already_converged
from tuner.search.warm_start import WarmStart
from tuner_db import Outcome, Store, Study, canonical
from tuner_kernels.template import Config

log = logging.getLogger(__name__)

# One precompiled config is timed while the next waits. More would be chosen before their results are known.
_MAX_PRECOMPILED_IN_FLIGHT = 2
_INITIAL_PROPOSALS = 12
# Earlier releases could store this timer error, or a full disk, as a config's failure. Those are measured again.
_OLD_TIMER_ERROR = "RuntimeError: the device keeps giving times that are missing or not positive"


def search_shape(
    store: Store,
    study_id: int,
    space: SearchSpace,
    benchmarker: Benchmarker,
    budget: Budget,
    warm_start: WarmStart,
    progress: Progress = lambda *_: None,
) -> int:
    """Search a study's shape, going on from its stored trials. Return how many configs were measured."""
    trials = TrialQueue(space, store.study(study_id), budget, warm_start)
    pending: dict[Future[Outcome], Config] = {}
    measured, failures = 0, RepeatedFailure(space, budget)
    # Even with no time left the default must be measured, or there would be nothing to compare with.
    needs_default = trials.default_unmeasured
    while True:
        deadline = budget.deadline
        while len(pending) < benchmarker.max_in_flight and (
            time.monotonic() < deadline or (needs_default and not pending)
        ):
            if (config := trials.next(benchmarker.precompiled())) is None:
                # One slow compile must not hold up a search that has a result.
                if budget.effort and trials.best_us < math.inf and trials.converged:
                    deadline = min(deadline, time.monotonic() + budget.effort.patience_s)
                break
            pending[benchmarker.submit(config, trials.best_us)] = config
        timeout_s = None if needs_default or deadline == math.inf else max(deadline - time.monotonic(), 0)
        if not (done := wait(pending, timeout_s, FIRST_COMPLETED).done):
            break
        for future in done:
            config, outcome = pending.pop(future), future.result()
            store.record(study_id, config, outcome, retried=config in trials.retries)
            trials.tell(config, outcome.us)
            needs_default &= config != space.default
            measured += 1
            failures.add(config, outcome)
            progress(measured, measured + len(pending) + trials.remaining, trials.best_us)
        if trials.best_us == math.inf and failures.conclusive and not needs_default and (pending or trials.remaining):
            log.warning("Stopped after %d configs that all fail alike. Run it again to try more.", measured)
            break
    benchmarker.cancel_pending()
    if measured and (pending or trials.remaining):
        progress(measured, measured, trials.best_us)
    rebenchmark.choose_winner(store, store.study(study_id), space, benchmarker, budget, trials.best_us)
    return measured


class TrialQueue:
    """Decides which config is measured next.

    The default comes first, then retries, earlier winners and the template's picks. After those the sampler proposes,
    from precompiled configs before ones that need a compile.
    """

    def __init__(self, space: SearchSpace, study: Study, budget: Budget, warm_start: WarmStart) -> None:
        stored, candidates = study.trials, space.candidates
        due = [trial.config for trial in stored if _needs_retry(trial.outcome, budget)]
        # A winner from before the template gained a knob is measured again with its default, so that it can still win.
        if study.best and not study.trial(completed := space.default | study.best.config):
            due.append(completed)
        self.retries = [config for config in due if config == space.default or within(space.knobs, config)]
        kept = [trial for trial in stored if trial.config not in self.retries]
        self.default_unmeasured = all(trial.config != space.default for trial in kept)
        self.best_us = min((trial.outcome.us or math.inf for trial in kept), default=math.inf)

        seed = (budget.seed + len(stored)) % 2**32
        self._proposer = make_proposer(candidates, seed, budget.sampler, warm_start.observations)
        for trial in kept:
            self._proposer.tell(trial.config, trial.outcome.us)

        known = {canonical(trial.config) for trial in stored} | set(map(canonical, self.retries))
        seeds = [config for config in _seed_configs(space, warm_start.winners) if canonical(config) not in known]
        untried = len(seeds) + int(np.count_nonzero(self._proposer.untried & ~candidates.mask(seeds + self.retries)))
        finished = already_converged(study, space, budget) and not self.retries
        new_trials = int(max(0 if finished else min(budget.trials - len(stored), untried), space.default in seeds))
        self._queued = sorted(self.retries + seeds[:new_trials], key=lambda config: config != space.default)
        self._proposals_left = new_trials - len(seeds[:new_trials])

        self._spill_free, self._last = candidates.mask(warm_start.spill_free), candidates.mask(warm_start.last)
        # The first half of the proposals go to configs that did not spill in `tuner screen`.
        self._spill_free_left = min(self._proposals_left, budget.effort.min_trials if budget.effort else math.inf) / 2
        self._stopping = EarlyStopping(space, study, kept, budget, lambda: initial_configs(space, budget))
        self._candidates = candidates
        self._pending_precompiled: list[Config] = []
        self._precompiled_count, self._precompiled_mask = 0, candidates.mask(())

    @property
    def remaining(self) -> int:
        """The most trials that are still to be started, not counting precompiled ones."""
        compiles = max(self._stopping.compiles_left - len(self._queued), 0)
        return len(self._queued) + int(min(self._proposals_left, compiles))

    @property
    def converged(self) -> bool:
        """Whether `next` returned None by early stopping, and not for lack of configs or while awaiting a result."""
        return bool(self._proposals_left) and not (self._pending_precompiled or self.retries)

    def next(self, precompiled: Sequence[Config]) -> Config | None:
        """Return the next config to measure, or None if none is worth starting now."""
        if self._queued:
            self._proposer.mark_pending(config := self._queued.pop(0))
        elif self._proposals_left and (proposal := self._propose(precompiled)) is not None:
            config = proposal
            self._proposals_left -= 1
            self._spill_free_left -= 1
        else:
            return None
        if not (needs_compile := config not in precompiled):
            self._pending_precompiled.append(config)
        self._stopping.count_trial(needs_compile)
        return config

    def tell(self, config: Config, us: float | None) -> None:
        """Record a trial's time, which is None if it failed."""
        self._proposer.tell(config, us)
        self.best_us = min(self.best_us, us or math.inf)
        if precompiled := config in self._pending_precompiled:
            self._pending_precompiled.remove(config)
        self._stopping.count_result(us, precompiled)

    def _propose(self, precompiled: Sequence[Config]) -> Config | None:
        if precompiled and self._proposer.follows_masks:
            if len(self._pending_precompiled) >= _MAX_PRECOMPILED_IN_FLIGHT:
                return None
            # There may be thousands, and they seldom change between two proposals.
            if len(precompiled) != self._precompiled_count:
                self._precompiled_count, self._precompiled_mask = len(precompiled), self._candidates.mask(precompiled)
            config = self._proposer.ask(self._precompiled_mask, self._stopping.precompiled_threshold)
            if config is not None or self._pending_precompiled:
                return config
        if self._stopping.compiles_left <= 0:
            return None
        untried = self._proposer.untried
        if self._stopping.on_plateau(precompiled=True):
            untried = untried & ~self._precompiled_mask
        preferred = [self._spill_free] * (self._spill_free_left > 0) + [~self._last]
        among = next((mask & untried for mask in preferred if (mask & untried).any()), untried)
        # A search with no correct config yet never stops early.
        threshold = self._stopping.compile_threshold(precompiled) if self.best_us < math.inf else -math.inf
        return self._proposer.ask(among, threshold)


def initial_configs(space: SearchSpace, budget: Budget) -> list[Config]:
    """Return the configs that a search of this space is likely to try first, before it has any result."""
    if space.initial_configs is not None:
        return space.initial_configs
    # A user's sampler may keep state, so it is not asked here.
    sampler = budget.sampler if isinstance(budget.sampler, str) else "guided"
    proposer, seeds = make_proposer(space.candidates, budget.seed, sampler), _seed_configs(space, [])
    for config in seeds:
        proposer.mark_pending(config)
    proposals = (proposer.ask(proposer.untried) for _ in range(_INITIAL_PROPOSALS))
    configs = itertools.chain(seeds, (config for config in proposals if config is not None))
    return list(itertools.islice(configs, int(min(budget.trials, len(seeds) + _INITIAL_PROPOSALS))))


def _seed_configs(space: SearchSpace, winners: Sequence[Config]) -> list[Config]:
    """Return the default, the earlier winners that are legal here, and the template's picks, without repeats."""
    usable = [config for config in winners if within(space.knobs, config) and space.allows(config)]
    return distinct([space.default, *usable, *space.picks])


def _needs_retry(outcome: Outcome, budget: Budget) -> bool:
    if outcome.message == _OLD_TIMER_ERROR or host_faults.is_system_error(outcome.message):
        return True
    if outcome.status == "timeout" and (outcome.timeout_s or 0) < budget.timeout_s:
        return True
    if outcome.kernel_metadata.get("check", budget.check_version) != budget.check_version:
        return True
    return budget.retry == "all" or (budget.retry == "failed" and outcome.status != "ok")
