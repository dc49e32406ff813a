from pathlib import Path

import click

import tuner_db
from tuner import results
from tuner.cli import options
from tuner.files import write_atomically
from tuner.search import landscape


@click.group("db")
def command() -> None:
    """Work on the database."""


@command.command("dump")
@options.out(".csv")
@options.only_kernel
@click.option("--device", metavar="MODEL", help="Only this device model, as `tuner best` names it.")
@options.db
def dump(out: Path, kernel: str | None, device: str | None, db: str) -> None:
    """Write one kernel's current trials on one device as a landscape for `tuner replay`."""
    studies = results.studies_of_one_setup(results.read_studies(db, kernel), device)
    write_atomically(out, landscape.render(studies))
    click.echo(f"Wrote {sum(len(study.trials) for study in studies)} trial(s) of {len(studies)} shape(s) to {out}")
    if studies[0].setup.interpreted:
        click.echo(results.INTERPRETER_NOTE)


@command.command("merge")
@click.argument("others", nargs=-1, required=True, metavar="OTHER.db [MORE...]")
@options.db
def merge(others: tuple[str, ...], db: str) -> None:
    """Join other databases' results into this one. They may be files or URLs, and are only read."""
    merged = tuner_db.merge(db, others)
    click.echo(f"Merged {len(others)} database(s) into {tuner_db.redact_url(db)}: {merged.summary}")
