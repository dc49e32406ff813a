"""A Gaussian process that predicts each config's regret, with the template's cost model as its prior mean.

A config's regret is the share of the best speed that it loses: 0 for the fastest, and 1 for one that fails. The
covariance has three terms: each knob's own effect, a joint effect of all knobs, and a scale on the cost model.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tuner.search.space import Candidates
from tuner_kernels.template import Value

# The prior standard deviations of the three terms, as shares of the time.
_KNOB_STD, _JOINT_STD, _SLOPE_STD = 0.05, 0.15, 0.3
_JOINT_LENGTH_SCALE = 2.0  # in log2 of the knobs' values
# Slow configs are timed once and are often past a spill or an occupancy step, so noise grows with regret.
_NOISE, _NOISE_PER_REGRET = 0.02, 0.4
_PRIOR_WEIGHT = 5  # of the figures above against the data, in trials
_NO_COST_MODEL_FACTOR = 2  # on the predicted standard deviation
_CORNER_REGRET = 0.3  # expected with no cost model, where every knob is at an end of its range


def regret(times: np.ndarray, best: float) -> np.ndarray:
    """Return the share of the best speed that each time loses. It is at most 1, so outliers cannot swamp the fit."""
    return 1 - best / times if math.isfinite(best) else np.ones(len(times))


def prior_regret(candidates: Candidates, points: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Return the regret expected before any trial. With no cost model, the middle of each range is expected to win."""
    if candidates.has_cost_model:
        return regret(costs, costs.min())
    ranges = [len(values) > 2 and not isinstance(values[0], str) for values in candidates.knobs.values()]
    last = np.array([len(values) - 1 for values in candidates.knobs.values()])[ranges]
    return _CORNER_REGRET * np.square(2 * points[:, ranges] / last - 1).sum(axis=1) / max(sum(ranges), 1)


@dataclass(frozen=True)
class Observations:
    """One study's trials, as the Gaussian process is fitted to them."""

    points: np.ndarray  # [trials, knobs]
    regrets: np.ndarray  # NaN for a pending trial
    priors: np.ndarray  # the cost model's regrets, for that study's shape
    similarity: float = 1.0  # the correlation between that study's residuals and the current one's


class KnobDistances:
    """Measures distances between knob values: in log2 for sizes, by rank for other numbers, and 1 between names."""

    def __init__(self, knobs: Sequence[Sequence[Value]]) -> None:
        self._positions = [_positions(values) for values in knobs]
        self._starts = np.cumsum([0, *map(len, knobs)])[:-1]

    def to_values(self, points: np.ndarray) -> np.ndarray:
        """Return [all values of all knobs, points]: the distance from each value to the point's value of that knob."""
        gaps = [np.abs(line[:, None] - line[column]) for line, column in zip(self._positions, points.T, strict=True)]
        same = [np.arange(len(gap))[:, None] == column for gap, column in zip(gaps, points.T, strict=True)]
        return np.where(np.concatenate(same), 0, np.nan_to_num(np.concatenate(gaps), nan=1.0)).astype(np.float32)

    def at_least_as_large(self, points: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return [points, others]: 1 where no number of the point is smaller, else 0. Each differing name halves it."""
        logs = [
            np.where(line[:, None] < line[column], -1e3, -1.0 * np.isnan(line[:, None] - line[column]))
            * (np.arange(len(line))[:, None] != column)
            for line, column in zip(self._positions, others.T, strict=True)
        ]
        return np.exp2(self.one_hot(points) @ np.concatenate(logs))

    def columns(self, points: np.ndarray) -> np.ndarray:
        """Return the index of each of the points' values among all values of all knobs."""
        return points + self._starts

    def one_hot(self, points: np.ndarray) -> np.ndarray:
        """Return [points, all values of all knobs], with a 1 for each value that the point has."""
        encoded = np.zeros((len(points), sum(map(len, self._positions))), dtype=np.float32)
        np.put_along_axis(encoded, self.columns(points), 1, axis=1)
        return encoded


class GaussianProcess:
    """The posterior after the current study's trials and those of similar studies, each study with its own offset."""

    def __init__(self, knobs: KnobDistances, own: Observations, others: Sequence[Observations]) -> None:
        # Pending trials come last, so that the leading block of the Cholesky factor is that of the finished ones.
        studies = [*others, own]
        order = np.argsort(np.isnan(np.concatenate([each.regrets for each in studies])), kind="stable")
        points = np.concatenate([each.points for each in studies])[order]
        regrets = np.concatenate([each.regrets for each in studies])[order]
        self._priors = np.concatenate([each.priors for each in studies])[order]
        study = np.repeat(np.arange(len(studies)), [len(each.regrets) for each in studies])[order]
        self._similarity, self._is_own = np.array([each.similarity for each in studies])[study], study == len(others)
        self._knobs, self._distances = knobs, knobs.to_values(points)
        self._knob_correlation = np.exp(-self._distances)

        same_study = study[:, None] == study
        correlation = np.where(same_study, 1, np.outer(self._similarity, self._similarity))
        matrix = self._covariance(points, self._priors) * correlation
        matrix += same_study + np.diag((_NOISE + _NOISE_PER_REGRET * np.nan_to_num(regrets)) ** 2)
        self._whiten = np.linalg.inv(np.linalg.cholesky(matrix))
        done = np.count_nonzero(~np.isnan(regrets))
        residuals = self._whiten[:done, :done] @ (regrets - self._priors)[:done]
        self._weights = residuals @ self._whiten[:done]
        # Of the current study's trials, given the other studies'.
        mine = self._is_own[:done]
        self.log_likelihood = np.log(np.diag(self._whiten)[:done][mine]).sum() - residuals[mine] @ residuals[mine] / 2
        # Trials cluster where the model is right, so they may raise its variance but not lower it.
        self._variance_scale = max((residuals @ residuals + _PRIOR_WEIGHT) / (done + _PRIOR_WEIGHT), 1)
        # A pending trial is assumed to turn out as predicted, so that similar configs are not proposed too.
        pending = self._priors[done:] + matrix[done:] @ self._weights
        self._best = min(pending.min(initial=0.0), 0.0)

    def approximate_regret(self, points: np.ndarray, priors: np.ndarray) -> np.ndarray:
        """Return the posterior mean without its offset and joint term, which is cheap enough for every config."""
        weights = self._weights * self._similarity
        effects = _KNOB_STD**2 * self._knob_correlation @ weights
        slope = 1 + _SLOPE_STD**2 * self._priors @ weights
        return slope * priors + sum(effects[column] for column in self._knobs.columns(points).T)

    def expected_improvement(self, points: np.ndarray, priors: np.ndarray, has_cost_model: bool) -> np.ndarray:
        """Return each point's expected improvement on the best config, as a share of its speed."""
        cross = self._covariance(points, priors) * self._similarity + self._is_own
        variance = _KNOB_STD**2 * points.shape[1] + _JOINT_STD**2 + (_SLOPE_STD * priors) ** 2 + 1
        explained = np.square(cross @ self._whiten.T).sum(axis=1)
        std = np.sqrt(np.maximum(variance - explained, 1e-9) * self._variance_scale)
        std = std * (1 if has_cost_model else _NO_COST_MODEL_FACTOR)
        z = (self._best - priors - cross @ self._weights) / std
        probability = 0.5 * _erfc(-z / math.sqrt(2)).astype(float)
        return std * (z * probability + np.exp(-0.5 * z**2) / math.sqrt(2 * math.pi))

    def _covariance(self, points: np.ndarray, priors: np.ndarray) -> np.ndarray:
        """Return [points, trials]."""
        encoded = self._knobs.one_hot(points)
        per_knob = _KNOB_STD**2 * (encoded @ self._knob_correlation)
        joint = _JOINT_STD**2 * np.exp(encoded @ self._distances / -_JOINT_LENGTH_SCALE)
        return per_knob + joint + np.outer(_SLOPE_STD**2 * priors, self._priors)


_erfc = np.frompyfunc(math.erfc, 1, 1)


def _positions(values: Sequence[Value]) -> np.ndarray:
    """Return each of a knob's values as a position on a line, or NaN for a name."""
    numbers = [value for value in values if isinstance(value, int | float)]
    if numbers and min(numbers) > 0 and max(numbers) < math.inf:
        positions = {value: math.log2(value) for value in numbers}
    else:
        positions = {value: rank * min(1, 4 / len(numbers)) for rank, value in enumerate(sorted(numbers))}
    return np.array([positions[value] if isinstance(value, int | float) else math.nan for value in values])
