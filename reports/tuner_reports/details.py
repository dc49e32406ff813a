"""The data behind the dashboard's view of one shape (convergence, knob importance, failures) or one screening."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tuner_db import Finalist, Screened, Screening, Study, Trial, canonical, format_kv, summarize_error
from tuner_reports import reproduce
from tuner_reports.codegen import literal, triton_config

_MAX_EXAMPLES = 20
# The time allowed per trial for passing it between processes, which its own timers do not cover.
_OVERHEAD_S = 1.0
_GRF = "grf_mode"


def of_study(study: Study) -> dict[str, Any]:
    """Returns a study's trials and their analysis, as JSON data.

    To keep the page small, trials are stored by column, and each knob's `at` holds indices into its `values`.
    """
    trials, best, default = study.trials, study.best, study.rebenchmark.default if study.rebenchmark else None
    configs = [trial.config for trial in trials]
    knobs, finalists = _knobs(configs), study.rebenchmark.finalists if study.rebenchmark else []
    winner = study.trial(best.config) if best else None
    indices = {name: {value: index for index, value in enumerate(values)} for name, values in knobs.items()}
    return {
        "knobs": [
            {"name": name, "values": list(map(str, values)), "at": [indices[name][c.get(name, "-")] for c in configs]}
            for name, values in knobs.items()
        ],
        "us": [trial.outcome.us and round(trial.outcome.us, 3) for trial in trials],
        "seconds": _seconds(trials),
        "spills": [trial.outcome.kernel_metadata.get("spills") for trial in trials],
        "spent": {
            phase: sum(getattr(trial.outcome, field) for trial in trials)
            for phase, field in (("compile", "compile_s"), ("check", "check_s"), ("timing", "time_s"))
        },
        "winner": configs.index(best.config) if best else None,
        "default": configs.index(default) if default is not None and default in configs else None,
        "runner_up_us": min((each.us for each in finalists[1:] if _is_correct(study, each)), default=None),
        "importance": importance(trials, winner) if winner else [],
        "grf": grf_pairs((trial.config, trial.outcome.us) for trial in trials),
        "pinned": _config_source(winner) if winner else "",
        "failures": [_failure(study, group) for group in study.failures],
        "no_command": reproduce.why_no_command(study),
    }


def of_screening(screening: Screening, entries: Sequence[Screened]) -> dict[str, Any]:
    """Returns a screening's shared memory and spills per config, as JSON data."""
    compiled = [each for each in entries if each.kernel_metadata]
    return {
        "kernel": screening.kernel,
        "label": f"{screening.kernel} {format_kv(screening.shape)} for {screening.target}, with {screening.compiler}",
        "failed": sum(bool(each.error) for each in entries),
        "total": len(entries),
        # Only Intel has block loads, and older rows do not record them.
        "block_loads": [
            each.kernel_metadata["block_loads"]
            for each in compiled
            if each.kernel_metadata.get("block_loads") is not None
        ],
        "configs": [
            [format_kv(each.config), each.kernel_metadata["shared"], each.kernel_metadata["spills"]]
            for each in compiled
        ],
        "grf": grf_pairs((each.config, each.kernel_metadata["spills"]) for each in compiled),
    }


def importance(trials: Sequence[Trial], winner: Trial) -> list[dict[str, Any]]:
    """Returns each knob's importance: how much slower the best config is without the winner's value for that knob.

    Unlike a share of the variance, this does not depend on how often the search visited slow configs.
    """
    timed = [(trial.config, trial.outcome.us) for trial in trials if trial.outcome.us]
    found = []
    for name, value in winner.config.items():
        kept = min(us for config, us in timed if config.get(name) == value)
        if (other := min((us for config, us in timed if config.get(name) != value), default=math.inf)) < math.inf:
            found.append({"knob": f"{name}={value}", "loss": max(other / kept - 1, 0)})
    return sorted(found, key=lambda each: -each["loss"])


def grf_pairs(figures: Iterable[tuple[dict[str, Any], float | None]]) -> list[list[Any]]:
    """Pairs configs that differ only in GRF mode, as `[other knobs, figure with 128, figure with 256]`."""
    by_tiles: dict[str, dict[str, Any]] = defaultdict(dict)
    for config, figure in figures:
        if _GRF in config and figure is not None:
            others = {name: value for name, value in config.items() if name != _GRF}
            by_tiles[canonical(others)] |= {"label": format_kv(others), str(config[_GRF]): figure}
    return [[each["label"], each["128"], each["256"]] for each in by_tiles.values() if {"128", "256"} <= each.keys()]


def _is_correct(study: Study, finalist: Finalist) -> bool:
    return (trial := study.trial(finalist.config)) is not None and trial.outcome.status == "ok"


def _knobs(configs: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    def order(value: Any) -> tuple[bool, Any]:
        return (False, value) if isinstance(value, int | float) else (True, str(value))

    names = dict.fromkeys(itertools.chain.from_iterable(configs))
    return {name: sorted({config.get(name, "-") for config in configs}, key=order) for name in names}


def _seconds(trials: Sequence[Trial]) -> list[float]:
    """Returns the elapsed search time at the end of each trial, leaving out pauses between runs of the search."""
    steps, last = [], None
    for trial in trials:
        outcome = trial.outcome
        duration = (
            outcome.compile_s
            + outcome.check_s
            + outcome.time_s
            + (outcome.status == "timeout") * (outcome.timeout_s or 0)
        )
        steps.append(duration if last is None else min(trial.finished_at - last, duration + _OVERHEAD_S))
        last = trial.finished_at
    return [round(total, 2) for total in itertools.accumulate(steps)]


def _config_source(winner: Trial) -> str:
    host = f"\n# Host-side knobs: {literal(winner.host_knobs)}" if winner.host_knobs else ""
    return triton_config(winner.pinned) + host


def _failure(study: Study, trials: Sequence[Trial]) -> dict[str, Any]:
    first = trials[0].outcome
    return {
        "kind": f"{first.status} at {first.phase}",
        "cause": first.cause,
        "summary": summarize_error(first.message),
        "count": len(trials),
        "examples": [
            [format_kv(t.config), t.outcome.message, reproduce.command(study, t)] for t in trials[:_MAX_EXAMPLES]
        ],
    }
