"""`tuner report --fail-on`: decides whether a comparison passes, and warns of what it could not judge."""

import logging
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from tuner.errors import BadInput, unknown_name
from tuner.results import INTERPRETER_NOTE
from tuner_db import StudySummary, Trial, canonical, format_kv
from tuner_reports.comparison import MIN_CHANGE, VERDICTS, Comparison, all_trials_failed, is_unfinished, verdict_name

log = logging.getLogger(__name__)

_MAX_NAMED = 3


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
    """Return why the comparison fails, or None if it passes.

    Its studies must have all their trials. `slack` is the slowdown allowed, as a share.
    """
    shapes = comparison.pairs_with_rows()
    timed = [(old, new) for (old, new), _ in shapes if old and new and old.best and new.best]
    _warn_of_unlike_times(timed)
    _warn_of_unfinished([pair for pair, _ in shapes], (comparison.before_name, comparison.after_name))
    if allowed := sum(row["verdict"] == "slower" and row["change"] <= slack for _, row in shapes):
        log.warning("%d shape(s) are slower by no more than the %g%% that --slack allows.", allowed, 100 * slack)
    if "failed" in fail_on:
        _warn_of_passed_failures([(old, new) for (old, new), _ in shapes if new and new.best])
    failing = [(row, *found) for (old, new), row in shapes if (found := _problem(old, new, row, fail_on, slack))]
    if failing:
        counts = ", ".join(f"{count} {name}" for name, count in Counter(name for _, name, _ in failing).items())
        named = [f"{row['kernel']} {row['shape']}" + (f" ({why})" if why else "") for row, _, why in failing]
        return f"{counts} of {len(shapes)} shape(s): {_first_few(named, '; ')}"
    if not (timed or any(verdict_name(row["verdict"]) == "fixed" for _, row in shapes)):
        sides = f"{comparison.before_name} and {comparison.after_name}"
        return f"nothing was compared, since no shape has a winner in both {sides}: search the same shapes in each"
    return None


def _problem(
    old: StudySummary | None, new: StudySummary | None, row: dict[str, Any], fail_on: set[str], slack: float
) -> tuple[str, str] | None:
    """Return what a shape fails as, and any reason that its verdict does not give. Return None if it passes."""
    verdict = verdict_name(row["verdict"])
    if "failed" in fail_on and new and (why := _incorrect(old, new)):
        return "failed", why
    if verdict in fail_on and not (verdict == "slower" and row["change"] <= slack):
        return verdict, ""
    # Its verdict may be another, such as `new` or `missing`.
    if "unfinished" in fail_on and any(is_unfinished(study) for study in (old, new) if study):
        return "unfinished", ""
    change = row["change"] or 0
    if "slower" in fail_on and verdict == "same" and change > slack and math.log1p(change) > MIN_CHANGE:
        return "too noisy to judge", f"{change:+.1%}, but the intervals overlap: search again on an idle device"
    return None


def _incorrect(old: StudySummary | None, new: StudySummary) -> str:
    """Return why a shape fails `--fail-on failed`, or "" if it passes."""
    if all_trials_failed(new):
        return "no config is correct"
    reasons, default = [], _default_trial(new)
    if default and (now := default.outcome.status) != "ok":
        was = earlier.outcome.status if (earlier := _default_trial(old)) else "ok"
        if was == "ok" or (now == "wrong" and was != "wrong"):
            reasons.append(f"the default config {format_kv(default.config)} is now `{now}`")
    if broken := [format_kv(trial.config) for trial, was in _wrong(old, new) if was == "ok" and trial is not default]:
        reasons.append(f"{len(broken)} config(s) were correct and are now `wrong`: {_first_few(broken, ' | ')}")
    return ", and ".join(reasons)


def _default_trial(study: StudySummary | None) -> Trial | None:
    return study.trial(study.rebenchmark.default) if study and study.rebenchmark else None


def _wrong(old: StudySummary | None, new: StudySummary) -> list[tuple[Trial, str | None]]:
    """Return each wrong trial, with its config's status on the first side, or None if it was not tried there."""
    # A knob that was added since takes its default value.
    default = new.rebenchmark.default if new.rebenchmark else {}
    before = {canonical(default | trial.config): trial.outcome.status for trial in (old.known_trials if old else ())}
    wrong = [trial for trial in new.known_trials if trial.outcome.status == "wrong"]
    return [(trial, before.get(canonical(default | trial.config))) for trial in wrong]


def _first_few(names: list[str], separator: str) -> str:
    more = [f"and {len(names) - _MAX_NAMED} more"] if len(names) > _MAX_NAMED else []
    return separator.join(names[:_MAX_NAMED] + more)


def _warn_of_unfinished(pairs: list[tuple[StudySummary | None, StudySummary | None]], names: tuple[str, str]) -> None:
    """Warn of each side's shapes whose search stopped before it chose a winner."""
    for side, name in enumerate(names):
        if count := sum(is_unfinished(study) for pair in pairs if (study := pair[side])):
            log.warning("%d shape(s) were not compared, because their search in %s is unfinished.", count, name)


def _warn_of_passed_failures(pairs: list[tuple[StudySummary | None, StudySummary]]) -> None:
    """Warn of shapes that pass with failed configs, since the change is not known to have broken them."""
    passed = [(old, new) for old, new in pairs if not _incorrect(old, new)]
    if count := sum(trial.outcome.status != "ok" for _, new in passed if (trial := _default_trial(new))):
        log.warning("The default config of %d shape(s) fails on both sides.", count)
    if count := sum(was != "wrong" for old, new in passed for _, was in _wrong(old, new)):
        log.warning("%d config(s) are wrong, but were not judged: the first search did not check their output.", count)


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
