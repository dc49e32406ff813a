"""Proposes legal, untried configs with Optuna. The study lives in memory and is rebuilt from the store's trials."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from tuner.search.space import SearchSpace, within
from tuner_db import canonical
from tuner_kernels.template import Config

optuna.logging.set_verbosity(optuna.logging.ERROR)

_RANDOM_TRIALS = 8


class Proposer:
    """Optuna sees each knob as the index of its value, so that ordered values are neighbours."""

    def __init__(self, space: SearchSpace, seed: int) -> None:
        self._knobs, self._legal = space.knobs, space.legal
        self._distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(range(len(values)))
            if any(isinstance(value, str) for value in values)
            else IntDistribution(0, len(values) - 1)
            for name, values in space.knobs.items()
        }
        points = np.array([list(self._indices(config).values()) for config in space.legal])
        self._sampler = _LegalTpe(self._distributions, points, seed)
        self._study = optuna.create_study(sampler=self._sampler)
        self._asked: dict[str, optuna.Trial] = {}

    def subset(self, configs: Iterable[Config]) -> np.ndarray:
        """A mask over the legal configs, for `ask`."""
        wanted = set(map(canonical, configs))
        return np.array([bool(wanted) and canonical(config) in wanted for config in self._legal])

    def ask(self, *preferred: np.ndarray) -> Config | None:
        """From the first subset that has an untried config, or else from all. None when every one has been tried."""
        untried = self._sampler.untried
        self._sampler.eligible = next((untried & mask for mask in preferred if (untried & mask).any()), untried)
        if not untried.any():
            return None
        trial = self._study.ask(self._distributions)
        config = {name: values[trial.params[name]] for name, values in self._knobs.items()}
        self._asked[canonical(config)] = trial
        self.exclude(config)
        return config

    def exclude(self, config: Config) -> None:
        if within(self._knobs, config):
            self._sampler.exclude(list(self._indices(config).values()))

    def tell(self, config: Config, us: float | None) -> None:
        """Any config's time, asked for or not. A failure counts as the worst, which steers the search away."""
        value = math.inf if us is None else math.log(us)
        if trial := self._asked.pop(canonical(config), None):
            self._study.tell(trial, value)
        elif within(self._knobs, config):
            self.exclude(config)
            params = self._indices(config)
            self._study.add_trial(optuna.create_trial(params=params, distributions=self._distributions, value=value))

    def _indices(self, config: Config) -> dict[str, int]:
        return {name: values.index(config[name]) for name, values in self._knobs.items()}


class _LegalTpe(optuna.samplers.BaseSampler):
    """TPE's suggestion, moved to the nearest point that is legal and untried."""

    def __init__(self, distributions: dict[str, BaseDistribution], points: np.ndarray, seed: int) -> None:
        self._distributions = distributions
        self._points = points
        self._chance = np.random.default_rng(seed)
        self._tpe = optuna.samplers.TPESampler(seed=seed, n_startup_trials=0)
        self.untried = self.eligible = np.ones(len(points), dtype=bool)

    def exclude(self, point: list[int]) -> None:
        self.untried &= (self._points != point).any(axis=1)

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, BaseDistribution]:
        return self._distributions

    def sample_relative(self, study: Any, trial: Any, search_space: dict[str, BaseDistribution]) -> dict[str, Any]:
        candidates = self._points[self.eligible]
        distance = self._chance.random(len(candidates))
        if len(study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])) >= _RANDOM_TRIALS:
            varied = {name: kind for name, kind in search_space.items() if not kind.single()}
            wish = self._tpe.sample_relative(study, trial, varied)
            distance += np.square(candidates - [wish.get(name, 0) for name in search_space]).sum(axis=1)
        return dict(zip(search_space, candidates[distance.argmin()].tolist(), strict=True))

    def sample_independent(self, study: Any, trial: Any, param_name: str, param_distribution: Any) -> Any:
        raise AssertionError(f"{param_name} is outside the space that is sampled as a whole")
