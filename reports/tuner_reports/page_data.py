"""Collects the data that the dashboard's scripts draw. Within it, a study's `id` is its index in `studies`."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tuner_db import Study, StudySummary, Workload, canonical
from tuner_reports import details, summary
from tuner_reports import workloads as workload_data
from tuner_reports.comparison import Comparison, verdict_name


def page_data(
    studies: Sequence[StudySummary],
    comparison: Comparison | None,
    workloads: Sequence[Workload],
    read_study: Callable[[StudySummary], Study] | None,
    in_progress: Callable[[StudySummary], bool] | None,
) -> dict[str, Any]:
    """Returns the studies, comparison and workloads as JSON data. See `page.render` for the arguments."""
    # Studies go by their identity as objects, because the ids of two databases overlap.
    shown, before = list(studies), set()
    if comparison:
        olds, news = ({id(pair[side]) for pair in comparison.pairs()} for side in (0, 1))
        before = olds - news
        shown = [s for s in comparison.after if id(s) in news] + [s for s in comparison.before if id(s) in before]

    find, waiting = workload_data.study_finder(shown), defaultdict(list)
    shapes: list[list[dict[str, Any]]] = [[] for _ in workloads]
    for workload, rows in zip(workloads, shapes, strict=True):
        for calls in workload.calls:
            rows.append(workload_data.row(calls) | {"id": find(workload.device, calls)})
            waiting[rows[-1]["id"]].append((rows[-1], calls))

    entries = []
    # A device's peaks may be stored with a study that is not compared.
    peaks = [study.ceilings for study in summary.with_ceilings([*shown, *studies])]
    for index, study in enumerate(shown):
        # One study's trials are in memory at a time.
        whole = replace(read_study(study) if read_study else study, ceilings=peaks[index], stale=study.stale)
        assert isinstance(whole, Study)
        is_before, is_open = id(study) in before, bool(in_progress and not whole.best and in_progress(whole))
        marks = whole.marks + ["before"] * is_before + ["in progress"] * is_open
        own = {"id": index, "link": _link(study, is_before), "marks": marks, "details": details.of_study(whole)}
        entries.append(summary.row(whole) | own | {"setup_digest": _digest(vars(study.setup))})
        for row, calls in waiting[index]:
            row |= workload_data.row(calls, whole)

    return {
        "studies": entries,
        "changes": comparison and _changes(comparison, shown),
        "workloads": [
            {"kind": each.kind, "name": each.name, "device": each.device, "shapes": rows}
            for each, rows in zip(workloads, shapes, strict=True)
        ],
    }


def _link(study: StudySummary, is_before: bool) -> dict[str, str]:
    """Returns the parts of the URL that name a study. With no `setup`, they name the shape's current one."""
    # A title cuts long values short, so two shapes can have the same one.
    cut = {name: study.shape[name] for name, value in study.short_shape.items() if value != study.shape[name]}
    return {
        "shape": study.title + (_digest(cut) if cut else ""),
        "on": study.setup.device,
        "setup": "before" if is_before else _digest(vars(study.setup)) if study.stale else "",
    }


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(canonical(values).encode()).hexdigest()[:8]


def _changes(comparison: Comparison, shown: Sequence[StudySummary]) -> dict[str, Any]:
    """Returns the comparison's rows, each with the ids of its `studies` before and after."""
    indices = {id(study): index for index, study in enumerate(shown)}
    rows = [
        row | {"verdict": verdict_name(row["verdict"]), "studies": [indices.get(id(study)) for study in pair]}
        for pair, row in comparison.pairs_with_rows()
    ]
    return {"before": comparison.before_name, "after": comparison.after_name, "rows": rows}
