from typing import Any

import click

from tuner import api
from tuner.cli import display, options
from tuner.errors import BadInput, TunerError
from tuner.serve import answers


@click.command("search")
@options.sources
@options.devices
@options.timer
@options.effort
@options.trials
@click.option(
    "--time", "time_s", callback=options.seconds, metavar="90s", help="Time to search, for all shapes together."
)
@options.timeout(60, "Limit on one config's compile, and on its run.")
@click.option("--exhaustive", is_flag=True, help="Try every legal config.")
@options.settings
@click.option("--retry", type=click.Choice(["failed", "all"]), help="Measure stored configs again.")
@click.option("--peers", is_flag=True, help="Also time the template's peers and the device's ceilings, for reports.")
@options.sampler
@options.seed
@options.db
@options.server
@options.as_json
def command(device: str, ray: str | None, timer: str | None, server: str | None, as_json: bool, **request: Any) -> None:
    """Find each shape's fastest correct config. Running it again resumes it."""
    if ray and server:
        raise BadInput("a server chooses where its jobs run: give --ray to `tuner serve`, or drop --server")
    sources = {name: request.pop(name) for name in options.SOURCES}
    with display.progress() as watch:
        if server is None:
            answer = _here(device, ray, timer, sources, request, watch)
        else:
            from tuner.serve import remote

            # An older server refuses a field that it does not know.
            where = {"device": device} | ({"timer": timer} if timer else {})
            answer = remote.search(server, sources, options.for_server(request) | where, watch)
    if answer["results"] and as_json:
        display.print_json({"results": answer["results"]})
    elif answer["results"]:
        click.echo(answer["text"], nl=False)
    if answer["error"]:
        raise (BadInput if answer["exit_status"] == BadInput.exit_status else TunerError)(answer["error"])


def _here(
    device: str, ray: str | None, timer: str | None, sources: dict[str, Any], request: dict[str, Any], watch: Any
) -> dict[str, Any]:
    for field, keyword in (("time_s", "time"), ("timeout_s", "timeout"), ("settings", "set")):
        request[keyword] = request.pop(field)
    shapes = [*sources.pop("texts"), *sources.pop("files")]
    found = api.search(shapes=shapes, device=device, ray=ray, timer=timer, progress=watch, **sources, **request)
    return answers.of_search(found, display.bold)
