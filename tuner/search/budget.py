"""How much a search may spend on one shape."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    name: str
    # A search ends when no compile is expected to add this share to the best speed.
    least_gain: float
    fewest: int  # trials, unless there are binaries from other shapes to try
    most: int  # trials that need a compile
    patience_s: float  # for the next trial to end, once no other is wanted
    finalists: int  # where each takes a second to time


# From the least to the greatest.
EFFORTS = {
    effort.name: effort
    for effort in (
        Effort("quick", least_gain=0.05, fewest=16, most=32, patience_s=3, finalists=2),
        Effort("normal", least_gain=0.025, fewest=64, most=96, patience_s=6, finalists=3),
        Effort("thorough", least_gain=0.005, fewest=160, most=512, patience_s=math.inf, finalists=5),
    )
}


@dataclass(frozen=True)
class Budget:
    trials: float = math.inf  # distinct configs, stored ones included
    deadline: float = math.inf  # on time.monotonic()
    timeout_s: float = 0.0
    retry: str | None = None  # "failed" or "all"
    seed: int = 0
    check: str | None = None  # trials that another version of the check judged are measured again
    effort: Effort | None = None  # with none, all the trials or time are spent
    sampler: str = "guided"
