"""Proposes legal, untried configs through Optuna.

Each shape has an Optuna study in memory, rebuilt from the stored trials. Optuna's own storage is not used: it locks
under parallel use, and raises when a space is widened.
"""

import abc
import dataclasses
import datetime
import functools
import logging
import math
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from tuner.search.gaussian_process import GaussianProcess, KnobDistances, Observations, prior_regret, regret
from tuner.search.options import Sampler
from tuner.search.space import Candidates, Point, ordered
from tuner_db import Study
from tuner_kernels.template import Config, Value

# These bound the time of a guided proposal, however many trials and configs there are.
_FASTEST_TRIALS, _LATEST_TRIALS = 64, 48
_LIKELY_CONFIGS, _NEARBY_CONFIGS = 768, 384
# Noise on the shortlist, which would otherwise fill with configs that the cost model cannot tell apart.
_JITTER = 0.1
# Most failures are for lack of memory or registers, so a config at least as large as a failed one likely fails too.
_FAILURE_PROBABILITY = 0.9
_TPE_RANDOM_TRIALS = 8
# How often a user's sampler is asked for one proposal, before its last suggestion is moved to an eligible config.
_MAX_ASKS = 32

_STUDY_PREFIX = "triton-tuner-"
# Optuna announces every new study, and a search makes one for each shape.
logging.getLogger("optuna.storages._in_memory").addFilter(lambda record: _STUDY_PREFIX not in record.getMessage())


class Proposer(abc.ABC):
    """Proposes the configs of one search, and learns from their times."""

    # Whether `ask` keeps to its mask. A search uses masks to prefer precompiled and spill-free configs.
    follows_masks = True

    def __init__(self, candidates: Candidates) -> None:
        self._candidates = candidates
        self.untried = np.ones(len(candidates), dtype=bool)

    @abc.abstractmethod
    def ask(self, among: np.ndarray, min_improvement: float = -math.inf) -> Config | None:
        """Return an untried config from a mask over the candidates, or None if none is expected to gain that much."""

    @abc.abstractmethod
    def mark_pending(self, config: Config) -> None:
        """Record that a config which was not proposed is being measured."""

    @abc.abstractmethod
    def tell(self, config: Config, us: float | None) -> None:
        """Record any config's time, which is None if it failed."""

    def _mark_tried(self, point: Point | None) -> None:
        if (row := self._candidates.row(point)) is not None:
            self.untried[row] = False


def make_proposer(
    candidates: Candidates, seed: int, sampler: Sampler = "guided", similar: Sequence[Observations] = ()
) -> Proposer:
    """Return the proposer for one of our samplers' names, or for a user's Optuna sampler."""
    if isinstance(sampler, str):
        return BuiltinProposer(candidates, SAMPLERS[sampler](candidates, seed, similar))
    return ExternalProposer(candidates, sampler)


class BuiltinProposer(Proposer):
    """Proposes with one of our samplers. Optuna sees each knob as the index of its value, and the log of each time."""

    def __init__(self, candidates: Candidates, sampler: "LegalSampler") -> None:
        super().__init__(candidates)
        self._sampler, self._study = sampler, _new_study(sampler)
        self._pending: dict[Point | None, optuna.Trial] = {}

    def ask(self, among: np.ndarray, min_improvement: float = -math.inf) -> Config | None:
        self._sampler.eligible = np.flatnonzero(self.untried & among)
        if not len(self._sampler.eligible):
            return None
        trial = self._study.ask(self._sampler.distributions)
        if self._sampler.expected_improvement < min_improvement:
            self._study.tell(trial, state=TrialState.FAIL)
            return None
        point = tuple(trial.params.values())
        self._pending[point] = trial
        self._mark_tried(point)
        return self._candidates.config(point)

    def mark_pending(self, config: Config) -> None:
        if (point := self._candidates.point(config)) is not None:
            self._study.enqueue_trial(self._params(point))
            self._pending[point] = self._study.ask(self._sampler.distributions)
            self._mark_tried(point)

    def tell(self, config: Config, us: float | None) -> None:
        # A failure counts as the worst time, which steers the search away.
        point, value = self._candidates.point(config), math.inf if us is None else math.log(us)
        if trial := self._pending.pop(point, None):
            self._study.tell(trial, value)
        elif point is not None:
            params, distributions = self._params(point), self._sampler.distributions
            self._study.add_trial(optuna.create_trial(params=params, distributions=distributions, value=value))
            self._mark_tried(point)

    def _params(self, point: Point) -> dict[str, int]:
        return dict(zip(self._candidates.knobs, point, strict=True))


class ExternalProposer(Proposer):
    """Proposes with a user's Optuna sampler, which sees each knob's real values as categories, and times in µs.

    Such a sampler does not know which configs are legal or tried. An illegal suggestion is pruned and a repeated one
    is answered from memory, and it is asked again. Configs that fail are pruned too.
    """

    follows_masks = False

    def __init__(self, candidates: Candidates, sampler: optuna.samplers.BaseSampler) -> None:
        super().__init__(candidates)
        self._distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(values) for name, values in candidates.knobs.items()
        }
        self._study = _new_study(sampler)
        # A grid sampler calls this when it has finished, and Optuna allows that only inside `optimize`.
        self._exhausted = False
        self._study.stop = lambda: setattr(self, "_exhausted", True)  # type: ignore[method-assign]
        self._pending: dict[Point | None, optuna.Trial] = {}
        self._times: dict[Point | None, float | None] = {}

    def ask(self, among: np.ndarray, min_improvement: float = -math.inf) -> Config | None:
        if not self.untried.any():
            return None
        for _ in range(_MAX_ASKS):
            if self._exhausted:
                return None
            trial = self._study.ask(self._distributions)
            point = self._candidates.point(trial.params)
            if (row := self._candidates.row(point)) is not None and self.untried[row]:
                self._pending[point] = trial
                self._mark_tried(point)
                return dict(trial.params)
            self._finish(trial, self._times.get(point))
        rows = np.flatnonzero(self.untried)
        distances = np.square(self._candidates.points[rows] - point).sum(axis=1)
        self.mark_pending(config := self._candidates.config(self._candidates.points[rows[distances.argmin()]]))
        return config

    def mark_pending(self, config: Config) -> None:
        self._mark_tried(self._candidates.point(config))

    def tell(self, config: Config, us: float | None) -> None:
        if (point := self._candidates.point(config)) is None:
            return
        self._times[point] = us
        self._mark_tried(point)
        if trial := self._pending.pop(point, None):
            self._finish(trial, us)
        else:
            state = TrialState.PRUNED if us is None else TrialState.COMPLETE
            stored = optuna.create_trial(params=config, distributions=self._distributions, value=us, state=state)
            self._study.add_trial(stored)

    def _finish(self, trial: optuna.Trial, us: float | None) -> None:
        self._study.tell(trial, us, TrialState.PRUNED if us is None else TrialState.COMPLETE)


class LegalSampler(optuna.samplers.BaseSampler):
    """The base of our samplers, which choose a whole config from a list so that it is always legal and untried."""

    def __init__(self, candidates: Candidates, seed: int, similar: Sequence[Observations]) -> None:
        self.candidates, self.similar = candidates, similar
        self.rng = np.random.default_rng(seed)
        self.distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(range(len(values)))
            if any(isinstance(value, str) for value in values)
            else IntDistribution(0, len(values) - 1)
            for name, values in candidates.knobs.items()
        }
        self.eligible = np.arange(len(candidates))  # the rows of the candidates that the next proposal may take
        self.expected_improvement = math.inf  # of the last proposal, if the sampler can tell

    @abc.abstractmethod
    def choose(self, study: optuna.Study, trial: FrozenTrial) -> int:
        """Return one of the eligible rows."""

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(self, study: Any, trial: Any, search_space: dict[str, BaseDistribution]) -> dict[str, Any]:
        return dict(zip(search_space, self.candidates.points[self.choose(study, trial)].tolist(), strict=True))

    def sample_independent(self, study: Any, trial: Any, param_name: str, param_distribution: Any) -> Any:
        raise AssertionError(f"{param_name} is outside the space that is sampled as a whole")


class RandomSampler(LegalSampler):
    """Chooses uniformly."""

    def choose(self, study: optuna.Study, trial: FrozenTrial) -> int:
        return int(self.rng.choice(self.eligible))


class TpeSampler(RandomSampler):
    """Chooses the eligible config nearest to the suggestion of Optuna's TPE sampler."""

    def choose(self, study: optuna.Study, trial: FrozenTrial) -> int:
        if len(study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])) < _TPE_RANDOM_TRIALS:
            return super().choose(study, trial)
        tpe = optuna.samplers.TPESampler(seed=int(self.rng.integers(2**32)), n_startup_trials=0)
        varying = {name: each for name, each in self.distributions.items() if not each.single()}
        suggestion = tpe.sample_relative(study, trial, varying)
        offsets = self.candidates.points[self.eligible] - [suggestion.get(name, 0) for name in self.distributions]
        return int(self.eligible[(np.square(offsets).sum(axis=1) + self.rng.random(len(offsets))).argmin()])


class GuidedSampler(LegalSampler):
    """The default sampler. It chooses the config with the highest expected improvement under our Gaussian process."""

    def choose(self, study: optuna.Study, trial: FrozenTrial) -> int:
        states = [TrialState.COMPLETE, TrialState.RUNNING]
        own = self._observations([each for each in study.get_trials(False, states) if each.number != trial.number])
        few_enough = len(self.eligible) <= _LIKELY_CONFIGS + _NEARBY_CONFIGS
        rows = self.rng.permutation(self.eligible) if few_enough else self.eligible
        if not (len(own.regrets) or self.similar):
            self.expected_improvement = math.inf
            return int(rows[(self._priors[rows] + 1e-6 * self.rng.random(len(rows))).argmin()])
        model = GaussianProcess(self._knobs, own, self.similar)
        if self.similar and len(own.regrets):
            # Similar studies are used only while they make this study's trials more likely.
            model = max(model, GaussianProcess(self._knobs, own, ()), key=lambda each: each.log_likelihood)
        if not few_enough:
            rows = self._shortlist(model, own)
        points = self.candidates.points[rows]
        improvements = model.expected_improvement(points, self._priors[rows], self.candidates.has_cost_model)
        improvements *= self._success_probability(points, own)
        self.expected_improvement = improvements.max()
        return int(rows[improvements.argmax()])

    @functools.cached_property
    def _knobs(self) -> KnobDistances:
        return KnobDistances(list(self.candidates.knobs.values()))

    @functools.cached_property
    def _priors(self) -> np.ndarray:
        return prior_regret(self.candidates, self.candidates.points, self.candidates.costs)

    def _observations(self, trials: list[FrozenTrial]) -> Observations:
        """Return the fastest trials, the latest and the pending ones, with the fastest first."""
        times = np.exp([math.nan if each.value is None else each.value for each in trials])
        order = np.argsort(times, kind="stable")
        latest = np.sort(order[_FASTEST_TRIALS:])[-_LATEST_TRIALS:]
        kept = [*order[:_FASTEST_TRIALS], *latest, *np.flatnonzero(np.isnan(times))]
        points = {index: tuple(trials[index].params[name] for name in self.distributions) for index in kept}
        # A stored config that is no longer legal has no cost estimate.
        rows = {index: row for index, point in points.items() if (row := self.candidates.row(point)) is not None}
        times, chosen = times[list(rows)], list(rows.values())
        best = np.fmin.reduce(times, initial=math.inf)
        regrets = np.where(np.isnan(times), math.nan, regret(times, best))
        return Observations(self.candidates.points[chosen], regrets, self._priors[chosen])

    def _success_probability(self, points: np.ndarray, own: Observations) -> np.ndarray:
        failed, ran = own.points[own.regrets == 1], own.points[own.regrets < 1]
        # Where a larger config ran, size was not the cause.
        failed = failed[(self._knobs.at_least_as_large(ran, failed) < 1).all(axis=0)]
        return 1 - _FAILURE_PROBABILITY * self._knobs.at_least_as_large(points, failed).max(axis=1, initial=0)

    def _shortlist(self, model: GaussianProcess, own: Observations) -> np.ndarray:
        """Return the rows with the lowest approximate regret, and those that differ least from the fastest config."""
        points, noise = self.candidates.points, self.rng.random(len(self.eligible))
        scores = model.approximate_regret(points, self._priors)[self.eligible] + _JITTER * np.log1p(-noise)
        rows = np.argpartition(scores, _LIKELY_CONFIGS)[:_LIKELY_CONFIGS]
        if len(own.points):
            changes = sum(column != value for column, value in zip(points.T, own.points[0], strict=True))
            nearby = np.argpartition(np.take(changes, self.eligible) + noise, _NEARBY_CONFIGS)[:_NEARBY_CONFIGS]
            rows = np.union1d(rows, nearby)
        return self.rng.permutation(self.eligible[rows])


SAMPLERS: dict[str, type[LegalSampler]] = {"guided": GuidedSampler, "tpe": TpeSampler, "random": RandomSampler}


def to_optuna_study(study: Study) -> optuna.Study:
    """Copy a stored study's trials into a new Optuna study, with real knob values and times in microseconds."""
    values: dict[str, list[Value]] = {}
    for trial in study.trials:
        for name, value in trial.config.items():
            values.setdefault(name, []).append(value)
    distributions = {name: CategoricalDistribution(ordered(each)) for name, each in values.items()}
    copy = optuna.create_study(study_name=f"{study.title} on {study.setup.device}", direction="minimize")
    for name, value in {**dataclasses.asdict(study.setup), "shape": study.shape}.items():
        copy.set_user_attr(name, value)
    for trial in study.trials:
        outcome = trial.outcome
        frozen = optuna.create_trial(
            params=trial.config,
            distributions={name: distributions[name] for name in trial.config},
            value=outcome.us,
            state=TrialState.FAIL if outcome.us is None else TrialState.COMPLETE,
            user_attrs={"status": outcome.status, "message": outcome.message},
        )
        frozen.datetime_complete = end = datetime.datetime.fromtimestamp(trial.finished_at)
        frozen.datetime_start = end - datetime.timedelta(seconds=outcome.compile_s + outcome.check_s + outcome.time_s)
        copy.add_trial(frozen)
    return copy


def _new_study(sampler: optuna.samplers.BaseSampler) -> optuna.Study:
    return optuna.create_study(sampler=sampler, study_name=f"{_STUDY_PREFIX}{uuid.uuid4()}")
