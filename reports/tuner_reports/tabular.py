"""Writes the summary or a comparison as CSV, Markdown or JSON. Its column names and values are public."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

from tuner_db import StudySummary
from tuner_reports import summary
from tuner_reports.comparison import VERDICTS, Comparison, verdict_name

_ID_COLUMNS = ["kernel", "shape", "device", "marks"]
_SUMMARY_COLUMNS = [*_ID_COLUMNS, "default_us", "best_us", "best_low_us", "best_high_us", "gain"]
_SUMMARY_COLUMNS += ["peer", "peer_us", "raced_us", "peer_ratio", "trials", "failed", "config"]
_COMPARISON_COLUMNS = [*_ID_COLUMNS, "verdict", "before_us", "after_us", "change_percent", "knobs"]


def tabulate(studies: Sequence[StudySummary], form: str, comparison: Comparison | None = None) -> str:
    """Returns the comparison if there is one, or else the summary, as a table. `form` is csv, md or json."""
    if comparison:
        table = [_COMPARISON_COLUMNS, *map(_comparison_cells, comparison.rows())]
    else:
        table = [_SUMMARY_COLUMNS, *map(_summary_cells, studies)]
    if form == "json":
        return _json(table, comparison)
    return _csv(table) if form == "csv" else _markdown(table)


def _summary_cells(study: StudySummary) -> list[Any]:
    row, peer, trials = summary.row(study), summary.fastest_baseline(study), sum(study.counts.values())
    peer_cells = (
        [peer["name"], _us(peer["time"]), _us(peer["ours"]), _ratio(peer["ratio"], "level")] if peer else [None] * 4
    )
    times = _us(row["default"]), *(_us(row["best"], index) for index in range(3))
    return [
        *_id_cells(row),
        *times,
        _ratio(row["gain"], "none"),
        *peer_cells,
        trials,
        trials - row["counts"]["ok"],
        row["config"],
    ]


def _comparison_cells(row: dict[str, Any]) -> list[Any]:
    percent = None if row["change"] is None else round(100 * row["change"], 1)
    return [*_id_cells(row), row["verdict"], _us(row["before"]), _us(row["after"]), percent, row["knobs"]]


def _id_cells(row: dict[str, Any]) -> list[str]:
    return [row["kernel"], row["shape"], row["device"], " ".join(row["marks"])]


def _us(interval: list[float] | None, index: int = 0) -> float | None:
    return round(interval[index], 2) if interval else None


def _ratio(ratio: dict[str, Any] | None, within_noise: str) -> Any:
    return ratio and (round(ratio["value"], 3) if ratio["significant"] else within_noise)


def _json(table: list[list[Any]], comparison: Comparison | None) -> str:
    results = [dict(zip(table[0], cells, strict=True)) for cells in table[1:]]
    for result in results:
        result["marks"] = result["marks"].split()
    head: dict[str, Any] = {"report": "summary"}
    if comparison:
        counts = dict.fromkeys(map(verdict_name, VERDICTS), 0)
        for result in results:
            result["verdict"] = verdict_name(result["verdict"])
            counts[result["verdict"]] += 1
        head = {"report": "comparison", "before": comparison.before_name, "after": comparison.after_name}
        head["counts"] = counts
    return json.dumps(head | {"results": results}, indent=2) + "\n"


def _csv(table: list[list[Any]]) -> str:
    def escape(cell: Any) -> Any:
        # Stop a spreadsheet from running text as a formula, even if it splits cells on another separator.
        return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", cell) if isinstance(cell, str) else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(escape, row) for row in table)
    return text.getvalue()


def _markdown(table: list[list[Any]]) -> str:
    def escape(cell: Any) -> str:
        text = re.sub(r"([\\`*\[\]|~$!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(str(cell).split()))
        return "" if cell is None else text.replace("&", "&amp;").replace("<", "&lt;")

    head, *rows = ([escape(cell) for cell in row] for row in table)
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))
