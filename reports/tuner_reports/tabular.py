"""The summary, or a comparison, as a CSV or Markdown table."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from tuner_db import Study
from tuner_reports import summary
from tuner_reports.changes import Comparison

_NAMES = ["kernel", "shape", "device", "marks"]
_SUMMARY = [*_NAMES, "default_us", "best_us", "best_low_us", "best_high_us", "gain"]
_SUMMARY += ["peer", "peer_us", "raced_us", "peer_ratio", "trials", "failed", "config"]
_CHANGES = [*_NAMES, "verdict", "before_us", "after_us", "change_percent", "knobs"]


def tabulate(studies: Sequence[Study], form: str, comparison: Comparison | None = None) -> str:
    """`form` is "csv" or "md"."""
    if comparison:
        table = [_CHANGES, *map(_change, comparison.rows())]
    else:
        table = [_SUMMARY, *(_summary(summary.row(study)) for study in studies)]
    return _csv(table) if form == "csv" else _markdown(table)


def _summary(row: dict[str, Any]) -> list[Any]:
    peer, trials = next(iter(row["peers"]), None), sum(row["counts"].values())
    against = (
        [peer["name"], _us(peer["time"]), _us(peer["ours"]), _ratio(peer["ratio"], "level")] if peer else [None] * 4
    )
    times = _us(row["default"]), *(_us(row["best"], index) for index in range(3))
    return [
        *_names(row),
        *times,
        _ratio(row["gain"], "none"),
        *against,
        trials,
        trials - row["counts"]["ok"],
        row["config"],
    ]


def _change(row: dict[str, Any]) -> list[Any]:
    percent = None if row["change"] is None else round(100 * row["change"], 1)
    return [*_names(row), row["verdict"], _us(row["before"]), _us(row["after"]), percent, row["knobs"]]


def _names(row: dict[str, Any]) -> list[str]:
    return [row["kernel"], row["shape"], row["device"], " ".join(row["marks"])]


def _us(timed: list[float] | None, index: int = 0) -> float | None:
    return round(timed[index], 2) if timed else None


def _ratio(ratio: dict[str, Any] | None, within_noise: str) -> Any:
    return ratio and (round(ratio["value"], 3) if ratio["real"] else within_noise)


def _csv(table: list[list[Any]]) -> str:
    def inert(cell: Any) -> Any:
        # A spreadsheet takes such text for a formula, also after a separator other than ours.
        return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", cell) if isinstance(cell, str) else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(inert, row) for row in table)
    return text.getvalue()


def _markdown(table: list[list[Any]]) -> str:
    def inert(cell: Any) -> str:
        text = re.sub(r"([\\`*\[\]|~$!]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(str(cell).split()))
        return "" if cell is None else text.replace("&", "&amp;").replace("<", "&lt;")

    head, *rows = ([inert(cell) for cell in row] for row in table)
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))
