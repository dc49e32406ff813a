"""Options that several commands share, and the parsers of their values."""

import re
from pathlib import Path
from typing import Any

import click

from tuner.errors import BadInput
from tuner.search.options import EFFORTS, RETRY_MODES, SAMPLER_NAMES, parse_duration

db = click.option(
    "--db",
    envvar="TUNER_DB",
    default="tuner.db",
    metavar="PATH_OR_URL",
    help="The results database [default: $TUNER_DB, or tuner.db].",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
kernel = click.option("--kernel", required=True, metavar="NAME|FILE.py:NAME", help="A built-in template, or your own.")
device = click.option(
    "--device", default="auto", metavar="auto|xpu[:N]|cuda[:N]|cpu", help="auto picks the first device found."
)
TIMERS = click.Choice(["profiler", "events"])
timer = click.option("--timer", type=TIMERS, help="How a GPU is timed [default: profiler on XPU, events on CUDA].")
trials = click.option("--trials", type=click.IntRange(min=1), help="Distinct configs per shape, including stored ones.")
effort = click.option("--effort", type=click.Choice(EFFORTS), help="How soon to stop searching [default: normal].")
sampler = click.option(
    "--sampler", type=click.Choice(SAMPLER_NAMES), default="guided", help="guided is our Gaussian process."
)
only_kernels = click.option(
    "--kernel", multiple=True, metavar="NAME|FILE.py:NAME", help="Only this kernel. Repeatable."
)
server = click.option("--server", metavar="URL", help="Run on this `tuner serve`, with the token in $TUNER_TOKEN.")
capture = click.option(
    "--capture", type=click.Path(path_type=Path), metavar="DIR", help="A folder from `tuner capture`."
)
widen = click.option(
    "--widen/--no-widen",
    default=None,
    help="Also search a captured kernel's warps, stages and GRF mode [default: on XPU].",
)
max_configs = click.option(
    "--max-configs", type=click.IntRange(min=1), metavar="N", help="Keep only N configs per kernel."
)
allow_interpreter = click.option(
    "--allow-interpreter", is_flag=True, help="Also export rows that were timed in Triton's interpreter."
)
# The parameters that `sources` adds to a command.
SOURCES = ("kernel", "texts", "files", "model", "tp", "ep", "tokens", "context", "train")


def out(*suffixes: str) -> Any:
    """Returns a required --out option, whose file must have one of these suffixes."""

    def check(context: click.Context, parameter: click.Parameter, path: Path) -> Path:
        if path.suffix.lower() not in suffixes:
            raise click.BadParameter(f"{path} must end in {' or '.join(suffixes)}")
        return path

    metavar = "|".join(f"FILE{suffix}" for suffix in suffixes)
    kind = click.Path(dir_okay=False, path_type=Path)
    return click.option("--out", required=True, type=kind, metavar=metavar, callback=check, help="The file to write.")


def for_server(request: dict[str, Any]) -> dict[str, Any]:
    """Returns a command's options without `db`, which a server does not take. An explicit --db is an error."""
    if click.get_current_context().get_parameter_source("db") is click.core.ParameterSource.COMMANDLINE:
        raise click.UsageError("a server uses its own database: drop --db or --server")
    return {name: value for name, value in request.items() if name != "db"}


def refuse(names: tuple[str, ...], reason: str) -> None:
    """Raises BadInput if the command line gives one of these parameters. The message is its flag, and then `reason`."""
    context = click.get_current_context()
    for each in context.command.params:
        if each.name in names and context.get_parameter_source(each.name) is click.core.ParameterSource.COMMANDLINE:
            raise BadInput(f"{each.opts[0]} {reason}")


def seconds(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    """Parses a duration such as 90s or 5m."""
    if text is None:
        return None
    try:
        return parse_duration(text)
    except BadInput as error:
        raise click.BadParameter(str(error)) from error


def knob_values(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, list[str]]:
    """Parses the values of --set into each knob's list of texts."""
    settings: dict[str, list[str]] = {}
    for text in texts:
        name, _, listed = text.partition("=")
        values = [value.strip() for value in listed.split(",") if value.strip()]
        if not (name.strip() and values):
            raise click.BadParameter(f"cannot read {text!r}: write KNOB=a,b")
        settings.setdefault(name.strip(), []).extend(values)
    return settings


def token_counts(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int] | None:
    """Parses --tokens into distinct counts."""
    if text is None:
        return None
    words = text.replace(",", " ").split()
    # Refuse a leading zero, which comes from a thousands separator as in 4,096.
    if not (words and all(re.fullmatch(r"[1-9][0-9]{0,8}", word) for word in words)):
        raise click.BadParameter(f"cannot read {text!r}: list positive whole numbers, such as 1,16,256,4096")
    return list(dict.fromkeys(map(int, words)))


def sources(command: Any) -> Any:
    """Adds the options that say where shapes come from. They are the fields of `workloads.sources.Sources`."""
    size, path = click.IntRange(min=1), click.Path(path_type=Path, readable=False)
    each = (
        click.option(
            "--kernel",
            multiple=True,
            metavar="NAME|FILE.py:NAME",
            help="A built-in or your own template. Repeatable [default: those named by --shapes or --model].",
        ),
        click.option("--shape", "texts", multiple=True, help="name=value pairs, or sizes as 64x64x64. Repeatable."),
        click.option("--shapes", "files", multiple=True, type=path, metavar="FILE", help="CSV or JSON. Repeatable."),
        click.option("--model", metavar="config.json|FOLDER|HUB_ID", help="A Hugging Face model's shapes."),
        click.option("--tp", type=size, metavar="N", help="The model's tensor-parallel ranks [default: 1]."),
        click.option("--ep", type=size, metavar="N", help="The ranks that divide the model's experts [default: 1]."),
        click.option("--tokens", callback=token_counts, metavar="1,16,256,4096", help="Tokens in a forward pass."),
        click.option(
            "--context",
            type=size,
            metavar="N",
            help="The model's KV cache length, or with --train its sequence length [default: up to 4096].",
        ),
        click.option("--train", is_flag=True, help="The shapes of the model's training step, in place of inference."),
    )
    for option in reversed(each):
        command = option(command)
    return command


def timeout(default_s: int, text: str) -> Any:
    """Returns a --timeout option with this default and help text."""
    return click.option(
        "--timeout",
        "timeout_s",
        default=str(default_s),
        callback=seconds,
        metavar="SECONDS",
        show_default=True,
        help=text,
    )


def slack(default: int, text: str) -> Any:
    """Returns a --slack option, in percent, with this default and help text."""

    def check(context: click.Context, parameter: click.Parameter, percent: float) -> float:
        # This refuses nan too, under which nothing would be slower.
        if not percent >= 0:
            raise click.BadParameter(f"it is {percent}: give a percentage, 0 or more")
        return percent

    return click.option(
        "--slack", type=float, default=default, callback=check, metavar="PERCENT", show_default=True, help=text
    )


seed = click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="The seed of all random choices."
)
settings = click.option(
    "--set", "settings", multiple=True, callback=knob_values, metavar="KNOB=a,b", help="Replace a knob's values."
)


def devices(command: Any) -> Any:
    """Adds --device and --ray, for the commands that can use several devices."""
    ray = click.option("--ray", metavar="ADDRESS", help="Use a Ray cluster's devices: its head's HOST:PORT, or auto.")
    metavar, text = "auto|xpu[:N]|cuda[:N]|cpu", "auto picks the first device found. Several: xpu:0,xpu:1 or xpu:all."
    return click.option("--device", default="auto", metavar=metavar, help=text)(ray(command))


def searching(command: Any) -> Any:
    """Adds the options that say where and how to search, which `search` and `tune` share."""
    each = (
        devices,
        timer,
        effort,
        trials,
        click.option(
            "--time", "time_s", callback=seconds, metavar="90s", help="Time to search, for all shapes together."
        ),
        timeout(60, "Limit on one config's compile, and on its run."),
        click.option("--exhaustive", is_flag=True, help="Try every legal config."),
        settings,
        widen,
        click.option("--retry", type=click.Choice(RETRY_MODES), help="Measure stored configs again."),
        click.option("--peers", is_flag=True, help="Also time the baselines and the device's peak rates, for reports."),
        sampler,
        seed,
        db,
        as_json,
    )
    for option in reversed(each):
        command = option(command)
    return command
