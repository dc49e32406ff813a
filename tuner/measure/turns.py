"""Times rivals side by side."""

import random
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tuner.backends.base import SHORT_KERNEL_US, Call

_LIGHT_RUNS = 32


class Pace(NamedTuple):
    rounds: int
    turn_s: float
    most_runs: int
    settling: float  # the share of a turn that does not count

    def runs(self, us: float) -> int:
        """In one turn. The wipes between them are part of its time."""
        return min(
            int(self.turn_s * 1e6 / (us + SHORT_KERNEL_US)) + 1, self.most_runs if us > SHORT_KERNEL_US else _LIGHT_RUNS
        )


# A power-limited card takes about 100 ms to find a kernel's own clocks. Finalists get that long, since the fastest
# in sustained use is wanted. Peers take short turns, so that all run at about the same clocks.
FINAL = Pace(rounds=7, turn_s=0.1, most_runs=1000, settling=0.5)
PEERS = Pace(rounds=9, turn_s=0.025, most_runs=80, settling=0.0)


def interleave(time: Callable[[Call, int], list[float]], calls: Sequence[Call], pace: Pace) -> list[list[float]]:
    """Each call's times over shuffled rounds, in which every call takes a turn of several runs."""
    rough = [time(call, 1)[0] for call in calls]
    # A card that comes from rest runs faster than it can keep up.
    time(calls[0], FINAL.runs(rough[0]))
    times: list[list[float]] = [[] for _ in calls]
    chance = random.Random(0)
    for _ in range(pace.rounds):
        for index in chance.sample(range(len(calls)), len(calls)):
            turn = time(calls[index], pace.runs(rough[index]))
            times[index].append(statistics.median(turn[int(len(turn) * pace.settling) :]))
    return times
