"""The data behind the dashboard's view of a program or a model: each shape's calls, and its time before and after."""

from collections.abc import Callable, Sequence
from typing import Any

from tuner_db import Finalist, ShapeCalls, Study, StudySummary, canonical, format_kv, summarize_error
from tuner_reports import summary
from tuner_reports.comparison import is_unfinished


def study_finder(studies: Sequence[StudySummary]) -> Callable[[str, ShapeCalls], int | None]:
    """Returns a function that gives the index of a shape's study on a device, or None if it has none.

    That is the current study, or for a captured kernel the latest one of its version, even if that is stale.
    """
    oldest_first = sorted(enumerate(studies), key=lambda each: (not each[1].stale, each[1].id))
    # A shape that was stored before the template gained a key has that key's default value.
    defaults = {(study.setup.device, study.setup.kernel): study.key_rules["defaults"] for _, study in oldest_first}

    def identity(device: str, kernel: str, shape: dict[str, Any]) -> tuple[str, str, str]:
        return device, kernel, canonical(defaults.get((device, kernel), {}) | shape)

    indices = {
        (identity(s.setup.device, s.setup.kernel, s.shape), version): index
        for index, s in oldest_first
        for version in ([s.setup.template] if s.stale else [s.setup.template, ""])
    }
    return lambda device, calls: indices.get((identity(device, calls.kernel, calls.shape), calls.template))


def row(calls: ShapeCalls, study: Study | None = None) -> dict[str, Any]:
    """Returns one shape of a workload, as JSON data. Its times are per call, and only those from a device."""
    trials = study.trials if study else []
    default = [study.rebenchmark.default] if study and study.rebenchmark else []
    own = set(map(canonical, calls.own_configs or default))
    wrong = [trial.config for trial in trials if trial.outcome.status == "wrong"]
    found: dict[str, Any] = {
        "kernel": calls.kernel,
        "shape": format_kv(study.short_shape if study else calls.shape),
        "calls": calls.count,
        "wrong": len(wrong),
        "untuned": _why_untuned(study) if calls.template and not (study and study.best) else "",
        "own_wrong": [
            format_kv({name: value for name, value in config.items() if value is not None})
            for config in wrong
            if canonical(config) in own
        ],
    }
    if not (study and (best := study.best)) or study.setup.interpreted:
        return found | {"before": None, "after": None, "baseline": None}
    before = _fastest_of(study, best, own)
    if before and (before.us < best.us or not summary.ratio(before, best)["significant"]):
        before = best
    return found | {"before": before and before.us, "after": best.us, "baseline": _baseline(study, best)}


def _why_untuned(study: Study | None) -> str:
    """Returns why a captured shape has no winner."""
    if not study:
        # A search stores nothing for a shape whose configs it cannot check.
        return "no majority of its configs agrees on a nonzero output, or the search stopped before it"
    if is_unfinished(study):
        return "its search has not finished"
    return summarize_error(study.failures[0][0].outcome.message)


def _fastest_of(study: Study, best: Finalist, configs: set[str]) -> Finalist | None:
    """Returns the time of the fastest correct one of these configs.

    If it was not in the re-benchmark, that is the winner's time, scaled by the ratio of the two configs' trials.
    """
    assert study.rebenchmark
    quick = {canonical(trial.config): trial.outcome.us for trial in study.trials if trial.outcome.us}
    finalists = {canonical(each.config): each for each in study.rebenchmark.finalists}
    if not (correct := configs & quick.keys()):
        return None
    if (key := min(sorted(correct), key=quick.__getitem__)) in finalists:
        return min((finalists[each] for each in correct & finalists.keys()), key=lambda each: each.us)
    scale = quick[key] / quick[canonical(best.config)]
    return Finalist({}, scale * best.us, scale * best.low_us, scale * best.high_us)


def _baseline(study: Study, best: Finalist) -> dict[str, Any] | None:
    """Returns the fastest baseline's name, and its `lead` per call in microseconds, which is 0 unless it is ahead."""
    if not (fastest := summary.fastest_baseline(study)):
        return None
    ratio = fastest["ratio"]
    return {"name": fastest["name"], "lead": max(1 - ratio["value"], 0) * best.us if ratio["significant"] else 0}
