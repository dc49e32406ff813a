"""The `tuner` command. Each subcommand's module is light; what needs torch is imported when it runs."""

import logging
import re
import sys
import traceback
from typing import Any

import click

from tuner.cli import (
    bench,
    best,
    db,
    devices,
    doctor,
    export,
    kernels,
    replay,
    report,
    run,
    screen,
    search,
    serve,
    shapes,
    verify,
)
from tuner.errors import TunerError, describe_error
from tuner_db import StoreError

_INTERRUPTED = 130


class _Tuner(click.Group):
    """Turns every error into one line and an exit status."""

    def main(self, args: Any = None, *more: Any, **options: Any) -> Any:
        args = list(sys.argv[1:] if args is None else args)
        # Taken here so that it works before or after the subcommand.
        debug = "--debug" in args
        logging.getLogger("tuner").handlers = [_Notes()]
        options["standalone_mode"] = False
        try:
            super().main([arg for arg in args if arg != "--debug"], *more, **options)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            sys.exit(error.exit_code)
        except (KeyboardInterrupt, click.Abort):
            click.echo("Interrupted. Finished trials are stored: run the same command to go on.", err=True)
            sys.exit(_INTERRUPTED)
        except Exception as error:
            if debug:
                traceback.print_exc()
            message, status = _explained(error)
            click.echo(f"error: {' '.join(message.split())}", err=True)
            sys.exit(status)
        sys.exit(0)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the progress display redirects it.
        print(record.getMessage(), file=sys.stderr)


def _explained(error: Exception) -> tuple[str, int]:
    match error:
        case TunerError():
            return str(error), error.exit_status
        case click.ClickException():
            # It may quote a stray database URL.
            return re.sub(r"(://[^:/\s]*):\S*@", r"\1@", error.format_message()), error.exit_code
        case StoreError():
            return str(error), 2
        case ModuleNotFoundError(name="triton"):
            return "Triton is not installed: install torch's build for your GPU, or with none `pip install triton`", 2
    return f"{describe_error(error)} (--debug shows the traceback)", 1


@click.group(cls=_Tuner, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="triton-tuner")
@click.option("--debug", is_flag=True, expose_value=False, help="Show tracebacks.")
def main() -> None:
    """Search Triton kernel configs, check every one, and export the winners as pinned tables."""


for module in (
    search,
    shapes,
    best,
    export,
    verify,
    report,
    run,
    bench,
    screen,
    replay,
    serve,
    db,
    kernels,
    devices,
    doctor,
):
    main.add_command(module.command)
