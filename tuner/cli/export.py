from typing import Any

import click

from tuner import api
from tuner.cli import display, options
from tuner.serve import answers


@click.command("export")
@options.out(".py", ".json")
@click.option("--kernel", metavar="NAME|FILE.py:NAME", help="Only this kernel. Checking your own needs its file.")
@click.option("--max-configs", type=click.IntRange(min=1), metavar="N", help="Keep the N configs that lose least.")
@click.option(
    "--device", default="auto", metavar="auto|none|xpu[:N]|cuda[:N]|cpu", help="Checks rows on odd shapes near them."
)
@options.db
@options.server
@click.option("--allow-interpreter", is_flag=True, help="Also export rows that were timed in Triton's interpreter.")
def command(server: str | None, **request: Any) -> None:
    """Write the winners as a table of pinned configs."""
    if server is None:
        with display.progress() as progress:
            answer = answers.of_export(api.export(progress=progress, **request))
    else:
        from tuner.serve import remote

        answer = remote.export(server, **options.for_server(request))
    display.print_export(request["out"], answer)
