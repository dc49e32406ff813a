"""Early stopping: a search ends when the expected improvement of one more trial falls below its effort's threshold."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tuner.search.options import EFFORTS, Budget
from tuner.search.space import SearchSpace, within
from tuner_db import Outcome, Study, Trial, summarize_error
from tuner_kernels.template import Config

# The threshold scales with a trial's cost. Timing a binary that exists is far cheaper than compiling one.
_PRECOMPILED_COST = 0.1
# Once the likeliest configs are precompiled, one more compile leaves the device and the other cores waiting for it.
_LONE_COMPILE_COST = 2
# Two runs of one config can differ by this much however many samples each has.
MIN_GAIN = 0.01

# Errors that come from a mistake in the code, and seldom from a config's values.
_MISTAKE = re.compile(
    r"\b(Attribute|Import|Key|ModuleNotFound|Name|Syntax|Type|UnboundLocal)Error|UnsupportedLanguage|@triton\.autotune"
)
# How many configs must fail with the same error to end a search: with a mistake, and with any other error.
_MIN_MISTAKES, _MIN_FAILURES = 3, 16


class EarlyStopping:
    """Counts one shape's trials and compiles, and gives the expected improvement that a further trial must reach."""

    def __init__(
        self,
        space: SearchSpace,
        study: Study,
        stored: Sequence[Trial],
        budget: Budget,
        initial_configs: Callable[[], Sequence[Config]],
    ) -> None:
        """`stored` are the study's trials that still count. `initial_configs` gives the likeliest configs."""
        self._space, self._effort, self._initial_configs = space, budget.effort, initial_configs
        coverage = study.rebenchmark and study.rebenchmark.coverage
        # When --set has added values, the stored trials say little about them.
        widened = coverage and not _covers(coverage, space)
        self._trials = 0 if widened else sum(within(space.knobs, trial.config) for trial in stored)
        self._compiles = 0
        self._min_compiles: float | None = None
        self._us_at_last_gain = min((trial.outcome.us or math.inf for trial in stored), default=math.inf)
        self._since_last_gain: Counter[bool] = Counter()  # finished trials, by whether they were precompiled

    @property
    def compiles_left(self) -> float:
        return self._effort.max_compiles - self._compiles if self._effort else math.inf

    @property
    def precompiled_threshold(self) -> float:
        """The expected improvement that a config must reach if it needs no compile."""
        if self.on_plateau(precompiled=True):
            return math.inf
        return (self._effort or EFFORTS["normal"]).min_improvement * _PRECOMPILED_COST

    def compile_threshold(self, precompiled: Sequence[Config]) -> float:
        """Return the expected improvement that a config must reach to be compiled. It is -inf until it may stop."""
        if not (self._effort and self._may_stop(self._effort.min_trials, precompiled)):
            return -math.inf
        if self.on_plateau(precompiled=False):
            return math.inf
        return self._effort.min_improvement * (_LONE_COMPILE_COST if self._min_compiles == 0 else 1)

    def count_trial(self, needs_compile: bool) -> None:
        """Count a trial that has been started."""
        self._trials += 1
        self._compiles += needs_compile

    def count_result(self, us: float | None, precompiled: bool) -> None:
        """Count a trial that has ended, with its time if it was correct."""
        if us is None:
            return
        self._since_last_gain[precompiled] += 1
        if us < (1 - MIN_GAIN) * self._us_at_last_gain:
            self._us_at_last_gain = us
            self._since_last_gain.clear()

    def on_plateau(self, precompiled: bool) -> bool:
        """Return whether the best time has stopped improving, among precompiled configs or among the others.

        On a memory-bound shape hundreds of configs are equally fast, yet the sampler expects a gain from each.
        """
        return self._effort is not None and self._since_last_gain[precompiled] >= self._effort.min_trials / 2

    def _may_stop(self, min_trials: int, precompiled: Sequence[Config]) -> bool:
        """Return whether early stopping is allowed. With reusable binaries, fewer new compiles are required."""
        if self._trials >= min_trials and not precompiled:
            return True
        if precompiled and not self._space.candidates.has_cost_model:
            self._min_compiles = min_trials / 2
        elif precompiled and self._min_compiles is None:
            likely = self._initial_configs()
            mostly_precompiled = sum(config in precompiled for config in likely) > len(likely) / 2
            self._min_compiles = 0 if mostly_precompiled else min_trials / 4
        return self._min_compiles is not None and self._compiles >= self._min_compiles


class RepeatedFailure:
    """Notices when every config fails with the same error, so that trying more is pointless."""

    def __init__(self, space: SearchSpace, budget: Budget) -> None:
        self._untested = {name for name, values in space.knobs.items() if len(values) > 1}
        self._exhaustive = not budget.effort and budget.trials == budget.deadline == math.inf
        self._configs: list[Config] = []
        self._errors: set[str] = set()

    def add(self, config: Config, outcome: Outcome) -> None:
        """Count a finished trial."""
        self._configs.append(config)
        self._untested = {name for name in self._untested if config.get(name) == self._configs[0].get(name)}
        self._errors.add(summarize_error(outcome.message) if outcome.status == "invalid" else "")

    @property
    def conclusive(self) -> bool:
        """Whether to stop. A mistake in the code needs fewer failures, once every knob has been tried at two values."""
        error, *others = self._errors
        if others or not error:
            return False
        if _MISTAKE.search(error) and not self._untested and len(self._configs) >= _MIN_MISTAKES:
            return True
        return len(self._configs) >= _MIN_FAILURES and not self._exhaustive


def already_converged(study: Study, space: SearchSpace, budget: Budget) -> bool:
    """Return whether an earlier search stopped early at this effort or a higher one, on at least these knob values."""
    coverage = study.rebenchmark.coverage if study.rebenchmark and study.best else None
    if not (budget.effort and coverage):
        return False
    return _covers(coverage, space) and EFFORTS[coverage["effort"]].max_compiles >= budget.effort.max_compiles


def _covers(coverage: Mapping[str, Any], space: SearchSpace) -> bool:
    return all(set(values) <= set(coverage["knobs"].get(name, ())) for name, values in space.knobs.items())
