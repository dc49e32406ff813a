"""Proposes legal, untried configs with Optuna. The study lives in memory and is rebuilt from the store's trials."""

import math
from collections.abc import Sequence

import numpy as np
import optuna
from optuna.trial import TrialState

from tuner.search.candidates import Candidates, Point
from tuner.search.guided import GuidedSampler
from tuner.search.samplers import LegalSampler, RandomSampler, TpeSampler
from tuner.search.surrogate import Evidence
from tuner_kernels.template import Config

optuna.logging.set_verbosity(optuna.logging.ERROR)

SAMPLERS: dict[str, type[LegalSampler]] = {"guided": GuidedSampler, "tpe": TpeSampler, "random": RandomSampler}


class Proposer:
    def __init__(
        self, candidates: Candidates, seed: int, sampler: str = "guided", neighbours: Sequence[Evidence] = ()
    ) -> None:
        self._candidates = candidates
        self._sampler = SAMPLERS[sampler](candidates, seed, neighbours)
        self._study = optuna.create_study(sampler=self._sampler)
        self._flying: dict[Point | None, optuna.Trial] = {}
        self.untried = np.ones(len(candidates), dtype=bool)

    def ask(self, among: np.ndarray, least_gain: float = -math.inf) -> Config | None:
        """The most promising untried config of a mask over the candidates, if it is expected to gain that much."""
        self._sampler.eligible = np.flatnonzero(self.untried & among)
        if not len(self._sampler.eligible):
            return None
        trial = self._study.ask(self._sampler.distributions)
        if self._sampler.gain < least_gain:
            self._study.tell(trial, state=TrialState.FAIL)
            return None
        point = tuple(trial.params.values())
        self._flying[point] = trial
        self._take(point)
        return self._candidates.config(point)

    def start(self, config: Config) -> None:
        """Notes that a config which was not asked for is being measured."""
        if (point := self._candidates.point(config)) is not None:
            self._study.enqueue_trial(self._params(point))
            self._flying[point] = self._study.ask(self._sampler.distributions)
            self._take(point)

    def tell(self, config: Config, us: float | None) -> None:
        """Any config's time, started or not. A failure counts as the worst, which steers the search away."""
        point, value = self._candidates.point(config), math.inf if us is None else math.log(us)
        if trial := self._flying.pop(point, None):
            self._study.tell(trial, value)
        elif point is not None:
            params, distributions = self._params(point), self._sampler.distributions
            self._study.add_trial(optuna.create_trial(params=params, distributions=distributions, value=value))
            self._take(point)

    def _take(self, point: Point) -> None:
        if (row := self._candidates.row(point)) is not None:
            self.untried[row] = False

    def _params(self, point: Point) -> dict[str, int]:
        return dict(zip(self._candidates.knobs, point, strict=True))
