"""The default sampler: it proposes the config with the greatest expected gain under the surrogate."""

import functools
import math

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from tuner.search.samplers import LegalSampler
from tuner.search.surrogate import Evidence, Geometry, Surrogate, lag, prior

# These bound a proposal's time, however many trials and configs there are.
_FASTEST, _LATEST = 64, 48
_LIKELY, _NEARBY = 768, 384
# Shakes the shortlist, or it would fill with configs that the cost model cannot tell apart.
_SHAKE = 0.1
# Most failures are for want of memory or registers, so a config at least as large as one that failed likely fails too.
_FAILS_TOO = 0.9


class GuidedSampler(LegalSampler):
    def choose(self, study: optuna.Study, trial: FrozenTrial) -> int:
        states = [TrialState.COMPLETE, TrialState.RUNNING]
        own = self._evidence([each for each in study.get_trials(False, states) if each.number != trial.number])
        rows = self.chance.permutation(self.eligible) if len(self.eligible) <= _LIKELY + _NEARBY else self.eligible
        if not (len(own.lags) or self.neighbours):
            self.gain = math.inf
            return int(rows[(self._predicted[rows] + 1e-6 * self.chance.random(len(rows))).argmin()])
        surrogate = Surrogate(self._geometry, own, self.neighbours)
        if self.neighbours and len(own.lags):
            # Other studies are heeded only while they explain this one's trials better than nothing does.
            surrogate = max(surrogate, Surrogate(self._geometry, own, ()), key=lambda each: each.fit)
        if len(rows) > _LIKELY + _NEARBY:
            rows = self._shortlist(surrogate, own)
        gains = surrogate.gains(self.candidates.points[rows], self._predicted[rows], self.candidates.modelled)
        gains *= self._odds(rows, own)
        self.gain = gains.max()
        return int(rows[gains.argmax()])

    @functools.cached_property
    def _geometry(self) -> Geometry:
        return Geometry(list(self.candidates.knobs.values()))

    @functools.cached_property
    def _predicted(self) -> np.ndarray:
        return prior(self.candidates, self.candidates.points, self.candidates.costs)

    def _evidence(self, trials: list[FrozenTrial]) -> Evidence:
        """The fastest trials, the latest and those in flight, with the best first."""
        times = np.exp([math.nan if each.value is None else each.value for each in trials])
        order = np.argsort(times, kind="stable")
        kept = [*order[:_FASTEST], *np.sort(order[_FASTEST:])[-_LATEST:], *np.flatnonzero(np.isnan(times))]
        points = {index: tuple(trials[index].params[name] for name in self.distributions) for index in kept}
        # A config that is no candidate, such as one that a newer rule forbids, has no estimate.
        rows = {index: row for index, point in points.items() if (row := self.candidates.row(point)) is not None}
        times, chosen = times[list(rows)], list(rows.values())
        best = np.fmin.reduce(times, initial=math.inf)
        lags = np.where(np.isnan(times), math.nan, lag(times, best))
        return Evidence(self.candidates.points[chosen], lags, self._predicted[chosen])

    def _odds(self, rows: np.ndarray, own: Evidence) -> np.ndarray:
        """The chance that each row runs at all."""
        failed, ran = own.points[own.lags == 1], own.points[own.lags < 1]
        # Where a larger config ran, size was not the cause.
        failed = failed[(self._geometry.covers(ran, failed) < 1).all(axis=0)]
        return 1 - _FAILS_TOO * self._geometry.covers(self.candidates.points[rows], failed).max(axis=1, initial=0)

    def _shortlist(self, surrogate: Surrogate, own: Evidence) -> np.ndarray:
        """The likeliest configs by the cheap part of the surrogate, and those that differ least from the best."""
        points, shake = self.candidates.points, self.chance.random(len(self.eligible))
        rough = surrogate.rough(points, self._predicted)[self.eligible] + _SHAKE * np.log1p(-shake)
        rows = np.argpartition(rough, _LIKELY)[:_LIKELY]
        if len(own.points):
            changes = sum(column != value for column, value in zip(points.T, own.points[0], strict=True))
            rows = np.union1d(rows, np.argpartition(np.take(changes, self.eligible) + shake, _NEARBY)[:_NEARBY])
        return self.chance.permutation(self.eligible[rows])
