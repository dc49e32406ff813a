"""The final: the leaders and the default, checked on fresh inputs and re-timed side by side."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Protocol

from tuner.errors import TunerError
from tuner_db import Finalist, Outcome, Trial
from tuner_kernels.template import Config

MOST_ENTRANTS = 5
# One this far behind cannot win, and would let a power-limited card rest between the others' turns.
_FAR_BEHIND = 1.15
# One race settles it only by this margin over the noise. Short of it, the leader and the default race again.
_CLEAR = 2
# Two runs of one config can differ by this much however many samples each has.
_LEAST_GAIN = 0.01
# Standard errors. Many, because the best of several rivals is on trial and the spread rests on few rounds.
_ERRORS = 6
# The share of a config's turns, from the fastest, that count as free of dips.
_UNDIPPED = 0.7

Times = list[list[float]]  # for each config, round by round


class Racetrack(Protocol):
    def recheck(self, config: Config) -> Outcome: ...

    def race(self, configs: Sequence[Config]) -> Times | Outcome:
        """The times, or the failure that stopped the race."""


def hold(
    track: Racetrack, trials: Sequence[Trial], default: Config, record: Callable[[Config, Outcome], None],
    most: int = MOST_ENTRANTS,
) -> list[Finalist]:  # fmt: skip
    """The finalists, winner first. One that fails is recorded, and the next fastest takes its place."""
    correct = [(trial.outcome.us, trial.config) for trial in trials if trial.outcome.us is not None]
    waiting = sorted(correct, key=lambda entry: (entry[1] != default, entry[0]))
    entrants: list[tuple[float, Config]] = []

    def passes(config: Config, result: object) -> bool:
        if isinstance(result, Outcome) and result.status != "ok":
            record(config, result)
            return False
        return True

    unexplained = 0
    while True:
        while waiting and len(entrants) < most and all(waiting[0][0] < _FAR_BEHIND * us for us, _ in entrants):
            us, config = waiting.pop(0)
            if passes(config, track.recheck(config)):
                entrants.append((us, config))
        if not entrants:
            return []
        configs = [config for _, config in entrants]
        result = _race(track, configs, default)
        if not isinstance(result, Outcome):
            return result
        # Launches are asynchronous, so only running each alone shows whose failure that was.
        entrants = [(us, config) for us, config in entrants if passes(config, track.race([config]))]
        unexplained += len(entrants) == len(configs)
        if unexplained == 2:
            raise TunerError(f"the final failed twice, though each finalist runs alone: {result.message}")


def _race(track: Racetrack, configs: list[Config], default: Config) -> list[Finalist] | Outcome:
    """The fastest wins, unless the default is within the noise of it."""
    times = track.race(configs)
    if isinstance(times, Outcome):
        return times
    order = sorted(range(len(configs)), key=lambda index: statistics.median(times[index]))
    if default in configs:
        leader, holder = order[0], configs.index(default)
        gain, noise = _gain(times[leader], times[holder])
        proven = gain > _CLEAR * noise
        if gain > _LEAST_GAIN and not proven:
            more = track.race([configs[leader], default])
            if isinstance(more, Outcome):
                return more
            times[leader], times[holder] = times[leader] + more[0], times[holder] + more[1]
            gain, noise = _gain(times[leader], times[holder])
            proven = gain > noise or _ahead_between_dips(times[leader], times[holder])
        if gain <= _LEAST_GAIN or not proven:
            order.sort(key=lambda index: index != holder)
    return [summary(configs[index], times[index]) for index in order]


def _gain(rival: Sequence[float], default: Sequence[float]) -> tuple[float, float]:
    """The rival's gain as a log, and how much noise alone could give. Rounds are paired, which cancels drift."""
    gains = [math.log(slow / fast) for fast, slow in zip(rival, default, strict=True)]
    gain = statistics.median(gains)
    # The rounds furthest out are left aside: a power-limited card dips now and then.
    spread = statistics.stdev(sorted(gains, key=lambda each: abs(each - gain))[: len(gains) * 8 // 9])
    return gain, _ERRORS * 1.2533 * spread / math.sqrt(len(gains))


def _ahead_between_dips(rival: Sequence[float], default: Sequence[float]) -> bool:
    """A power-limited card slows about one turn in four, by up to a fifth. That spoils too many pairs for `_gain`."""
    count = round(_UNDIPPED * len(rival))
    fast, slow = (sorted(times)[:count] for times in (rival, default))
    error = math.sqrt((statistics.variance(fast) + statistics.variance(slow)) / count)
    return statistics.fmean(slow) - statistics.fmean(fast) > _ERRORS * error


def summary(config: Config, times: Sequence[float]) -> Finalist:
    ordered, count = sorted(times), len(times)
    # The order statistics that bracket the median 95 times in 100.
    edge = max(int(count / 2 - 0.98 * math.sqrt(count)), 0)
    return Finalist(config, statistics.median(ordered), ordered[edge], ordered[-1 - edge])
