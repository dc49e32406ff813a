"""Results on stdout, and progress on stderr."""

import contextlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tuner import results
from tuner_db import Study, gist, spelled

_LOG_EVERY_S = 5


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def bold(text: str) -> str:
    return click.style(text, bold=True)


def print_studies(studies: list[Study]) -> None:
    click.echo(results.summary(studies, bold), nl=False)


def print_export(out: Path, answer: dict[str, Any]) -> None:
    unchecked = f", {answer['unchecked']} unchecked on other shapes" if answer["unchecked"] else ""
    click.echo("\n".join([f"Wrote {answer['rows']} row(s) to {out}{unchecked}", *answer["remarks"]]))


def print_suite(found: dict[str, Any]) -> None:
    rows, ceilings = found["results"], found["ceilings"]
    peers = sorted({name for row in rows for name in row["peers"]})
    table = [["shape", "us", "rate", "of ceiling", *peers]]
    for row in rows:
        rate = f"{row['tflops']:,.0f} TFLOP/s" if row["bound"] == "compute" else f"{row['gb_per_s']:,.0f} GB/s"
        ratios = (f"{row['peers'][name]['ratio']:.2f}x" if name in row["peers"] else "-" for name in peers)
        table.append([row["label"], f"{row['us']:,.1f}", rate, f"{row['share_of_ceiling']:.0%}", *ratios])
    means = found["geomean"]
    table.append(["geomean", "", "", "", *(f"{means[name]:.3f}x" if name in means else "-" for name in peers)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    click.echo(f"{found['device']}: ceilings {ceilings['tflops']:,.0f} TFLOP/s and {ceilings['gb_per_s']:,.0f} GB/s")
    for label, *cells in table:
        click.echo("  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    click.echo("A ratio is the peer's time over ours.")


def print_replay(found: dict[str, Any]) -> None:
    click.echo(f"{'regret':>7} {'p90':>6} {'trials':>7}  shape")
    for row in (*found["shapes"], found | {"shape": "all"}):
        click.echo(f"{row['regret']:>7.3f} {row['p90']:>6.3f} {row['trials']:>7.1f}  {row['shape']}")
    click.echo("Regret is the time found over the optimum.")


def print_verdicts(rows: list[dict[str, Any]]) -> None:
    for row in sorted(rows, key=lambda row: row["status"] != "ok"):
        time_us = f"  {row['us']:,.2f} us" if row["us"] else ""
        reason = f"  ({row['reason']})" if row["reason"] else ""
        click.echo(f"{row['status']:<10}{row['kernel']} {spelled(row['shape'])}{time_us}{reason}")


def print_screened(rows: list[dict[str, Any]]) -> None:
    click.echo(f"{'shared B':>9} {'regs':>5} {'spill B':>8} {'matrix':>7} {'block loads':>12}  config")
    for row in sorted(rows, key=lambda row: (bool(row["error"]), row["spills"] or 0)):
        shared, regs, spills = ("-" if row[name] is None else row[name] for name in ("shared", "regs", "spills"))
        matrix, block = ({True: "yes", False: "no", None: "-"}[row[name]] for name in ("matrix_unit", "block_loads"))
        error = f"  ({gist(row['error'])})" if row["error"] else ""
        click.echo(f"{shared:>9} {regs:>5} {spills:>8} {matrix:>7} {block:>12}  {spelled(row['config'])}{error}")


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], Callable[[int, int, float], None]]]:
    """A live bar for each shape on a terminal; elsewhere a line every few seconds."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    label, best = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[best]}")
    columns = label, BarColumn(), MofNCompleteColumn(), best, TimeElapsedColumn()
    bars = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)

    def watch(name: str) -> Callable[[int, int, float], None]:
        task, logged_at = bars.add_task(name, total=None, best=""), -math.inf

        def update(done: int, total: int, best_us: float) -> None:
            nonlocal logged_at
            leader = f"best {best_us:,.1f} us" if best_us < math.inf else ""
            bars.update(task, completed=done, total=total, best=leader)
            if bars.disable and (done == total or time.monotonic() - logged_at > _LOG_EVERY_S):
                logged_at = time.monotonic()
                console.print(f"{name}: {done}/{total} {leader}".strip())

        return update

    # Whatever a user's template prints meanwhile must not mix with the results.
    with contextlib.redirect_stdout(sys.stderr), contextlib.nullcontext() if bars.disable else bars:
        yield watch
