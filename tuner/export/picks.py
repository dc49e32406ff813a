"""Chooses the config that each exported row holds."""

import logging
from dataclasses import dataclass

from tuner.errors import BadInput, TunerError
from tuner_db import Study, Trial, canonical

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pick:
    study: Study
    trial: Trial
    us: float
    gain: float | None


def winners(studies: list[Study], allow_interpreter: bool) -> list[Pick]:
    won = [
        Pick(study, trial, best.us, study.gain)
        for study in studies
        if not study.stale and (best := study.best) and (trial := study.trial(best.config))
    ]
    chosen = [pick for pick in won if allow_interpreter or not pick.study.setup.interpreted]
    if won and not chosen:
        raise BadInput("every result was timed in the interpreter, which says nothing about a GPU: "
                       "search on one, or pass --allow-interpreter")  # fmt: skip
    # Where several samples share a key, the last one searched speaks for it.
    in_order = sorted(chosen, key=lambda pick: pick.study.rebenchmark.seen_until if pick.study.rebenchmark else 0)
    latest = {(pick.study.setup, canonical(pick.study.key)): pick for pick in in_order}
    return [pick for pick in chosen if latest[pick.study.setup, canonical(pick.study.key)] is pick]


def warn_of_gaps(studies: list[Study], picks: list[Pick], allow_interpreter: bool) -> None:
    told = {(pick.study.setup.device, pick.study.title) for pick in picks}
    keys = {(pick.study.setup, canonical(pick.study.key)) for pick in picks}
    for study in studies:
        if (name := (study.setup.device, study.title)) in told or (study.setup, canonical(study.key)) in keys:
            continue
        told.add(name)
        if study.stale:
            why = "it is stale; search it again to verify it"
        elif study.setup.interpreted and not allow_interpreter:
            why = "it was timed in the interpreter"
        else:
            why = "its search did not finish" if study.counts["ok"] else "it has no correct config"
        log.warning("Left out %s on %s: %s.", name[1], name[0], why)
    if not picks:
        raise TunerError("there is no current, correct result to export: run `tuner search`")
