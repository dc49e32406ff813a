import click

from tuner import results
from tuner.cli import display, options


@click.command("best")
@options.only_kernel
@options.db
@options.as_json
def command(kernel: str | None, db: str, as_json: bool) -> None:
    """Show each stored shape's winner."""
    studies = results.read(db, kernel)
    if as_json:
        display.print_json({"results": [results.as_json(study) for study in studies]})
    elif studies:
        display.print_studies(studies)
    else:
        click.echo("There are no results yet: run `tuner search`.", err=True)
