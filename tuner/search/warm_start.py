"""Warm start: what earlier searches and `tuner screen` say about where a new search should look."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from tuner.search.gaussian_process import Observations, prior_regret, regret
from tuner.search.space import SearchSpace
from tuner_db import Screened, Screening, Setup, Study, StudySummary, canonical
from tuner_kernels.template import Config, Shape, Value

_MAX_STUDIES, _MAX_TRIALS = 6, 96
# Distances between studies, where a size that differs by a factor of 2 counts as 1.
_OTHER_VALUE, _OTHER_VERSION, _OTHER_DEVICE = 2.0, 0.5, 2.0
_LENGTH_SCALE = 5.0
# A small spill is often the price of the fastest config. Intel's driver draws the same line.
_HEAVY_SPILL_BYTES = 1000

Screenings = Sequence[tuple[Screening, list[Screened]]]
S = TypeVar("S", bound=StudySummary)


@dataclass(frozen=True)
class WarmStart:
    """Hints for one shape's search. None of them rules a config out."""

    winners: list[Config] = field(default_factory=list)  # of this shape on other devices and versions; tried first
    spill_free: list[Config] = field(default_factory=list)  # fill the first half of the budget
    last: list[Config] = field(default_factory=list)  # tried only when nothing else is left
    observations: list[Observations] = field(default_factory=list)  # similar studies' trials, for the sampler


def gather(
    setup: Setup, shape: Shape, space: SearchSpace, studies: Sequence[Study], screenings: Screenings = ()
) -> WarmStart:
    """Collect the hints for a shape from the same kernel's stored studies and screenings."""
    similar = similar_studies(setup, shape, studies)
    winners = [closest_config(study.best.config, space) for _, study in similar if study.shape == shape and study.best]
    spill_free, last = _from_screenings(setup, shape, space, screenings)
    found = (_observations(space, study, weight, _MAX_TRIALS // len(similar)) for weight, study in similar)
    return WarmStart(winners, spill_free, last, [each for each in found if each])


def similar_studies(setup: Setup, shape: Shape, studies: Sequence[S]) -> list[tuple[float, S]]:
    """Return the most similar studies, each with a similarity from 0 to 1. Interpreter times never guide a GPU."""
    others = [
        (0.95 * math.exp(-_distance(setup, shape, study) / _LENGTH_SCALE), study)
        for study in studies
        if study.setup.timing == setup.timing and (study.setup, study.shape) != (setup, shape) and study.best
    ]
    return sorted(others, key=lambda entry: -entry[0])[:_MAX_STUDIES]


def closest_config(config: Config, space: SearchSpace) -> Config:
    """Map a config onto this space. Other shapes and devices have other knobs, and other values of them."""
    return {
        name: _closest_value(config.get(name, ...), values, space.default[name]) for name, values in space.knobs.items()
    }


def _observations(space: SearchSpace, study: Study, similarity: float, max_trials: int) -> Observations | None:
    trials = sorted(study.trials, key=lambda trial: trial.outcome.us or math.inf)
    if len(trials) > max_trials:
        # The fastest trials show where to look, and an even sample of the rest where not to.
        half = max_trials // 2
        trials = trials[:half] + [trials[int(index)] for index in np.linspace(half, len(trials) - 1, max_trials - half)]
    configs = [closest_config(trial.config, space) for trial in trials]
    times = np.array([trial.outcome.us or math.inf for trial in trials])
    try:
        costs = np.array([space.cost(config, study.shape) for config in configs])
    except Exception:
        # A stale study's shape may lack a key that today's cost model reads.
        return None
    points = np.array([space.candidates.point(config) for config in configs])
    return Observations(points, regret(times, times.min()), prior_regret(space.candidates, points, costs), similarity)


def _from_screenings(
    setup: Setup, shape: Shape, space: SearchSpace, screenings: Screenings
) -> tuple[list[Config], list[Config]]:
    """Return the configs that did not spill in the most similar screening, and those that failed or spilled heavily."""
    if not screenings:
        return [], []

    def distance(entry: tuple[Screening, list[Screened]]) -> tuple[int, bool, bool]:
        screening = entry[0]
        differences = sum(screening.shape.get(name) != value for name, value in shape.items())
        return differences, screening.template != setup.template, screening.compiler != setup.triton

    nearest = min(reversed(screenings), key=distance)
    rows = nearest[1]
    spill_free = [row.config for row in rows if not row.error and row.kernel_metadata["spills"] == 0]
    if not any(distance(nearest)):
        heavy = [row.config for row in rows if row.error or row.kernel_metadata["spills"] > _HEAVY_SPILL_BYTES]
        return spill_free, heavy

    # Another compiler or shape gives only a hint. It applies to any value of the knobs that the screening held fixed.
    varied = [name for name in space.knobs if len({row.config.get(name) for row in rows}) > 1]

    def varied_knobs(config: Config) -> str:
        return canonical({name: config.get(name) for name in varied})

    promising = set(map(varied_knobs, spill_free))
    return [config for config in space.legal if varied_knobs(config) in promising], []


def _closest_value(value: object, values: Sequence[Value], default: Value) -> Value:
    numbers = [each for each in values if isinstance(each, int | float)]
    if value in values:
        return values[values.index(value)]
    if numbers and isinstance(value, int | float):
        return min(numbers, key=lambda each: _value_distance(each, value))
    return default if default in values else values[0]


def _distance(setup: Setup, shape: Shape, study: StudySummary) -> float:
    sizes = sum(_value_distance(value, study.shape.get(name)) for name, value in shape.items())
    other_device = study.setup.device != setup.device
    return sizes + (_OTHER_DEVICE if other_device else _OTHER_VERSION * (study.setup != setup))


def _value_distance(a: Value, b: Value) -> float:
    if isinstance(a, int | float) and isinstance(b, int | float) and min(a, b) > 0:
        return abs(math.log2(a / b))
    return _OTHER_VALUE * (a != b)
