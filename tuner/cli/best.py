import click

from tuner import api
from tuner.cli import display, options


@click.command("best")
@options.only_kernel
@options.db
@options.as_json
def command(kernel: str | None, db: str, as_json: bool) -> None:
    """Show each stored shape's winner."""
    found = api.best(kernel, db=db)
    if as_json:
        display.print_json({"results": [result.to_dict() for result in found]})
    elif found:
        display.print_results(found)
    else:
        click.echo("There are no results yet: run `tuner search`.", err=True)
