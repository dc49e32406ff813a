"""The options of a search, and the budget that they give one shape. This module imports neither torch nor Optuna."""

import math
import numbers
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from tuner.errors import BadInput, unknown_name

if TYPE_CHECKING:
    import optuna

Sampler: TypeAlias = "str | optuna.samplers.BaseSampler"

# Called after each step with the steps done, the most that there will be, and the best time so far in microseconds.
Progress = Callable[[int, int, float], None]
# Called with a label as each task starts, such as one shape's search.
ProgressFactory = Callable[[str], Progress]

SAMPLER_NAMES = ("guided", "tpe", "random")
RETRY_MODES = ("failed", "all")
MAX_KNOBS = 100

_INTERPRETER_TRIALS = 8
_SECONDS = {"ms": 1e-3, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600}
# A wait on a pipe cannot be much longer.
_MAX_SECONDS = 20 * 24 * 3600


def no_progress(label: str) -> Progress:
    """The `ProgressFactory` that shows nothing."""
    return lambda done, total, best_us: None


@dataclass(frozen=True)
class Effort:
    """The thresholds for stopping a search early."""

    name: str
    min_improvement: float  # stop when no compile is expected to add this share to the best speed
    min_trials: int  # before stopping is allowed; fewer if other shapes' binaries can be reused
    max_compiles: int
    patience_s: float  # how long to wait for trials in flight, once no new one is worth starting
    finalists: int  # for kernels that are long enough to take a second each in the re-benchmark


EFFORTS = {
    effort.name: effort
    for effort in (
        Effort("quick", min_improvement=0.05, min_trials=16, max_compiles=32, patience_s=3, finalists=2),
        Effort("normal", min_improvement=0.025, min_trials=64, max_compiles=96, patience_s=6, finalists=3),
        Effort("thorough", min_improvement=0.005, min_trials=160, max_compiles=512, patience_s=math.inf, finalists=5),
    )
}


@dataclass(frozen=True)
class Budget:
    """What the search of one shape may spend, and which stored trials it measures again."""

    trials: float = math.inf  # distinct configs, stored ones included
    deadline: float = math.inf  # on time.monotonic()
    timeout_s: float = 0.0  # trials that timed out under a shorter limit are measured again
    retry: str | None = None
    seed: int = 0
    check_version: str | None = None  # trials that another version of the accuracy check judged are measured again
    effort: Effort | None = None  # with none, all the trials or time are spent
    sampler: Sampler = "guided"


@dataclass(frozen=True)
class SearchOptions:
    """The options of `tuner search` that say how to search. They apply to all of its kernels and shapes."""

    trials: int | None = None
    time_s: float | None = None  # for all shapes together
    timeout_s: float = 60.0
    exhaustive: bool = False
    settings: Mapping[str, Sequence[str]] = field(default_factory=dict)  # --set: each knob's values, as text
    retry: str | None = None
    seed: int = 0
    effort: str | None = None
    sampler: Sampler = "guided"
    peers: bool = False
    # Time the peers only for a winner that has not been timed beside them, so that its row can record a ratio.
    ratios: bool = False

    def __post_init__(self) -> None:
        check_count("trials", self.trials)
        if not (isinstance(self.seed, numbers.Integral) and 0 <= self.seed < 2**32):
            raise BadInput(f"seed is {self.seed!r}: give a whole number from 0 to 2**32 - 1")
        check_choice("effort", self.effort, EFFORTS)
        check_choice("retry", self.retry, RETRY_MODES)
        if isinstance(self.sampler, str):
            check_choice("sampler", self.sampler, SAMPLER_NAMES)
        else:
            import optuna

            if not isinstance(self.sampler, optuna.samplers.BaseSampler):
                raise BadInput(f"sampler is {self.sampler!r}: give a name, or an instance of an Optuna sampler")
        if self.effort and self.exhaustive:
            raise BadInput("--effort stops a search early, and --exhaustive tries everything: drop one")

    def budget(self, timing: str) -> Budget:
        """Return the budget of a search that starts now. With no limit given, a GPU is searched at normal effort."""
        trials, effort = self.trials or math.inf, self.effort
        if not (self.trials or self.time_s or self.exhaustive or effort):
            trials, effort = (trials, "normal") if timing == "device" else (_INTERPRETER_TRIALS, None)
        return Budget(
            trials=trials,
            deadline=time.monotonic() + (self.time_s or math.inf),
            timeout_s=self.timeout_s,
            retry=self.retry,
            seed=int(self.seed),
            effort=EFFORTS[effort] if effort else None,
            sampler=self.sampler,
        )


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    """Raise BadInput unless an option is None or one of its choices."""
    if value is not None and value not in list(choices):
        raise unknown_name(name, str(value), choices)


def check_count(name: str, value: Any) -> None:
    """Raise BadInput unless an option is None or a positive whole number."""
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= 1):
        raise BadInput(f"{name} is {value!r}: give a whole number, 1 or more")
    if value is not None and int(value) >= 2**63:
        raise BadInput(f"{name} is too large: give a number below 2^63")


def parse_duration(duration: str | float) -> float:
    """Return the seconds in a duration, which is a number of seconds or a text such as "90s", "5m" or "1h"."""
    if isinstance(duration, int | float):
        seconds = duration
    else:
        found = re.fullmatch(r"(\d*\.?\d+)\s*([a-z]*)", str(duration).strip().lower())
        seconds = float(found[1]) * _SECONDS.get(found[2], 0) if found else 0
    if not seconds > 0:
        raise BadInput(f"{duration!r} is not a duration: give one such as 90s, 5m or 1h")
    return float(min(seconds, _MAX_SECONDS))
