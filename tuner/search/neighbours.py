"""Other studies of a template as evidence for this one, weighed by likeness."""

import math
from collections.abc import Sequence

import numpy as np

from tuner.search.space import SearchSpace
from tuner.search.surrogate import Evidence, lag, prior
from tuner_db import Setup, Study
from tuner_kernels.template import Config, Shape, Value

_MOST_STUDIES, _MOST_TRIALS = 6, 96
# Distances are in doublings of one size.
_OTHER_VALUE, _OTHER_VERSION, _OTHER_DEVICE = 2.0, 0.5, 2.0
_REACH = 5.0


def nearest(setup: Setup, shape: Shape, studies: Sequence[Study]) -> list[tuple[float, Study]]:
    """The studies most like this one, each with its likeness from 0 to 1. Interpreter times lend nothing to a GPU."""
    others = [
        (0.95 * math.exp(-_distance(setup, shape, study) / _REACH), study)
        for study in studies
        if study.setup.timing == setup.timing and (study.setup, study.shape) != (setup, shape) and study.best
    ]
    return sorted(others, key=lambda entry: -entry[0])[:_MOST_STUDIES]


def evidence(space: SearchSpace, near: Sequence[tuple[float, Study]]) -> list[Evidence]:
    found = (_evidence(space, study, likeness, _MOST_TRIALS // len(near)) for likeness, study in near)
    return [each for each in found if each]


def translated(config: Config, space: SearchSpace) -> Config:
    """The closest config in this space's terms. Other shapes and devices have other values, and other knobs."""
    return {name: _closest(config.get(name, ...), values, space.default[name]) for name, values in space.knobs.items()}


def _evidence(space: SearchSpace, study: Study, likeness: float, most: int) -> Evidence | None:
    trials = sorted(study.trials, key=lambda trial: trial.outcome.us or math.inf)
    if len(trials) > most:
        # The fastest say where to look, and a spread of the rest where not to.
        half = most // 2
        trials = trials[:half] + [trials[int(index)] for index in np.linspace(half, len(trials) - 1, most - half)]
    configs = [translated(trial.config, space) for trial in trials]
    times = np.array([trial.outcome.us or math.inf for trial in trials])
    try:
        costs = np.array([space.cost(config, study.shape) for config in configs])
    except Exception:
        # A stale study's shape may lack what today's cost model reads.
        return None
    points = np.array([space.candidates.point(config) for config in configs])
    return Evidence(points, lag(times, times.min()), prior(space.candidates, points, costs), likeness)


def _closest(value: object, values: Sequence[Value], default: Value) -> Value:
    numbers = [each for each in values if isinstance(each, int | float)]
    if value in values:
        return values[values.index(value)]
    if numbers and isinstance(value, int | float):
        return min(numbers, key=lambda each: _gap(each, value))
    return default if default in values else values[0]


def _distance(setup: Setup, shape: Shape, study: Study) -> float:
    sizes = sum(_gap(value, study.shape.get(name)) for name, value in shape.items())
    other_device = study.setup.device != setup.device
    return sizes + (_OTHER_DEVICE if other_device else _OTHER_VERSION * (study.setup != setup))


def _gap(a: Value, b: Value) -> float:
    if isinstance(a, int | float) and isinstance(b, int | float) and min(a, b) > 0:
        return abs(math.log2(a / b))
    return _OTHER_VALUE * (a != b)
