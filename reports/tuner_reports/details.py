"""One search: how it went, why its winner wins, and what failed."""

import itertools
import math
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tuner_db import Screened, Screening, Study, Trial, canonical, format_kv, summarize_error
from tuner_reports.codegen import literal, triton_config

_EXAMPLES = 20
# A trial's own phases do not cover passing it between processes.
_HANDOVER_S = 1.0
_GRF = "grf_mode"


def of_study(study: Study) -> dict[str, Any]:
    """Trials are columns, and a config is the index of each knob's value, which keeps a large page small."""
    trials, best, default = study.trials, study.best, study.rebenchmark.default if study.rebenchmark else None
    configs = [trial.config for trial in trials]
    knobs = _knobs(configs)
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
        "importance": importance(trials, winner) if winner else [],
        "grf": grf_pairs((trial.config, trial.outcome.us) for trial in trials),
        "pinned": _pinned(winner) if winner else "",
        "failures": [_failure(study, group) for group in study.failures],
    }


def of_screening(screening: Screening, entries: Sequence[Screened]) -> dict[str, Any]:
    built = [each for each in entries if each.kernel_metadata]
    return {
        "kernel": screening.kernel,
        "label": f"{screening.kernel} {format_kv(screening.shape)} for {screening.target}, with {screening.compiler}",
        "failed": sum(bool(each.error) for each in entries),
        "total": len(entries),
        # Other vendors have no block loads, and older rows do not say.
        "block_loads": [
            each.kernel_metadata["block_loads"] for each in built if each.kernel_metadata.get("block_loads") is not None
        ],
        "configs": [
            [format_kv(each.config), each.kernel_metadata["shared"], each.kernel_metadata["spills"]] for each in built
        ],
        "grf": grf_pairs((each.config, each.kernel_metadata["spills"]) for each in built),
    }


def importance(trials: Sequence[Trial], winner: Trial) -> list[dict[str, Any]]:
    """What is lost without each of the winner's values: the best time with another, over the best time with it.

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
    """For configs that differ only in having 128 or 256 registers: the other knobs, and the figure with each."""
    by_tiles: dict[str, dict[str, Any]] = defaultdict(dict)
    for config, figure in figures:
        if _GRF in config and figure is not None:
            others = {name: value for name, value in config.items() if name != _GRF}
            by_tiles[canonical(others)] |= {"label": format_kv(others), str(config[_GRF]): figure}
    return [[each["label"], each["128"], each["256"]] for each in by_tiles.values() if {"128", "256"} <= each.keys()]


def command(study: Study, trial: Trial) -> str:
    source, outcome = study.key_rules.get("source", study.setup.kernel), trial.outcome
    # A value with a comma in it would be cut there.
    config = canonical(trial.config) if "," in "".join(map(str, trial.config.values())) else format_kv(trial.config)
    words = ["tuner", "run", "--kernel", source, "--shape", format_kv(study.shape), "--config", config]
    words += ["--device", "cpu"] * study.setup.interpreted
    words += ["--seed", str(outcome.kernel_metadata["seed"])] if outcome.kernel_metadata.get("seed") else []
    words += ["--timeout", f"{outcome.timeout_s:g}"] if outcome.status == "timeout" and outcome.timeout_s else []
    return shlex.join(words)


def _knobs(configs: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    def order(value: Any) -> tuple[bool, Any]:
        return (False, value) if isinstance(value, int | float) else (True, str(value))

    names = dict.fromkeys(itertools.chain.from_iterable(configs))
    return {name: sorted({config.get(name, "-") for config in configs}, key=order) for name in names}


def _seconds(trials: Sequence[Trial]) -> list[float]:
    """When each ended. A pause between two runs of a search does not count."""
    steps, last = [], None
    for trial in trials:
        outcome = trial.outcome
        own = (
            outcome.compile_s
            + outcome.check_s
            + outcome.time_s
            + (outcome.status == "timeout") * (outcome.timeout_s or 0)
        )
        steps.append(own if last is None else min(trial.finished_at - last, own + _HANDOVER_S))
        last = trial.finished_at
    return [round(total, 2) for total in itertools.accumulate(steps)]


def _pinned(winner: Trial) -> str:
    host = f"\n# Host-side knobs: {literal(winner.host_knobs)}" if winner.host_knobs else ""
    return triton_config(winner.pinned) + host


def _failure(study: Study, trials: Sequence[Trial]) -> dict[str, Any]:
    first = trials[0].outcome
    return {
        "kind": f"{first.status} at {first.phase}",
        "cause": first.cause,
        "gist": summarize_error(first.message),
        "count": len(trials),
        "examples": [[format_kv(t.config), t.outcome.message, command(study, t)] for t in trials[:_EXAMPLES]],
    }
