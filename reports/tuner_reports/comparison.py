"""Compares two sets of results shape by shape, for `tuner report --compare`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tuner_db import StudySummary, canonical, format_kv
from tuner_reports import summary

# A smaller change is noise: two runs of one config on different days or cards differ by this much.
MIN_CHANGE = 0.02
# In display order. These are values in the CSV, where "mended" means that the shape had no winner and now has one.
VERDICTS = ("failed", "slower", "missing", "unfinished", "same", "faster", "mended", "new")


@dataclass(frozen=True)
class Comparison:
    """Two named sets of studies to compare. Each study must have its trial counts."""

    before_name: str
    before: Sequence[StudySummary]
    after_name: str
    after: Sequence[StudySummary]

    def rows(self) -> list[dict[str, Any]]:
        """Returns one row of JSON data per shape, with the worst regressions first."""
        return [row for _, row in self.pairs_with_rows()]

    def pairs_with_rows(self) -> list[tuple[tuple[StudySummary | None, StudySummary | None], dict[str, Any]]]:
        """Returns each of `pairs` with its row, in the order of `rows`."""
        found = [(pair, _row(*pair)) for pair in self.pairs()]
        return sorted(found, key=lambda each: (VERDICTS.index(each[1]["verdict"]), -(each[1]["change"] or 0)))

    def pairs(self) -> list[tuple[StudySummary | None, StudySummary | None]]:
        """Returns each shape's study before and after. One of them is None if the shape is on one side only."""
        before, after = _latest(self.before), _latest(self.after)
        # Where the two sides share a device, each device is compared with itself.
        by_device = bool({study.setup.device for study in before} & {study.setup.device for study in after})

        def key(study: StudySummary) -> tuple[str, ...]:
            return _identity(study)[: 3 if by_device else 2]

        earlier: dict[tuple[str, ...], list[StudySummary]] = {}
        for study in before:
            earlier.setdefault(key(study), []).append(study)
        still_there = set(map(key, after))
        matched = [(old, new) for new in after for old in earlier.get(key(new), [None])]
        return [*matched, *((old, None) for old in before if key(old) not in still_there)]


def verdict_name(verdict: str) -> str:
    """Returns a verdict as JSON and `--fail-on` spell it."""
    return "fixed" if verdict == "mended" else verdict


def _identity(study: StudySummary) -> tuple[str, str, str]:
    return study.setup.kernel, canonical(study.key_rules["defaults"] | study.shape), study.setup.device


def _latest(studies: Sequence[StudySummary]) -> list[StudySummary]:
    """Keeps one study per kernel, shape and device: the current one, or else the newest."""
    return list({_identity(s): s for s in sorted(studies, key=lambda study: (not study.stale, study.id))}.values())


def _verdict(old: StudySummary | None, new: StudySummary | None) -> str:
    if not (old and new):
        return "missing" if old else "new"
    if (was := old.best) and (now := new.best):
        significant = summary.ratio(was, now)["significant"] and abs(math.log(now.us / was.us)) > MIN_CHANGE
        return "same" if not significant else "slower" if now.us > was.us else "faster"
    if all_trials_failed(new) and old.counts["ok"]:
        return "failed"
    if is_unfinished(old) or is_unfinished(new):
        return "unfinished"
    return "mended" if new.best else "same"


def is_unfinished(study: StudySummary) -> bool:
    """Returns whether a shape's search stopped before it chose a winner."""
    return not (study.best or all_trials_failed(study))


def all_trials_failed(study: StudySummary) -> bool:
    """Tells a search that found no correct config from one that was stopped before it chose a winner."""
    return any(study.counts.values()) and not study.counts["ok"]


def _row(old: StudySummary | None, new: StudySummary | None) -> dict[str, Any]:
    sides = [study for study in (old, new) if study]
    was, now = (study.best if study else None for study in (old, new))
    change = now.us / was.us - 1 if was and now else None
    knobs = (
        [f"{n}: {was.config.get(n)} to {v}" for n, v in now.config.items() if was.config.get(n) != v]
        if was and now
        else []
    )
    return {
        "kernel": sides[0].setup.kernel,
        "shape": format_kv(sides[0].short_shape),
        "device": " to ".join(dict.fromkeys(study.setup.device for study in sides)),
        "marks": sorted({mark for study in sides for mark in study.marks}),
        "before": summary.time_interval(was),
        "after": summary.time_interval(now),
        "change": change,
        "verdict": _verdict(old, new),
        "knobs": ", ".join(knobs),
    }
