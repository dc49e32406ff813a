"""`tuner export`: writes the stored winners as a table. It imports torch only if rows are to be checked on a device."""

import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner import results
from tuner.benchmark.early_start import spare_workers
from tuner.errors import TunerError, describe_error
from tuner.files import check_replaceable, write_atomically
from tuner.kernel_names import Kernel, stored_kernels
from tuner.program import has_gpu
from tuner.results import ExportResult
from tuner.search.options import ProgressFactory, no_progress
from tuner.tables import python_format, select, vllm_format
from tuner.tables.select import Selection
from tuner_db import Store, StudySummary
from tuner_reports.summary import is_baseline

if TYPE_CHECKING:
    from tuner.benchmark.local import SharedWorkers

log = logging.getLogger(__name__)

FORMAT = 1
# The runtime's limit. Importing it from there would import torch.
MAX_ROWS = 200_000


def export_table(
    out: Path,
    db: str,
    *,
    kernels: Sequence[Kernel] = (),
    templates: Mapping[str, Kernel] = {},
    device: str = "auto",
    must_check: bool = False,
    max_configs: int | None = None,
    allow_interpreter: bool = False,
    for_vllm: bool = False,
    progress: ProgressFactory = no_progress,
) -> ExportResult:
    """Write the table of some kernels, or of all.

    A user's kernel has its rows checked if it is given as a template, or else if `templates` has one for its name.
    With `must_check` it is an error if `device` fails to check a kernel's rows, and otherwise a warning.
    With `for_vllm`, `out` is a folder for vLLM's config files.
    """
    if for_vllm:
        vllm_format.check_folder(out)
    else:
        check_replaceable(out, "table")
    with Store(db) as store:
        given = stored_kernels(store, kernels)
        studies = store.summaries(*given, counted=False)
        selected = select.winners(studies, allow_interpreter)
        select.warn_of_missing_rows(store, studies, selected, allow_interpreter)
        if names := _kernels_to_validate(selected, device.lower(), max_configs):
            with _shared_workers(device) as workers:
                for name in names:
                    kernel = templates.get(name) or given.get(name, name)
                    _validate(db, kernel, name, device.lower(), workers, must_check, max_configs, progress)
            if not (selected := select.winners(store.summaries(*given, counted=False), allow_interpreter)):
                raise TunerError("every row failed its check on the device: fix the kernel, and search again")
        reductions = list(select.limit_configs(store, selected, max_configs)) if max_configs else []
    if reductions:
        selected = [row for reduction in reductions for row in reduction.kept]
    for row in (row for reduction in reductions for row in reduction.dropped):
        log.warning(
            "Left out %s: none of the kept configs is known to be correct on it. Raise --max-configs, or export on "
            "its device.",
            row.study.title,
        )
    if for_vllm:
        selected = vllm_format.usable_rows(selected)
    for row in selected:
        if failure := row.trial.outcome.kernel_metadata.get("near_fault"):
            log.warning("The row for %s serves only that shape, since its config is %s", row.study.title, failure)
    if untested := sum(not row.trial.stress_tested for row in selected):
        log.warning("%d row(s) have not had the stress test for races: export on their device to run it.", untested)
    if len(selected) > MAX_ROWS:
        log.warning(
            "The table has %s rows, and a program can load at most %s: export one --kernel to a table.",
            *(f"{count:,}" for count in (len(selected), MAX_ROWS)),
        )

    table, remarks = build_table(selected), list(map(str, reductions))
    if for_vllm:
        remarks += vllm_format.write_folder(out, selected)
    else:
        write_table(out, table)
    interpreted = any(row.study.setup.interpreted for row in selected)
    return ExportResult(
        path=out,
        rows=len(selected),
        unchecked=sum(row["near"] is None for row in table["rows"]),
        remarks=[*remarks, *[results.INTERPRETER_NOTE] * interpreted],
    )


def write_table(out: Path, table: dict[str, Any]) -> None:
    """Write a table as Python or as JSON, according to the file's suffix."""
    as_python = out.suffix.lower() == ".py"
    write_atomically(out, python_format.render(table) if as_python else json.dumps(table, indent=1) + "\n")


def build_table(selected: list[Selection]) -> dict[str, Any]:
    """Return a table as plain data, which is exactly what a .json table holds."""
    setups = {row.study.setup: _key_rules(row.study) for row in selected}
    return {
        "format": FORMAT,
        "setups": [dataclasses.asdict(setup) | rules for setup, rules in setups.items()],
        "rows": list(map(_row, selected)),
    }


def _kernels_to_validate(selected: list[Selection], device: str, max_configs: int | None) -> list[str]:
    """Return the kernels with rows that need the device."""
    if device == "none" or (device == "auto" and not has_gpu()):
        return []
    here = [row for row in selected if row.study.setup.interpreted == device.startswith("cpu")]
    checked = [row.trial.stress_tested and "near" in row.trial.outcome.kernel_metadata for row in here]
    return sorted({row.study.setup.kernel for row, done in zip(here, checked, strict=True) if max_configs or not done})


@contextlib.contextmanager
def _shared_workers(device: str) -> Iterator[Callable[[], "SharedWorkers"]]:
    """Start the workers for all kernels' checks. Getting them imports torch, which may fail as any check may."""

    @functools.cache
    def workers() -> "SharedWorkers":
        from tuner.benchmark.local import SharedWorkers
        from tuner.tables.validate import TIMEOUT_S

        return stack.enter_context(SharedWorkers(TIMEOUT_S, spare))

    with spare_workers(device) as spare, contextlib.ExitStack() as stack:
        yield workers


def _validate(
    db: str,
    kernel: Kernel,
    name: str,
    device: str,
    workers: Callable[[], "SharedWorkers"],
    must_check: bool,
    max_configs: int | None,
    progress: ProgressFactory,
) -> None:
    """Check one kernel's rows on a device."""
    try:
        from tuner import backends, templates
        from tuner.tables import validate

        chosen = backends.choose_device(device)
        # A graphics card that torch cannot use is no reason to start the interpreter.
        if device != "auto" or chosen.timing == "device":
            validate.validate_rows(db, templates.spec_of(kernel), chosen, workers(), max_configs, progress)
    except Exception as error:
        cause = str(error) if isinstance(error, TunerError) else describe_error(error)
        if not must_check:
            log.warning(
                "The rows of %s could not be checked on nearby shapes, and are exported unchecked: %s", name, cause
            )
        else:
            kind = type(error) if isinstance(error, TunerError) else TunerError
            raise kind(f"the rows of {name} could not be checked ({cause}): fix that, or pass --device none") from error


def _key_rules(study: StudySummary) -> dict[str, Any]:
    sample = study.key_rules.get("sample", ())
    defaults = {name: value for name, value in study.key_rules["defaults"].items() if name not in sample}
    return {"defaults": defaults, "same_as": study.key_rules["same_as"]}


def _ratios(selected: Selection) -> dict[str, float]:
    """Return a row's `ratio` and `eager_ratio`, if the peers were timed on a device beside the exported config."""
    times = selected.study.peer_times
    if times is None or times.ours.config != selected.trial.config or selected.study.setup.interpreted:
        return {}
    if not (ratios := {name: round(p.us / times.ours.us, 3) for name, p in times.peers.items() if is_baseline(name)}):
        return {}
    fastest, eager = min(ratios.values()), ratios.get("eager") or ratios.get("SDPA") or 0
    return {"ratio": fastest} | ({"eager_ratio": eager} if eager > fastest else {})


def _row(selected: Selection) -> dict[str, Any]:
    study, trial = selected.study, selected.trial
    return {
        "kernel": study.setup.kernel,
        "device": study.setup.device,
        "shape": study.key,
        "config": trial.pinned,
        "host": trial.host_knobs,
        "us": round(selected.us, 2),
        "gain": selected.gain and round(selected.gain, 3),
        **_ratios(selected),
        "timing": study.setup.timing,
        "near": trial.outcome.kernel_metadata.get("near"),
        "sample": study.sample,
    }
