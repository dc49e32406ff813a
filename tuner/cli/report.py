from pathlib import Path

import click

from tuner import api
from tuner.cli import options
from tuner.errors import BadInput

_FORMS = ("html", "csv", "md")


@click.command("report")
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE.html|.csv|.md", help="The file to write."
)
@click.option(
    "--format", "form", type=click.Choice(_FORMS), help="csv and md give the summary table, on stdout without --out."
)
@click.option("--compare", "before", metavar="BEFORE [AFTER]", help="Two devices, Triton versions or databases.")
@click.argument("after", required=False, metavar="")
@options.db
def command(out: Path | None, form: str | None, before: str | None, after: str | None, db: str) -> None:
    """Write a self-contained page that shows what tuning bought, and why."""
    if after and not before:
        raise BadInput(f"unexpected argument {after!r}: name the file to write with --out")
    if out is None and form in (None, "html"):
        raise BadInput("name the page with --out FILE.html, or ask for a table with --format csv or md")
    text = api.report(out, format=form, compare=[side for side in (before, after) if side], db=db)
    click.echo(f"Wrote {out}\n" if out else text, nl=False)
