import math
from typing import Any

import click

from tuner.cli import display, options
from tuner.errors import TunerError


@click.command("screen")
@options.kernel
@click.option("--shape", required=True, help="name=value pairs, or sizes as 64x64x64.")
@click.option(
    "--target", required=True, metavar="xpu:pvc|xpu:b60|xpu:b70|cuda:90|hip:gfx942", help="What to compile for."
)
@click.option("--trials", type=click.IntRange(min=1), help="Compile a sample of this many configs, and not all.")
@options.timeout(300, "Limit on one config's compile.")
@options.settings
@options.seed
@options.db
@options.as_json
def command(as_json: bool, **request: Any) -> None:
    """Compile configs with no GPU, and list the shared memory, registers, spills and block loads of each."""
    from tuner.backends.base import USAGE_FIELDS
    from tuner.screen import job

    with display.progress() as watch:
        update = watch(request["target"])
        screened = job.run(job.Request(**request), lambda done, total: update(done, total, math.inf))
    figures = dict.fromkeys(USAGE_FIELDS)
    rows = [
        {"config": each.config, **figures, **each.kernel_metadata, "error": each.error or None} for each in screened
    ]
    if as_json:
        display.print_json(rows)
    else:
        display.print_screened(rows)
    if not any(each.kernel_metadata for each in screened):
        raise TunerError(f"no config compiled: {screened[0].error}")
