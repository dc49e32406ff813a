"""Options that several commands share, and the text that they take."""

import re
from pathlib import Path
from typing import Any

import click

from tuner.search.budget import EFFORTS

db = click.option(
    "--db",
    envvar="TUNER_DB",
    default="tuner.db",
    metavar="PATH_OR_URL",
    help="Results [default: $TUNER_DB, or tuner.db].",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
kernel = click.option("--kernel", required=True, metavar="NAME|FILE.py:NAME", help="A built-in template, or your own.")
device = click.option(
    "--device", default="auto", metavar="auto|xpu[:N]|cuda[:N]|cpu", help="auto takes the first found."
)
trials = click.option("--trials", type=click.IntRange(min=1), help="Distinct configs per shape, stored ones included.")
effort = click.option(
    "--effort", type=click.Choice(EFFORTS), help="Stop when more trials are unlikely to pay [default: normal]."
)
sampler = click.option(
    "--sampler", type=click.Choice(["guided", "tpe", "random"]), default="guided", help="tpe and random are to compare."
)
only_kernel = click.option("--kernel", metavar="NAME", help="Only this kernel.")

_SECONDS = {"ms": 1e-3, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600}
_LONGEST_S = 20 * 24 * 3600


def out(*suffixes: str) -> Any:
    def check(context: click.Context, parameter: click.Parameter, path: Path) -> Path:
        if path.suffix.lower() not in suffixes:
            raise click.BadParameter(f"{path} must end in {' or '.join(suffixes)}")
        return path

    metavar = "|".join(f"FILE{suffix}" for suffix in suffixes)
    kind = click.Path(dir_okay=False, path_type=Path)
    return click.option("--out", required=True, type=kind, metavar=metavar, callback=check, help="The file to write.")


def seconds(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d*\.?\d+)\s*([a-z]*)", text.strip().lower())
    if not found or found[2] not in _SECONDS or float(found[1]) == 0:
        raise click.BadParameter(f"{text!r} is not a duration: give one such as 90s, 5m or 1h")
    return min(float(found[1]) * _SECONDS[found[2]], _LONGEST_S)


def knob_values(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, list[str]]:
    settings: dict[str, list[str]] = {}
    for text in texts:
        name, _, listed = text.partition("=")
        values = [value.strip() for value in listed.split(",") if value.strip()]
        if not (name.strip() and values):
            raise click.BadParameter(f"cannot read {text!r}: write KNOB=a,b")
        settings.setdefault(name.strip(), []).extend(values)
    return settings


def timeout(default_s: int, text: str) -> Any:
    return click.option(
        "--timeout",
        "timeout_s",
        default=str(default_s),
        callback=seconds,
        metavar="SECONDS",
        show_default=True,
        help=text,
    )


seed = click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="For all random choices.")
settings = click.option(
    "--set", "settings", multiple=True, callback=knob_values, metavar="KNOB=a,b", help="Replace a knob's values."
)
