"""Chooses what is exported, as plain data. A .json table is exactly this."""

import dataclasses
import logging
from typing import Any

from tuner.errors import BadInput, TunerError
from tuner_db import Finalist, Study, canonical

log = logging.getLogger(__name__)

FORMAT = 1

# Only the interpreter leaves these open, as it ignores both.
_LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 3}


def build(studies: list[Study], allow_interpreter: bool) -> dict[str, Any]:
    current = [study for study in studies if not study.stale]
    won = [(study, best) for study in current if (best := study.best)]
    chosen = [(study, best) for study, best in won if allow_interpreter or not study.setup.interpreted]
    if won and not chosen:
        raise BadInput("every result was timed in the interpreter, which says nothing about a GPU: "
                       "search on one, or pass --allow-interpreter")  # fmt: skip
    _warn_of_gaps(studies, [study for study, _ in chosen], allow_interpreter)
    if not chosen:
        raise TunerError("there is no current, correct result to export: run `tuner search`")
    setups = {study.setup: _key_rules(study) for study, _ in chosen}
    # Where several samples share a key, the last one searched speaks for it.
    latest = {
        (s.setup, canonical(s.key)): s for s, _ in sorted(chosen, key=lambda pair: pair[0].trials[-1].finished_at)
    }
    chosen = [(study, best) for study, best in chosen if latest[study.setup, canonical(study.key)] is study]
    return {
        "format": FORMAT,
        "setups": [dataclasses.asdict(setup) | rules for setup, rules in setups.items()],
        "rows": [_row(study, best) for study, best in chosen],
    }


def _key_rules(study: Study) -> dict[str, Any]:
    sample = study.key_rules.get("sample", ())
    defaults = {name: value for name, value in study.key_rules["defaults"].items() if name not in sample}
    return {"defaults": defaults, "same_as": study.key_rules["same_as"]}


def _row(study: Study, best: Finalist) -> dict[str, Any]:
    trial = study.trial(best.config)
    facts = trial.outcome.facts if trial else {}
    host = {name: best.config[name] for name in facts.get("host", ())}
    config = {name: value for name, value in best.config.items() if name not in host}
    # What was measured, which is not always what triton.Config would fill in.
    options = {name: config.get(name, value) for name, value in _LAUNCH_OPTIONS.items()} | facts.get("options", {})
    knobs = {name: value for name, value in sorted(config.items()) if name not in options}
    return {
        "kernel": study.setup.kernel,
        "device": study.setup.device,
        "shape": study.key,
        "config": knobs | options,
        "host": host,
        "us": round(best.us, 2),
        "gain": study.gain and round(study.gain, 3),
        "timing": study.setup.timing,
    }


def _warn_of_gaps(studies: list[Study], exported: list[Study], allow_interpreter: bool) -> None:
    told = {(study.setup.device, study.title) for study in exported}
    for study in studies:
        if (name := (study.setup.device, study.title)) in told:
            continue
        told.add(name)
        if study.stale:
            why = "it is stale; search it again to verify it"
        elif study.setup.interpreted and not allow_interpreter:
            why = "it was timed in the interpreter"
        else:
            why = "its search did not finish" if study.counts["ok"] else "it has no correct config"
        log.warning("Left out %s on %s: %s.", name[1], name[0], why)
