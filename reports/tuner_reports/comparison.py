"""Compares two sets of results shape by shape, for `tuner report --compare`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tuner_db import StudySummary, canonical, format_kv
from tuner_reports import summary

# A smaller change is noise: two runs of one config on different days or cards differ by this much.
_MIN_CHANGE = 0.02
# In display order. These are values in the CSV, where "mended" means that the shape had no winner and now has one.
_VERDICTS = ("failed", "slower", "missing", "same", "faster", "mended", "new")


@dataclass(frozen=True)
class Comparison:
    """Two named sets of studies to compare."""

    before_name: str
    before: Sequence[StudySummary]
    after_name: str
    after: Sequence[StudySummary]

    def rows(self) -> list[dict[str, Any]]:
        """Returns one row of JSON data per shape, with the worst regressions first."""
        before, after = _latest(self.before), _latest(self.after)
        # Where the two sides share a device, each device is compared with itself.
        by_device = bool({study.setup.device for study in before} & {study.setup.device for study in after})

        def key(study: StudySummary) -> tuple[str, ...]:
            return _identity(study)[: 3 if by_device else 2]

        earlier: dict[tuple[str, ...], list[StudySummary]] = {}
        for study in before:
            earlier.setdefault(key(study), []).append(study)
        still_there = set(map(key, after))
        rows = [_row(old, new) for new in after for old in earlier.get(key(new), [None])]
        rows += [_row(old, None) for old in before if key(old) not in still_there]
        return sorted(rows, key=lambda row: (_VERDICTS.index(row["verdict"]), -(row["change"] or 0)))


def _identity(study: StudySummary) -> tuple[str, str, str]:
    return study.setup.kernel, canonical(study.key_rules["defaults"] | study.shape), study.setup.device


def _latest(studies: Sequence[StudySummary]) -> list[StudySummary]:
    """Keeps one study per kernel, shape and device: the current one, or else the newest."""
    return list({_identity(s): s for s in sorted(studies, key=lambda study: (not study.stale, study.id))}.values())


def _row(old: StudySummary | None, new: StudySummary | None) -> dict[str, Any]:
    sides = [study for study in (old, new) if study]
    was, now = (study.best if study else None for study in (old, new))
    change = now.us / was.us - 1 if was and now else None
    if was and now:
        significant = summary.ratio(was, now)["significant"] and abs(math.log(now.us / was.us)) > _MIN_CHANGE
        verdict = "same" if not significant else "slower" if now.us > was.us else "faster"
    elif old and new:
        verdict = "failed" if was else "mended" if now else "same"
    else:
        verdict = "missing" if old else "new"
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
        "verdict": verdict,
        "knobs": ", ".join(knobs),
    }
