"""Stored studies as the commands show them."""

from collections.abc import Callable, Iterator
from typing import Any

from tuner.errors import BadInput, TunerError, unknown_name
from tuner_db import Store, Study, format_kv, redact_url, summarize_error

INTERPRETER_NOTE = "Interpreter times say nothing about a GPU: they only show that these configs are correct."

_CAUSES_SHOWN = 5


def read(db: str, kernel: str | None) -> list[Study]:
    with Store(db) as store:
        known = store.kernels()
        if kernel is not None and kernel not in known:
            # `search` takes file.py:name, and a built-in's name in any case.
            name = kernel.rpartition(":")[2]
            if not (found := [each for each in known if each.lower() == name.lower()]):
                raise unknown_name(f"kernel in {redact_url(db)}", kernel, known)
            kernel = found[0]
        return store.studies(kernel)


def of_one_setup(studies: list[Study], device: str | None) -> list[Study]:
    """The current studies, which must all be of one kernel on one device."""
    current = [study for study in studies if study.trials and not study.stale]
    if not current:
        raise TunerError("there are no results yet: run `tuner search`")
    chosen = [study for study in current if device is None or study.setup.device.lower() == device.lower()]
    if not chosen:
        raise unknown_name("device", str(device), (study.setup.device for study in current))
    for field in ("kernel", "device"):
        if len(names := sorted({getattr(study.setup, field) for study in chosen})) > 1:
            raise BadInput(f"there are results for {' and '.join(names)}: choose one with --{field}")
    return chosen


def as_json(study: Study, default: dict[str, Any] | None = None) -> dict[str, Any]:
    best, timed_default, setup = study.best, study.default, study.setup
    if default is None:
        # A search starts from its default.
        default = (
            study.rebenchmark.default if study.rebenchmark else next((trial.config for trial in study.trials), None)
        )
    return {
        "kernel": setup.kernel,
        "shape": study.key,
        "sample": study.sample,
        "device": setup.device,
        "timing": setup.timing,
        "stale": study.stale,
        "versions": {"template": setup.template, "triton": setup.triton, "driver": setup.driver},
        "best": {"config": best.config, "us": best.us} if best else None,
        "default": {"config": default, "us": timed_default.us if timed_default else None},
        "trials": study.counts,
    }


def summary(studies: list[Study], heading: Callable[[str], str] = str) -> str:
    """`heading` styles the name of each study."""
    lines = []
    for study in studies:
        lines.append(heading(f"{study.title} on {study.setup.device}") + "".join(f" [{mark}]" for mark in study.marks))
        lines += [f"  {label:<8} {text}" for label, text in _lines(study)]
    if any(study.setup.interpreted for study in studies):
        lines.append(INTERPRETER_NOTE)
    return "".join(f"{line}\n" for line in lines)


def failures(study: Study) -> list[str]:
    """One line for each cause, commonest first."""
    firsts = ((len(trials), trials[0].outcome, trials[0].config) for trials in study.failures)
    return [
        f"{count} {outcome.status} at {outcome.phase}: {summarize_error(outcome.message)} (such as {format_kv(config)})"
        for count, outcome, config in firsts
    ]


def _lines(study: Study) -> Iterator[tuple[str, str]]:
    best, default = study.best, study.default
    if best is None:
        yield "best", "none yet: run the search again to finish it" if study.counts["ok"] else "no correct config"
    elif best == default:
        yield "best", f"{best.us:,.2f} us  {format_kv(best.config)}  (the default: nothing beat it beyond the noise)"
    else:
        gain = f"  ({study.gain:.2f}x the default)" if default else ""
        yield "best", f"{best.us:,.2f} us  {format_kv(best.config)}{gain}"
        yield "default", f"{default.us:,.2f} us  {format_kv(default.config)}" if default else "failed"
    yield "trials", study.tally
    for cause in failures(study)[:_CAUSES_SHOWN]:
        yield "", cause
