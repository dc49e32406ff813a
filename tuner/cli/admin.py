"""The commands for setting up and operating a machine: `kernels`, `devices`, `doctor`, `serve` and `db`."""

from pathlib import Path
from typing import Any

import click

import tuner_db
from tuner import results
from tuner.cli import display, options
from tuner.cli.help_text import Command, Group
from tuner.errors import TunerError
from tuner.files import check_replaceable, write_atomically
from tuner.kernel_names import stored_kernels
from tuner.search import landscape


@click.command(cls=Command, examples=["tuner kernels --kernel gemm"])
@options.only_kernels
@click.option("--device", default="auto", metavar="DEVICE", help="Show the knobs for this device.")
def kernels(kernel: tuple[str, ...], device: str) -> None:
    """List the kernels, with their shape keys and knobs."""
    from tuner.cli import listings

    click.echo("\n".join(listings.kernels(kernel, device)))


@click.command(cls=Command, examples=["tuner devices"])
def devices() -> None:
    """List the devices, in the order that --device auto prefers."""
    from tuner.cli import listings

    click.echo("\n".join(listings.devices()))


@click.command(cls=Command, examples=["tuner doctor --device xpu"])
@options.device
@options.as_json
def doctor(device: str, as_json: bool) -> None:
    """Try each stage of a search on this machine, and say how to fix what fails. Exits 1 if a stage fails."""
    from tuner.doctor import report, stages

    # With --json the lines are progress, and go to stderr.
    click.echo(report.system_text(), err=as_json)
    finished = stages.run(device, lambda result: click.echo(result.as_text(), err=as_json))
    failed = [result.name for result in finished if result.status == "failed"]
    if as_json:
        display.print_json({"ok": not failed, **report.system(), "stages": [result.as_json() for result in finished]})
    if failed:
        raise TunerError(f"{len(failed)} stage(s) failed: {', '.join(failed)}")


@click.command(cls=Command, examples=["tuner serve --device xpu:all --port 8765 --db team.db"])
@click.option("--kernel", "kernels", multiple=True, metavar="FILE.py:NAME", help="Offer this template too. Repeatable.")
@options.devices
@options.timer
@click.option("--host", default="127.0.0.1", show_default=True, help="All but loopback need $TUNER_TOKEN.")
@click.option("--port", type=click.IntRange(0, 65535), default=8765, show_default=True, help="0 picks a free port.")
@click.option("--allow-host", "allowed_hosts", multiple=True, metavar="NAME", help="Another host name. Repeatable.")
@options.db
def serve(**given: Any) -> None:
    """Run an HTTP server that queues and runs searches for others."""
    from tuner.server import main

    main.serve(**given)


@click.group("db", cls=Group, examples=["tuner db merge other.db --db tuner.db"])
def db_group() -> None:
    """Dump or merge results databases."""


@db_group.command("dump", examples=["tuner db dump --kernel gemm --out gemm.csv"])
@options.out(".csv")
@click.option("--kernel", multiple=True, metavar="NAME|FILE.py:NAME", help="The kernel, if there are several.")
@click.option("--device", metavar="MODEL", help="Only this device model, as `tuner best` names it.")
@options.db
def dump(out: Path, kernel: tuple[str, ...], device: str | None, db: str) -> None:
    """Write one kernel's current trials on one device as a landscape file for `tuner replay`."""
    check_replaceable(out, "landscape")
    with tuner_db.Store(db) as store:
        studies = results.studies_of_one_setup(store.summaries(*stored_kernels(store, kernel)), device)
        text, count = landscape.render(store.study(study.id) for study in studies)
    write_atomically(out, text)
    click.echo(f"Wrote {count} trial(s) of {len(studies)} shape(s) to {out}")
    if studies[0].setup.interpreted:
        click.echo(results.INTERPRETER_NOTE)


@db_group.command("merge", examples=["tuner db merge host1.db host2.db --db all.db"])
@click.argument("others", nargs=-1, required=True, metavar="OTHER.db [MORE...]")
@options.db
def merge(others: tuple[str, ...], db: str) -> None:
    """Merge other databases' results into this one. They may be files or URLs, and are only read."""
    merged = tuner_db.merge(db, others)
    click.echo(f"Merged {len(others)} database(s) into {tuner_db.redact_url(db)}: {merged.summary}")
