"""The final: the leaders and the default, checked on fresh inputs and re-timed side by side."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Protocol

from tuner.errors import TunerError
from tuner_db import Finalist, Outcome, Trial, canonical
from tuner_kernels.template import Config

_LEADERS = 5
_FAR_BEHIND = 1.15
# Two runs of one config can differ by this much however many samples each has.
_LEAST_GAIN = 0.01
# Standard errors. Many, because the best of several rivals is on trial and the spread rests on few rounds.
_ERRORS = 6


class Racetrack(Protocol):
    def recheck(self, config: Config) -> Outcome: ...

    def race(self, configs: Sequence[Config]) -> list[list[float]] | Outcome:
        """Each config's times, round by round, or the failure that stopped the race."""


def hold(
    track: Racetrack, trials: Sequence[Trial], default: Config, record: Callable[[Config, Outcome], None]
) -> list[Finalist]:
    """The finalists, winner first. One that fails is recorded, and the next fastest takes its place."""
    correct = sorted((t for t in trials if t.outcome.status == "ok"), key=lambda t: (t.config != default, t.outcome.us))
    waiting = [trial.config for trial in correct]
    us = {canonical(trial.config): trial.outcome.us or math.inf for trial in correct}
    entrants: list[Config] = []

    def passes(config: Config, result: object) -> bool:
        if isinstance(result, Outcome) and result.status != "ok":
            record(config, result)
            return False
        return True

    while True:
        while waiting and len(entrants) <= _LEADERS:
            # One that is far behind cannot win, and would let a power-limited card rest between the others' turns.
            if entrants and us[canonical(waiting[0])] > _FAR_BEHIND * min(us[canonical(each)] for each in entrants):
                break
            config = waiting.pop(0)
            if passes(config, track.recheck(config)):
                entrants.append(config)
        if not entrants:
            return []
        times = track.race(entrants)
        if isinstance(times, Outcome):
            # Launches are asynchronous, so only running each alone shows whose failure that was.
            survivors = [config for config in entrants if passes(config, track.race([config]))]
            if survivors != entrants:
                entrants = survivors
                continue
            times = track.race(entrants)
            if isinstance(times, Outcome):
                raise TunerError(f"the final failed twice, though each finalist runs alone: {times.message}")
        return _ranked(entrants, times, default)


def summarise(config: Config, times: Sequence[float]) -> Finalist:
    ordered, count = sorted(times), len(times)
    # The order statistics that bracket the median 95 times in 100.
    edge = max(int(count / 2 - 0.98 * math.sqrt(count)), 0)
    return Finalist(config, statistics.median(ordered), ordered[edge], ordered[-1 - edge])


def beats(rival: Sequence[float], default: Sequence[float]) -> bool:
    """Whether the rival is faster beyond the noise. Rounds are compared in pairs, which cancels drift."""
    gains = [math.log(slow / fast) for fast, slow in zip(rival, default, strict=True)]
    gain = statistics.median(gains)
    # The round furthest out is left aside: a power-limited card dips now and then.
    spread = statistics.stdev(sorted(gains, key=lambda each: abs(each - gain))[:-1])
    error = 1.2533 * spread / math.sqrt(len(gains))
    return gain > max(_ERRORS * error, _LEAST_GAIN)


def _ranked(configs: list[Config], times: list[list[float]], default: Config) -> list[Finalist]:
    baseline = times[configs.index(default)] if default in configs else None

    def standing(entry: tuple[Finalist, list[float]]) -> tuple[bool, float]:
        finalist, own = entry
        return not (baseline is None or finalist.config == default or beats(own, baseline)), finalist.us

    entries = [(summarise(config, own), own) for config, own in zip(configs, times, strict=True)]
    return [finalist for finalist, _ in sorted(entries, key=standing)]
