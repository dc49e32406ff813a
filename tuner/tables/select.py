"""Selects a table's rows: each shape's winner, or with `--max-configs` the few configs that lose least in all."""

import itertools
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.errors import BadInput, TunerError
from tuner_db import Setup, Store, StudySummary, Trial, TrialTime, canonical

log = logging.getLogger(__name__)

_MAX_SUBSETS = 50_000
_BLOCK_CELLS = 2**17
# The log of the slowdown charged for a shape that is left with no config, so that covering it comes first.
_UNCOVERED = 100.0


@dataclass(frozen=True)
class Selection:
    """The trial that is exported for one shape."""

    study: StudySummary
    trial: Trial
    us: float
    gain: float | None  # the default's time over this one's


def winners(studies: list[StudySummary], allow_interpreter: bool) -> list[Selection]:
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
    in_order = sorted(usable, key=lambda each: each.study.rebenchmarked_at)
    latest = {(each.study.setup, canonical(each.study.key)): each for each in in_order}
    return [each for each in usable if latest[each.study.setup, canonical(each.study.key)] is each]


def warn_of_missing_rows(
    store: Store, studies: list[StudySummary], selected: list[Selection], allow_interpreter: bool
) -> None:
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
            why = "its search did not finish" if store.summary(study.id).counts["ok"] else "it has no correct config"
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


def limit_configs(store: Store, selected: list[Selection], max_configs: int) -> Iterator[Reduction]:
    """Keep at most that many configs of each template and device, and give each shape the fastest of them."""
    by_setup = defaultdict(list)
    for each in selected:
        by_setup[each.study.setup].append(each)
    for setup, group in by_setup.items():
        if len({canonical(winner.trial.device_knobs) for winner in group}) <= max_configs:
            yield Reduction(setup, group, [1.0] * len(group), [])
        else:
            yield _reduce(store, group, max_configs)


@dataclass(frozen=True)
class _Slowdowns:
    """One shape's correct configs, and how much slower than its winner each is. Stored by column, to save memory."""

    keys: list[str]  # the canonical text of the device knobs
    configs: list[dict[str, Any]]
    values: np.ndarray


def _reduce(store: Store, group: list[Selection], max_configs: int) -> Reduction:
    slowdowns = [_slowdowns(store, winner) for winner in group]
    keys = sorted({key for each in slowdowns for key in each.keys})
    rows = {key: row for row, key in enumerate(keys)}
    losses = np.full((len(keys), len(group)), _UNCOVERED)
    for column, own in enumerate(slowdowns):
        losses[[rows[key] for key in own.keys], column] = list(map(math.log, own.values.tolist()))
    kept = {keys[row] for row in _best_subset(losses, max_configs)}
    reduction = Reduction(group[0].study.setup, [], [], [])
    for winner, own in zip(group, slowdowns, strict=True):
        if canonical(winner.trial.device_knobs) in kept:
            reduction.kept.append(winner)
            reduction.slowdowns.append(1.0)
            continue
        usable = [index for index, key in enumerate(own.keys) if key in kept]
        for index in sorted(usable, key=own.values.__getitem__):
            # Another search may have found it wrong since its time was read.
            if (trial := store.trial(winner.study.id, own.configs[index])) and trial.outcome.us:
                reduction.kept.append(_select_trial(winner.study, trial))
                reduction.slowdowns.append(float(own.values[index]))
                break
        else:
            reduction.dropped.append(winner)
    return reduction


def _slowdowns(store: Store, winner: Selection) -> _Slowdowns:
    """Return each correct config's slowdown against the winner, at its fastest host-side knobs. None is under 1."""
    base = winner.trial.outcome.us or winner.us
    slowest_first = sorted(store.times(winner.study.id), key=lambda time: -time.us)
    own = TrialTime(winner.trial.config, canonical(winner.trial.device_knobs), base)
    fastest = {time.device_key: time for time in (*slowest_first, own)}
    values = np.maximum(np.array([time.us for time in fastest.values()]) / base, 1)
    return _Slowdowns(list(fastest), [time.config for time in fastest.values()], values)


def _select_trial(study: StudySummary, trial: Trial) -> Selection:
    """Select a trial that did not win. Its time is the re-benchmark's if it was a finalist, and else the trial's."""
    finalists = study.rebenchmark.finalists if study.rebenchmark else []
    times = {canonical(each.config): each.us for each in finalists}
    us = times.get(canonical(trial.config)) or trial.outcome.us or math.inf
    return Selection(study, trial, us, study.default.us / us if study.default else None)


def _best_subset(losses: np.ndarray, size: int) -> list[int]:
    """Choose `size` rows of [configs, shapes] so that the columns' minima have the least sum.

    A small choice is searched in full. A large one is made greedily, and then improved by swaps.
    """
    # Worked on in blocks, since a copy of the whole matrix would double the memory.
    blocks = np.array_split(losses, losses.size // _BLOCK_CELLS + 1)

    def total(rows: list[int]) -> float:
        return losses[rows].min(axis=0).sum()

    def add_best(rows: list[int]) -> list[int]:
        least = losses[rows].min(axis=0, initial=math.inf)
        return [*rows, int(np.concatenate([np.minimum(block, least).sum(axis=1) for block in blocks]).argmin())]

    if math.comb(len(losses), size - 1) <= _MAX_SUBSETS // len(losses) + 1:
        return min((add_best([*rows]) for rows in itertools.combinations(range(len(losses)), size - 1)), key=total)
    rows: list[int] = []
    for _ in range(size):
        rows = add_best(rows)
    while total(swapped := min((add_best(rows[:i] + rows[i + 1 :]) for i in range(size)), key=total)) < total(rows):
        rows = swapped
    return rows
