"""The commands that write tables and reports from stored results, and check them: `export`, `verify`, `report`."""

from pathlib import Path
from typing import Any

import click

from tuner import api, results
from tuner.cli import display, options
from tuner.cli.help_text import Command
from tuner.errors import BadInput, ComparisonFailed, TunerError


@click.command(cls=Command, examples=["tuner export --out table.py"])
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="FILE.py|FILE.json|FOLDER",
    help="The table to write, or the folder for vLLM's files.",
)
@click.option(
    "--format", type=click.Choice(api.EXPORT_FORMATS), default="table", help="vllm writes vllm-moe's configs for vLLM."
)
@click.option(
    "--kernel", multiple=True, metavar="NAME|FILE.py:NAME", help="Only this kernel; your own as a file. Repeatable."
)
@options.max_configs
@click.option(
    "--device", default="auto", metavar="auto|none|xpu[:N]|cuda[:N]|cpu", help="Where to check rows on nearby shapes."
)
@options.db
@options.server
@options.allow_interpreter
def export(server: str | None, **given: Any) -> None:
    """Write the best configs as a table that your program loads."""
    with display.progress() as progress:
        if server is None:
            result = api.export(progress=progress, **given)
        else:
            from tuner.server import client

            if given.pop("format") != "table":
                raise BadInput("a server exports only tables: give its database to --db, and drop --server")
            api.table_path(given["out"])
            result = client.export(server, **options.for_server(given))
    display.print_export(result)


@click.command(cls=Command, examples=["tuner verify table.py --strict"])
@click.argument("table", type=click.Path(path_type=Path))
@click.option("--kernel", "kernels", multiple=True, metavar="FILE.py:NAME", help="A template of your own. Repeatable.")
@options.capture
@options.device
@click.option("--timer", type=options.TIMERS, help="How a GPU is timed [default: as the table's rows were].")
@options.slack(10, "Slowdown allowed.")
@click.option("--strict", is_flag=True, help="Also exit 1 if a row is skipped.")
@click.option("--retune", is_flag=True, help="Search failed rows again, and store all rows for a new export.")
@options.db
@options.as_json
def verify(kernels: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Check and time a table's rows again, as after an upgrade. Exits 1 if a row is wrong or has regressed."""
    with display.progress() as progress:
        verdicts = api.verify(kernel=kernels, progress=progress, **given)
    rows, timing = [each.to_dict() for each in verdicts], verdicts[0].timing
    if as_json:
        judged = sum(bool(each.compared_with) for each in verdicts)
        display.print_json({"timing": timing, "times_judged": judged, "results": rows})
    else:
        display.print_verdicts(rows)
        if timing == "interpreter":
            click.echo(results.INTERPRETER_NOTE)
    fix = "`tuner export --out FILE` writes the updated table" if given["retune"] else "--retune searches them again"
    skipped = [each for each in verdicts if each.status == "skipped"]
    if failed := sum(each.failed and each.status != "skipped" for each in verdicts):
        raise TunerError(f"{failed} of {len(rows)} row(s) are wrong or have regressed: {fix}")
    if skipped and given["strict"]:
        raise TunerError(f"{len(skipped)} of {len(rows)} row(s) were skipped, the first because {skipped[0].reason}")


@click.command(
    cls=Command,
    examples=["tuner report --out report.html", "tuner report --compare old.db new.db --fail-on slower,failed,missing"],
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html|.csv|.md|.json",
    help="The file to write.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(api.REPORT_FORMATS),
    help="csv, md and json give the summary or the comparison, on stdout without --out.",
)
@click.option("--compare", "before", metavar="BEFORE [AFTER]", help="Two devices, Triton versions or databases.")
@click.argument("after", required=False, metavar="")
@click.option(
    "--fail-on",
    multiple=True,
    metavar="slower,failed,missing,unfinished",
    help="Exit 1 if a shape has one of these verdicts, or if nothing was compared.",
)
@options.slack(0, "Slowdown that --fail-on allows.")
@options.db
def report(
    out: Path | None, form: str | None, before: str | None, after: str | None, fail_on: tuple[str, ...], **given: Any
) -> None:
    """Write a self-contained HTML dashboard of the results, a summary table, or a comparison."""
    if after and not before:
        raise BadInput(f"unexpected argument {after!r}: name the file to write with --out")
    if fail_on and not (out or form):
        form = "md"
    if out is None and form in (None, "html"):
        raise BadInput("name the page with --out FILE.html, or ask for a table with --format csv, md or json")

    def show(text: str) -> None:
        click.echo(f"Wrote {out}\n" if out else text, nl=False)

    sides = [side for side in (before, after) if side]
    try:
        show(api.report(out, format=form, compare=sides, fail_on=fail_on or None, **given))
    except ComparisonFailed as error:
        show(error.report)
        raise
