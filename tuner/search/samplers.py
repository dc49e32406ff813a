"""Optuna samplers that draw only from legal, untried configs. Optuna sees each knob as the index of its value."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from tuner.search.candidates import Candidates
from tuner.search.surrogate import Evidence

_RANDOM_TRIALS = 8


class LegalSampler(optuna.samplers.BaseSampler):
    def __init__(self, candidates: Candidates, seed: int, neighbours: Sequence[Evidence]) -> None:
        self.candidates, self.neighbours = candidates, neighbours
        self.chance = np.random.default_rng(seed)
        self.distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(range(len(values)))
            if any(isinstance(value, str) for value in values)
            else IntDistribution(0, len(values) - 1)
            for name, values in candidates.knobs.items()
        }
        self.eligible = np.arange(len(candidates))  # the rows that the next proposal may take
        self.gain = math.inf  # what the last proposal is expected to add to the best speed, if the sampler can tell

    @abc.abstractmethod
    def choose(self, study: optuna.Study, trial: FrozenTrial) -> int:
        """One of the eligible rows."""

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(self, study: Any, trial: Any, search_space: dict[str, BaseDistribution]) -> dict[str, Any]:
        return dict(zip(search_space, self.candidates.points[self.choose(study, trial)].tolist(), strict=True))

    def sample_independent(self, study: Any, trial: Any, param_name: str, param_distribution: Any) -> Any:
        raise AssertionError(f"{param_name} is outside the space that is sampled as a whole")


class RandomSampler(LegalSampler):
    def choose(self, study: optuna.Study, trial: FrozenTrial) -> int:
        return int(self.chance.choice(self.eligible))


class TpeSampler(RandomSampler):
    """TPE's suggestion, moved to the nearest eligible point."""

    def choose(self, study: optuna.Study, trial: FrozenTrial) -> int:
        if len(study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])) < _RANDOM_TRIALS:
            return super().choose(study, trial)
        tpe = optuna.samplers.TPESampler(seed=int(self.chance.integers(2**32)), n_startup_trials=0)
        wish = tpe.sample_relative(study, trial, {name: d for name, d in self.distributions.items() if not d.single()})
        offsets = self.candidates.points[self.eligible] - [wish.get(name, 0) for name in self.distributions]
        return int(self.eligible[(np.square(offsets).sum(axis=1) + self.chance.random(len(offsets))).argmin()])
