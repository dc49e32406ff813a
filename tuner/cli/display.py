"""Prints results on stdout, and progress on stderr."""

import contextlib
import json
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import click
import rich.progress
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from tuner import results
from tuner.search.options import Progress, ProgressFactory
from tuner_db import format_kv, summarize_error

_LOG_EVERY_S = 5
_UNLIMITED_WIDTH = 10**6


def print_json(value: Any) -> None:
    """Prints a value as indented JSON."""
    click.echo(json.dumps(value, indent=2))


def print_table(justify: str, rows: Sequence[Sequence[object]]) -> None:
    """Prints rows as aligned columns. `justify` has "<" or ">" for each column.

    Cells are plain text, never markup. No line is wrapped or cut, so that the output can be piped to `grep`.
    """
    columns = (Column(justify="left" if side == "<" else "right", no_wrap=True) for side in justify)
    table = Table(*columns, box=None, show_header=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console(width=_UNLIMITED_WIDTH)
    for line in console.render_lines(table, pad=False):
        click.echo("".join(segment.text for segment in line).rstrip())


def print_results(found: list[results.SearchResult], as_json: bool) -> None:
    """Prints the results of `search` or `best`."""
    if as_json:
        print_json({"results": [result.to_dict() for result in found]})
    else:
        click.echo(results.format_results(found, lambda heading: click.style(heading, bold=True)), nl=False)


def print_export(result: results.ExportResult) -> None:
    """Prints what `export` wrote."""
    unchecked = f", {result.unchecked} unchecked on nearby shapes" if result.unchecked else ""
    click.echo("\n".join([f"Wrote {result.rows} row(s) to {result.path}{unchecked}", *result.remarks]))


def print_model_bench(found: dict[str, Any]) -> None:
    """Prints the result of `tuner bench --model`."""
    table = [["mode", "phase", "batch", "tokens", f"{found['baseline']}, ms", "ours, ms", "ratio", "our calls"]]
    for row in found["results"]:
        case = [str(row[name]) for name in ("mode", "phase", "batch", "tokens")]
        times = [f"{row['stock_ms']:.2f}", f"{row['ms']:.2f}", f"{row['ratio']:.2f}x"]
        table.append([*case, *times, f"{sum(row['calls'].values()):,}"])
    table += [[mode, "geomean", "", "", "", "", f"{mean:.3f}x", ""] for mode, mean in found["geomean"].items()]
    click.echo(f"{found['model']} with {found['layers']} layer(s), on {found['device']}")
    print_table("<<>>>>>>", table)
    if found["served"] is None:
        click.echo("No row gains enough over torch's kernel, so ours were not called.")
    else:
        click.echo(f"An exact or near row served {found['served']:.1%} of our calls.")
    if found["timing"] != "device":
        click.echo(results.INTERPRETER_NOTE)


def print_suite(found: dict[str, Any]) -> None:
    """Prints the result of `bench`: each shape's time and rate, and each baseline's ratio."""
    rows, ceilings = found["results"], found["ceilings"]
    peers = sorted({name for row in rows for name in row["peers"]})
    table = [["shape", "us", "rate", "of peak", *peers]]
    for row in rows:
        rate = f"{row['tflops']:,.0f} TFLOP/s" if row["bound"] == "compute" else f"{row['gb_per_s']:,.0f} GB/s"
        ratios = (f"{row['peers'][name]['ratio']:.2f}x" if name in row["peers"] else "-" for name in peers)
        table.append([row["label"], f"{row['us']:,.1f}", rate, f"{row['share_of_ceiling']:.0%}", *ratios])
    means = found["geomean"]
    table.append(["geomean", "", "", "", *(f"{means[name]:.3f}x" if name in means else "-" for name in peers)])
    click.echo(f"{found['device']}: peak {ceilings['tflops']:,.0f} TFLOP/s and {ceilings['gb_per_s']:,.0f} GB/s")
    print_table("<" + ">" * (3 + len(peers)), table)
    for name, mean in found["partial_geomean"].items():
        click.echo(f"{name} ran on {mean['shapes']} of {len(rows)} shapes. Its geomean there is {mean['ratio']:.3f}x.")
    click.echo("A ratio is the baseline's time divided by ours.")


def print_replay(found: dict[str, Any]) -> None:
    """Prints the result of `replay`: each shape's regret, and then that of all shapes."""
    rows = [*found["shapes"], found | {"shape": "all"}]
    cells = [(f"{row['regret']:.3f}", f"{row['p90']:.3f}", f"{row['trials']:.1f}", row["shape"]) for row in rows]
    print_table(">>><", [("regret", "p90", "trials", "shape"), *cells])
    click.echo("Regret is the time of the config found, divided by the best recorded time.")


def print_verdicts(rows: list[dict[str, Any]]) -> None:
    """Prints the result of `verify`, with the rows that are not ok last."""
    table = []
    for row in sorted(rows, key=lambda row: row["status"] != "ok"):
        time_us = f"  {row['us']:,.2f} us" if row["us"] else ""
        reason = f"  ({row['reason']})" if row["reason"] else ""
        table.append((row["status"], f"{row['kernel']} {format_kv(row['shape'])}{time_us}{reason}"))
    print_table("<<", table)


def print_screened(rows: list[dict[str, Any]]) -> None:
    """Prints the result of `screen`, by rising spills, with the configs that failed last."""
    table = [("shared B", "regs", "spill B", "matrix", "block loads", "config")]
    for row in sorted(rows, key=lambda row: (bool(row["error"]), row["spills"] or 0)):
        shared, regs, spills = ("-" if row[name] is None else row[name] for name in ("shared", "regs", "spills"))
        matrix, block = ({True: "yes", False: "no", None: "-"}[row[name]] for name in ("matrix_unit", "block_loads"))
        error = f"  ({summarize_error(row['error'])})" if row["error"] else ""
        table.append((shared, regs, spills, matrix, block, f"{format_kv(row['config'])}{error}"))
    print_table(">>>>><", table)


def print_baseline_verdicts(screenings: list[dict[str, Any]]) -> None:
    """Prints the result of `screen --baseline`: each screening's counts, and the configs that have changed."""
    for each in screenings:
        counts = Counter(result["verdict"] for result in each["results"])
        tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        click.echo(f"{each['kernel']} {format_kv(each['shape'])} for {each['target']}: {tally or 'no configs'}")
        if changed := [result for result in each["results"] if result["verdict"] not in ("same", "skipped")]:
            print_table("<<", [(f"  {r['verdict']}", f"{format_kv(r['config'])}  ({r['reason']})") for r in changed])


@contextlib.contextmanager
def progress() -> Iterator[ProgressFactory]:
    """Shows progress on stderr: a live bar for each shape on a terminal, and otherwise a line every few seconds."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    label, best = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[best]}")
    columns = label, BarColumn(), MofNCompleteColumn(), best, TimeElapsedColumn()
    bars = rich.progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )

    def add_bar(name: str) -> Progress:
        task, logged_at = bars.add_task(name, total=None, best=""), -math.inf

        def update(done: int, total: int, best_us: float) -> None:
            nonlocal logged_at
            best_text = f"best {best_us:,.1f} us" if best_us < math.inf else ""
            bars.update(task, completed=done, total=total, best=best_text)
            if bars.disable and (done == total or time.monotonic() - logged_at > _LOG_EVERY_S):
                logged_at = time.monotonic()
                console.print(f"{name}: {done}/{total} {best_text}".strip())

        return update

    # Whatever a user's template prints meanwhile must not mix with the results.
    with contextlib.redirect_stdout(sys.stderr), contextlib.nullcontext() if bars.disable else bars:
        yield add_bar
