"""The plain data behind the charts."""

import itertools
from dataclasses import dataclass

from tuner_db import Study, spelled


@dataclass(frozen=True)
class History:
    """The correct trials, numbered among all trials."""

    numbers: list[int]
    us: list[float]
    best_so_far: list[float]
    configs: list[str]


def history(study: Study) -> History:
    timed = [(number, t.outcome.us, t.config) for number, t in enumerate(study.trials, 1) if t.outcome.us is not None]
    times = [us for _, us, _ in timed]
    return History(
        numbers=[number for number, _, _ in timed],
        us=times,
        best_so_far=list(itertools.accumulate(times, min)),
        configs=[spelled(config) for _, _, config in timed],
    )
