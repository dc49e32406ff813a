"""A table as plain data. A .json table is exactly this."""

import dataclasses
from typing import Any

from tuner.export.picks import Pick
from tuner_db import Study

FORMAT = 1


def build(picks: list[Pick]) -> dict[str, Any]:
    setups = {pick.study.setup: _key_rules(pick.study) for pick in picks}
    return {
        "format": FORMAT,
        "setups": [dataclasses.asdict(setup) | rules for setup, rules in setups.items()],
        "rows": list(map(_row, picks)),
    }


def _key_rules(study: Study) -> dict[str, Any]:
    sample = study.key_rules.get("sample", ())
    defaults = {name: value for name, value in study.key_rules["defaults"].items() if name not in sample}
    return {"defaults": defaults, "same_as": study.key_rules["same_as"]}


def _row(pick: Pick) -> dict[str, Any]:
    study = pick.study
    return {
        "kernel": study.setup.kernel,
        "device": study.setup.device,
        "shape": study.key,
        "config": pick.trial.pinned,
        "host": pick.trial.host_knobs,
        "us": round(pick.us, 2),
        "gain": pick.gain and round(pick.gain, 3),
        "timing": study.setup.timing,
        "near": pick.trial.outcome.kernel_metadata.get("near"),
        "sample": study.sample,
    }
