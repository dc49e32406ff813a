import click

from tuner.cli import display, options
from tuner.errors import TunerError


@click.command("doctor")
@options.device
@options.as_json
def command(device: str, as_json: bool) -> None:
    """Try each stage of a search on this machine, and say how to fix what fails. It exits 1 if one does."""
    from tuner.doctor import report, stages

    # With --json the lines are progress, and go to stderr.
    click.echo(report.system_text(), err=as_json)
    results = stages.run(device, lambda result: click.echo(result.as_text(), err=as_json))
    failed = [result.name for result in results if result.status == "failed"]
    if as_json:
        display.print_json({"ok": not failed, **report.system(), "stages": [result.as_json() for result in results]})
    if failed:
        raise TunerError(f"{len(failed)} stage(s) failed: {', '.join(failed)}")
