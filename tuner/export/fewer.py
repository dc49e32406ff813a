"""`--max-configs`: the few configs of each template that lose least over all its shapes."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tuner.export.picks import Pick
from tuner_db import Setup, Trial, canonical

_MOST_SUBSETS = 50_000
# The log of the slowdown charged for a shape that is left with no config. Covering it comes first.
_UNCOVERED = 100.0


@dataclass(frozen=True)
class Cut:
    """What became of one template's rows on one device."""

    setup: Setup
    kept: list[Pick]
    slowdowns: list[float]  # of each kept row, against its shape's winner
    dropped: list[Pick]  # none of the configs is known to be correct on these

    def __str__(self) -> str:
        worst, pick = max(zip(self.slowdowns, self.kept, strict=True), key=lambda entry: entry[0])
        count = len({canonical(each.trial.device_knobs) for each in self.kept})
        told = f"{self.setup.kernel} on {self.setup.device}: {count} config(s) lose"
        told += f" {statistics.geometric_mean(self.slowdowns) - 1:.1%} (geomean)"
        return told + (f", and at worst {worst - 1:.1%} on {pick.study.title}." if worst > 1 else ".")


def by_setup(picks: list[Pick]) -> dict[Setup, list[Pick]]:
    groups = defaultdict(list)
    for pick in picks:
        groups[pick.study.setup].append(pick)
    return groups


def cuts(picks: list[Pick], most: int) -> Iterator[Cut]:
    for setup, group in by_setup(picks).items():
        options = list(map(_options, group))
        names = sorted({name for each in options for name in each})
        losses = np.array([[math.log(o[name][0]) if name in o else _UNCOVERED for o in options] for name in names])
        own = {canonical(pick.trial.device_knobs) for pick in group}
        chosen = own if len(own) <= most else {names[index] for index in _best_subset(losses, most)}
        cut = Cut(setup, [], [], [])
        for pick, each in zip(group, options, strict=True):
            if usable := [entry for name, entry in each.items() if name in chosen]:
                slowdown, trial = min(usable, key=lambda entry: (entry[1] is not pick.trial, entry[0]))
                cut.kept.append(pick if trial is pick.trial else _replaced(pick, trial))
                cut.slowdowns.append(slowdown)
            else:
                cut.dropped.append(pick)
        yield cut


def _options(pick: Pick) -> dict[str, tuple[float, Trial]]:
    """Each correct config's slowdown, at its best host-side knobs. The final's winner is beaten by none."""
    trials = sorted((trial for trial in pick.study.trials if trial.outcome.us), key=lambda t: -(t.outcome.us or 0))
    base = pick.trial.outcome.us or pick.us
    return {canonical(t.device_knobs): (max((t.outcome.us or 0) / base, 1), t) for t in (*trials, pick.trial)}


def _replaced(pick: Pick, trial: Trial) -> Pick:
    study = pick.study
    finalists = {canonical(each.config): each.us for each in study.rebenchmark.finalists} if study.rebenchmark else {}
    us = finalists.get(canonical(trial.config)) or trial.outcome.us or math.inf
    return Pick(study, trial, us, study.default.us / us if study.default else None)


def _best_subset(losses: np.ndarray, size: int) -> list[int]:
    """The rows of [configs, shapes] whose minimum sums least: exactly, or else greedily and then by swaps."""

    def total(rows: list[int]) -> float:
        return losses[rows].min(axis=0).sum()

    def completed(rows: list[int]) -> list[int]:
        return [*rows, int(np.minimum(losses, losses[rows].min(axis=0, initial=math.inf)).sum(axis=1).argmin())]

    if math.comb(len(losses), size - 1) <= _MOST_SUBSETS // len(losses) + 1:
        return min((completed([*rows]) for rows in itertools.combinations(range(len(losses)), size - 1)), key=total)
    rows: list[int] = []
    for _ in range(size):
        rows = completed(rows)
    while total(swapped := min((completed(rows[:i] + rows[i + 1 :]) for i in range(size)), key=total)) < total(rows):
        rows = swapped
    return rows
