"""Selects a table's rows: each shape's winner, or with `--max-configs` the few configs that lose least in all."""

import itertools
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tuner.errors import BadInput, TunerError
from tuner_db import Setup, Study, Trial, canonical

log = logging.getLogger(__name__)

_MAX_SUBSETS = 50_000
# The log of the slowdown charged for a shape that is left with no config, so that covering it comes first.
_UNCOVERED = 100.0


@dataclass(frozen=True)
class Selection:
    """The trial that is exported for one shape."""

    study: Study
    trial: Trial
    us: float
    gain: float | None  # the default's time over this one's


def winners(studies: list[Study], allow_interpreter: bool) -> list[Selection]:
    """Return the winner of each current study. Where several samples share a key, only the last searched counts."""
    won = [
        Selection(study, trial, best.us, study.gain)
        for study in studies
        if not study.stale and (best := study.best) and (trial := study.trial(best.config))
    ]
    usable = [each for each in won if allow_interpreter or not each.study.setup.interpreted]
    if won and not usable:
        raise BadInput(
            "every result was timed in the interpreter, which says nothing about a GPU: "
            "search on one, or pass --allow-interpreter"
        )
    in_order = sorted(usable, key=lambda each: each.study.rebenchmark.seen_until if each.study.rebenchmark else 0)
    latest = {(each.study.setup, canonical(each.study.key)): each for each in in_order}
    return [each for each in usable if latest[each.study.setup, canonical(each.study.key)] is each]


def warn_of_missing_rows(studies: list[Study], selected: list[Selection], allow_interpreter: bool) -> None:
    """Say why each stored shape that gets no row is left out. Raise TunerError if none gets one."""
    mentioned = {(each.study.setup.device, each.study.title) for each in selected}
    keys = {(each.study.setup, canonical(each.study.key)) for each in selected}
    for study in studies:
        if (study.setup.device, study.title) in mentioned or (study.setup, canonical(study.key)) in keys:
            continue
        mentioned.add((study.setup.device, study.title))
        if study.stale:
            why = "it is stale; search it again to update it"
        elif study.setup.interpreted and not allow_interpreter:
            why = "it was timed in the interpreter"
        else:
            why = "its search did not finish" if study.counts["ok"] else "it has no correct config"
        log.warning("Left out %s on %s: %s.", study.title, study.setup.device, why)
    if not selected:
        raise TunerError("there is no current, correct result to export: run `tuner search`")


@dataclass(frozen=True)
class Reduction:
    """One template's rows on one device, after their distinct configs were limited."""

    setup: Setup
    kept: list[Selection]
    slowdowns: list[float]  # of each kept row, against its shape's winner
    dropped: list[Selection]  # none of the kept configs is known to be correct on these shapes

    def __str__(self) -> str:
        worst, row = max(zip(self.slowdowns, self.kept, strict=True), key=lambda entry: entry[0])
        count = len({canonical(each.trial.device_knobs) for each in self.kept})
        text = f"{self.setup.kernel} on {self.setup.device}: {count} config(s) lose"
        text += f" {statistics.geometric_mean(self.slowdowns) - 1:.1%} (geomean)"
        return text + (f", and at worst {worst - 1:.1%} on {row.study.title}." if worst > 1 else ".")


def limit_configs(selected: list[Selection], max_configs: int) -> Iterator[Reduction]:
    """Keep at most that many configs of each template and device, and give each shape the fastest of them."""
    by_setup = defaultdict(list)
    for each in selected:
        by_setup[each.study.setup].append(each)
    for setup, group in by_setup.items():
        slowdowns = list(map(_slowdowns, group))
        configs = sorted({config for each in slowdowns for config in each})
        losses = np.array([[math.log(s[key][0]) if key in s else _UNCOVERED for s in slowdowns] for key in configs])
        kept = {canonical(winner.trial.device_knobs) for winner in group}
        if len(kept) > max_configs:
            kept = {configs[index] for index in _best_subset(losses, max_configs)}
        reduction = Reduction(setup, [], [], [])
        for winner, own in zip(group, slowdowns, strict=True):
            if usable := [entry for config, entry in own.items() if config in kept]:
                slowdown, trial = min(usable, key=lambda entry: (entry[1] is not winner.trial, entry[0]))
                reduction.kept.append(winner if trial is winner.trial else _select_trial(winner.study, trial))
                reduction.slowdowns.append(slowdown)
            else:
                reduction.dropped.append(winner)
        yield reduction


def _slowdowns(winner: Selection) -> dict[str, tuple[float, Trial]]:
    """Return each correct config's slowdown against the winner, at its fastest host-side knobs. None is under 1."""
    trials = sorted((trial for trial in winner.study.trials if trial.outcome.us), key=lambda t: -(t.outcome.us or 0))
    base = winner.trial.outcome.us or winner.us
    return {canonical(t.device_knobs): (max((t.outcome.us or 0) / base, 1), t) for t in (*trials, winner.trial)}


def _select_trial(study: Study, trial: Trial) -> Selection:
    """Select a trial that did not win. Its time is the re-benchmark's if it was a finalist, and else the trial's."""
    finalists = study.rebenchmark.finalists if study.rebenchmark else []
    times = {canonical(each.config): each.us for each in finalists}
    us = times.get(canonical(trial.config)) or trial.outcome.us or math.inf
    return Selection(study, trial, us, study.default.us / us if study.default else None)


def _best_subset(losses: np.ndarray, size: int) -> list[int]:
    """Choose `size` rows of [configs, shapes] so that the columns' minima have the least sum.

    A small choice is searched in full. A large one is made greedily, and then improved by swaps.
    """

    def total(rows: list[int]) -> float:
        return losses[rows].min(axis=0).sum()

    def add_best(rows: list[int]) -> list[int]:
        return [*rows, int(np.minimum(losses, losses[rows].min(axis=0, initial=math.inf)).sum(axis=1).argmin())]

    if math.comb(len(losses), size - 1) <= _MAX_SUBSETS // len(losses) + 1:
        return min((add_best([*rows]) for rows in itertools.combinations(range(len(losses)), size - 1)), key=total)
    rows: list[int] = []
    for _ in range(size):
        rows = add_best(rows)
    while total(swapped := min((add_best(rows[:i] + rows[i + 1 :]) for i in range(size)), key=total)) < total(rows):
        rows = swapped
    return rows
