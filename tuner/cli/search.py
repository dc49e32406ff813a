"""The commands that tune: `search`, and `shapes` and `best`, which show its input and its results."""

import contextlib
import sys
from typing import Any

import click

from tuner import api, results
from tuner.cli import display, options
from tuner.cli.help_text import Command
from tuner.errors import BadInput, TunerError
from tuner_db import format_kv

NO_CAPTURE_ON_SERVER = "a capture holds your code and data, so a server does not take one: drop --server"


@click.command(
    cls=Command,
    examples=[
        "tuner search --kernel gemm --shape 4096x4096x4096",
        "tuner search --kernel attn --shape b=2,h=16,s=4096,d=128,causal=1",
        "tuner search --model config.json --tokens 1,16,4096 --time 10m",
    ],
)
@options.sources
@options.capture
@options.searching
@options.server
def search(device: str, ray: str | None, timer: str | None, server: str | None, as_json: bool, **given: Any) -> None:
    """Find each shape's fastest correct config. Run it again to resume."""
    if ray and server:
        raise BadInput("a server chooses where its jobs run: give --ray to `tuner serve`, or drop --server")
    sources = {name: given.pop(name) for name in options.SOURCES}
    if server is None:
        shapes = [*sources.pop("texts"), *sources.pop("files")]
        _search_here(as_json, shapes=shapes, device=device, ray=ray, timer=timer, **sources, **given)
        return
    if given.pop("capture") or given.pop("widen"):
        raise BadInput(NO_CAPTURE_ON_SERVER)
    # Send `timer` only if it was given, since an older server refuses a field that it does not know.
    request = options.for_server(given) | {"device": device} | ({"timer": timer} if timer else {})
    _search_on_server(server, sources, request | ({"ratios": True} if sources["model"] else {}), as_json)


def _search_here(as_json: bool, time_s: float | None, timeout_s: float, settings: Any, **given: Any) -> None:
    """Search on this host or its cluster with a command's options, and print the results."""
    with display.progress() as progress:
        found = api.search(time=time_s, timeout=timeout_s, set=settings, progress=progress, **given)
    display.print_results(found, as_json)
    raise_failure(found)


def raise_failure(found: list[results.SearchResult]) -> None:
    """Raise TunerError if a shape has no correct config."""
    if error := results.search_error(found):
        failure = TunerError(error)
        # --debug prints these whole errors.
        for trials in (trials for result in found if result.best is None for trials in result.study.failures):
            failure.add_note(trials[0].outcome.message)
        raise failure


def _search_on_server(url: str, sources: dict[str, Any], request: dict[str, Any], as_json: bool) -> None:
    from tuner.server import client

    with display.progress() as progress:
        job = client.search(url, sources, request, progress)
    if job["results"] and as_json:
        display.print_json({"results": job["results"]})
    elif job["results"]:
        click.echo(job["text"], nl=False)
    if job["error"]:
        raise (BadInput if job["exit_status"] == BadInput.exit_status else TunerError)(job["error"])


@click.command(cls=Command, examples=["tuner shapes --model config.json --tokens 1,4096"])
@options.sources
@options.as_json
def shapes(as_json: bool, **given: Any) -> None:
    """Show the shapes that a search would read from files or a model, with their counts."""
    from tuner.workloads.sources import Sources, gather

    # Whatever a user's template prints must not mix with the results.
    with contextlib.redirect_stdout(sys.stderr):
        entries = gather(Sources(**given))
    if as_json:
        named = given["model"] or len(given["kernel"]) != 1
        display.print_json(
            [({"kernel": e.template.name} if named else {}) | {"shape": e.shape, "count": e.count} for e in entries]
        )
        return
    rows = [(f"{entry.count:,}", entry.template.name, format_kv(entry.shape)) for entry in entries]
    display.print_table("><<", [("count", "kernel", "shape"), *rows])


@click.command(cls=Command, examples=["tuner best --kernel gemm"])
@options.only_kernels
@options.db
@options.as_json
def best(kernel: tuple[str, ...], db: str, as_json: bool) -> None:
    """Show each stored shape's best config."""
    with contextlib.redirect_stdout(sys.stderr):
        found = api.best(kernel, db=db)
    if found or as_json:
        display.print_results(found, as_json)
    else:
        click.echo("There are no results yet: run `tuner search`.", err=True)
