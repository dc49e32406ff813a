"""`tuner report --fail-on`: decides whether a comparison passes, and warns of what it could not judge."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

from tuner.errors import BadInput, unknown_name
from tuner.results import INTERPRETER_NOTE
from tuner_db import StudySummary
from tuner_reports.comparison import VERDICTS, Comparison, verdict_name

log = logging.getLogger(__name__)

_MAX_NAMED_SHAPES = 3


def parse_verdicts(texts: Iterable[object]) -> set[str]:
    """Return the verdicts in texts such as "slower,failed". Raise BadInput if one is unknown, or there are none."""
    names = [verdict_name(word) for text in texts for word in str(text).lower().replace(",", " ").split()]
    if not names:
        raise BadInput("--fail-on names no verdict: give some, such as slower,failed,missing")
    known = list(map(verdict_name, VERDICTS))
    for name in names:
        if name not in known:
            raise unknown_name("verdict", name, known)
    return set(names)


def failure(comparison: Comparison, fail_on: set[str], slack: float) -> str | None:
    """Return why the comparison fails, or None if it passes. `slack` is the slowdown allowed, as a share."""
    rows: list[dict[str, Any]] = [row | {"verdict": verdict_name(row["verdict"])} for row in comparison.rows()]
    timed = [(old, new) for old, new in comparison.pairs() if old and new and old.best and new.best]
    _warn_of_unlike_times(timed)
    if "unfinished" not in fail_on and (unfinished := sum(row["verdict"] == "unfinished" for row in rows)):
        log.warning("%d shape(s) were not compared, because their search is unfinished.", unfinished)
    failing = [
        row for row in rows if row["verdict"] in fail_on and not (row["verdict"] == "slower" and row["change"] <= slack)
    ]
    if failing:
        counts = ", ".join(f"{count} {name}" for name, count in Counter(row["verdict"] for row in failing).items())
        named = "; ".join(f"{row['kernel']} {row['shape']}" for row in failing[:_MAX_NAMED_SHAPES])
        more = f"; and {len(failing) - _MAX_NAMED_SHAPES} more" if len(failing) > _MAX_NAMED_SHAPES else ""
        return f"{counts} of {len(rows)} shape(s): {named}{more}"
    if not timed:
        sides = f"{comparison.before_name} and {comparison.after_name}"
        return f"nothing was compared, since no shape has a winner in both {sides}: search the same shapes in each"
    return None


def _warn_of_unlike_times(timed: list[tuple[StudySummary, StudySummary]]) -> None:
    """Warn of shapes whose two times do not show what a change to the code did."""
    reasons = {
        "have one and the same measurement on both sides: they were not timed again": _is_same_measurement,
        "were timed on different devices": lambda old, new: old.setup.device != new.setup.device,
        "were timed with different timers": lambda old, new: old.setup.timer != new.setup.timer,
    }
    for reason, applies in reasons.items():
        if count := sum(applies(old, new) for old, new in timed):
            log.warning("%d of %d compared shape(s) %s.", count, len(timed), reason)
    if any(study.setup.interpreted for pair in timed for study in pair):
        log.warning(INTERPRETER_NOTE)


def _is_same_measurement(old: StudySummary, new: StudySummary) -> bool:
    assert old.rebenchmark and new.rebenchmark
    return (old.best, old.rebenchmark.seen_until) == (new.best, new.rebenchmark.seen_until)
