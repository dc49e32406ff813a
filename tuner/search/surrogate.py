"""A Gaussian process of how far each config is behind the best, with the cost model as its prior mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tuner.search.candidates import Candidates
from tuner_kernels.template import Value

# How far the cost model is expected to be off, as shares of the time: for each knob's own effect, for the knobs
# together, and in proportion to the lag that it predicts.
_EACH, _JOINT, _SLOPE = 0.05, 0.15, 0.3
_REACH = 2.0  # the doublings of knobs over which the joint effect fades
# Slow configs are timed once and lie beyond cliffs, so the further behind one is, the less it says of its neighbours.
_NOISE, _NOISE_BEHIND = 0.02, 0.4
_PRIOR_TRIALS = 5  # the weight of the figures above against the data
_UNMODELLED = 2  # how many times less sure all that is with no cost model
_AT_THE_EDGE = 0.3  # the lag expected where every knob is at an end of its range


def lag(times: np.ndarray, best: float) -> np.ndarray:
    """The share of the best speed that is lost. It is bounded, so that failures and outliers cannot swamp the rest."""
    return 1 - best / times if math.isfinite(best) else np.ones(len(times))


def prior(candidates: Candidates, points: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """The lags expected before any trial. With no cost model: people lay a range around what they expect to work."""
    if candidates.modelled:
        return lag(costs, costs.min())
    ranges = [len(values) > 2 and not isinstance(values[0], str) for values in candidates.knobs.values()]
    last = np.array([len(values) - 1 for values in candidates.knobs.values()])[ranges]
    return _AT_THE_EDGE * np.square(2 * points[:, ranges] / last - 1).sum(axis=1) / max(sum(ranges), 1)


@dataclass(frozen=True)
class Evidence:
    """One study's trials."""

    points: np.ndarray
    lags: np.ndarray  # NaN for a trial in flight
    predicted: np.ndarray  # the cost model's lags, for that study's shape
    likeness: float = 1.0  # how that study's errors correlate with ours


class Geometry:
    """Distances between a knob's values: doublings for sizes, steps for other numbers, and 1 between names."""

    def __init__(self, knobs: Sequence[Sequence[Value]]) -> None:
        self._scales = [_scale(values) for values in knobs]
        self._starts = np.cumsum([0, *map(len, knobs)])[:-1]

    def distances(self, points: np.ndarray) -> np.ndarray:
        """[every value of every knob, points]: from each value to the point's own for that knob."""
        gaps = [np.abs(scale[:, None] - scale[column]) for scale, column in zip(self._scales, points.T, strict=True)]
        # A name is the same as itself, and one step from anything else.
        same = [np.arange(len(gap))[:, None] == column for gap, column in zip(gaps, points.T, strict=True)]
        return np.where(np.concatenate(same), 0, np.nan_to_num(np.concatenate(gaps), nan=1.0)).astype(np.float32)

    def covers(self, points: np.ndarray, others: np.ndarray) -> np.ndarray:
        """[points, others]: 0 where the point has a smaller number for a knob; else 1, halved for each other name."""
        logs = [
            np.where(scale[:, None] < scale[column], -1e3, -1.0 * np.isnan(scale[:, None] - scale[column]))
            * (np.arange(len(scale))[:, None] != column)
            for scale, column in zip(self._scales, others.T, strict=True)
        ]
        return np.exp2(self.one_hot(points) @ np.concatenate(logs))

    def columns(self, points: np.ndarray) -> np.ndarray:
        return points + self._starts

    def one_hot(self, points: np.ndarray) -> np.ndarray:
        chosen = np.zeros((len(points), sum(map(len, self._scales))), dtype=np.float32)
        np.put_along_axis(chosen, self.columns(points), 1, axis=1)
        return chosen


class Surrogate:
    """Fitted to this study's trials and to other studies', each with an offset of its own."""

    def __init__(self, geometry: Geometry, own: Evidence, others: Sequence[Evidence]) -> None:
        # Trials in flight come last, so that the leading part of the factor is that of the finished ones.
        studies = [*others, own]
        order = np.argsort(np.isnan(np.concatenate([each.lags for each in studies])), kind="stable")
        points, lags, self._predicted = (
            np.concatenate([getattr(each, name) for each in studies])[order] for name in ("points", "lags", "predicted")
        )
        study = np.repeat(np.arange(len(studies)), [len(each.lags) for each in studies])[order]
        self._likeness, self._own = np.array([each.likeness for each in studies])[study], study == len(others)
        self._geometry, self._distances = geometry, geometry.distances(points)
        self._nearness = np.exp(-self._distances)

        same = study[:, None] == study
        matrix = self._covariance(points, self._predicted) * np.where(same, 1, np.outer(self._likeness, self._likeness))
        matrix += same + np.diag((_NOISE + _NOISE_BEHIND * np.nan_to_num(lags)) ** 2)
        self._whiten = np.linalg.inv(np.linalg.cholesky(matrix))
        done = np.count_nonzero(~np.isnan(lags))
        errors = self._whiten[:done, :done] @ (lags - self._predicted)[:done]
        self._weights = errors @ self._whiten[:done]
        # The log of the likelihood of this study's trials, given the others'.
        mine = self._own[:done]
        self.fit = np.log(np.diag(self._whiten)[:done][mine]).sum() - errors[mine] @ errors[mine] / 2
        # Trials cluster where the model is right, so they can show that it is worse than thought, but not better.
        self._scale = max((errors @ errors + _PRIOR_TRIALS) / (done + _PRIOR_TRIALS), 1)
        # A trial in flight is believed to turn out as predicted, so that its like is not proposed again.
        believed = self._predicted[done:] + matrix[done:] @ self._weights
        self._best = min(believed.min(initial=0.0), 0.0)

    def rough(self, points: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """The expected lag, less an offset and the joint effect. It is cheap enough for every config."""
        weights = self._weights * self._likeness
        effects = _EACH**2 * self._nearness @ weights
        slope = 1 + _SLOPE**2 * self._predicted @ weights
        return slope * predicted + sum(effects[column] for column in self._geometry.columns(points).T)

    def gains(self, points: np.ndarray, predicted: np.ndarray, modelled: bool) -> np.ndarray:
        """The expected improvement on the best config, as a share of its speed."""
        cross = self._covariance(points, predicted) * self._likeness + self._own
        spread = _EACH**2 * points.shape[1] + _JOINT**2 + (_SLOPE * predicted) ** 2 + 1
        explained = np.square(cross @ self._whiten.T).sum(axis=1)
        deviation = np.sqrt(np.maximum(spread - explained, 1e-9) * self._scale) * (1 if modelled else _UNMODELLED)
        ahead = (self._best - predicted - cross @ self._weights) / deviation
        chance = 0.5 * _erfc(-ahead / math.sqrt(2)).astype(float)
        return deviation * (ahead * chance + np.exp(-0.5 * ahead**2) / math.sqrt(2 * math.pi))

    def _covariance(self, points: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        chosen = self._geometry.one_hot(points)
        effects = _EACH**2 * (chosen @ self._nearness) + _JOINT**2 * np.exp(chosen @ self._distances / -_REACH)
        return effects + np.outer(_SLOPE**2 * predicted, self._predicted)


_erfc = np.frompyfunc(math.erfc, 1, 1)


def _scale(values: Sequence[Value]) -> np.ndarray:
    """Each value's place on a line, or NaN for a name."""
    numbers = [value for value in values if isinstance(value, int | float)]
    if numbers and min(numbers) > 0 and max(numbers) < math.inf:
        places = {value: math.log2(value) for value in numbers}
    else:
        places = {value: rank * min(1, 4 / len(numbers)) for rank, value in enumerate(sorted(numbers))}
    return np.array([places[value] if isinstance(value, int | float) else math.nan for value in values])
