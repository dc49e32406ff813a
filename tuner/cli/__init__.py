"""The `tuner` command. A subcommand imports torch only when it runs, so that `--help` and `best` start quickly."""

import logging
import re
import sys
import traceback
from typing import Any

import click

from tuner.cli import admin, analysis, capture, help_text, output, pin, screen, search
from tuner.errors import TunerError, describe_error
from tuner_db import StoreError

_INTERRUPTED = 130
_MAX_MESSAGE_LENGTH = 4000
# The commands as `--help` lists them, in the order of use.
_SECTIONS: dict[str, tuple[click.Command, ...]] = {
    "Set up": (admin.doctor, admin.devices, admin.kernels),
    "Tune a program's own kernels": (capture.tune, capture.capture, pin.pin),
    "Tune kernels by shape": (search.shapes, search.search, search.best, output.export),
    "Review results, and check them in CI": (output.report, output.verify, screen.screen_configs),
    "Study a kernel or the search": (analysis.run, analysis.bench_suite, analysis.replay_search),
    "Share results": (admin.serve, admin.db_group),
}


class _Tuner(click.Group):
    """The command group. It turns every error into a one-line message and an exit status."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, commands in _SECTIONS.items():
            help_text.write_commands(formatter, heading, commands)

    def main(self, args: Any = None, *more: Any, **options: Any) -> Any:
        args = list(sys.argv[1:] if args is None else args)
        # --debug is handled here so that it works before or after the subcommand.
        end = args.index("--") if "--" in args else len(args)
        ours, programs = args[:end], args[end:]
        debug = "--debug" in ours
        logging.getLogger("tuner").handlers = [_WarningPrinter()]
        options["standalone_mode"] = False
        try:
            super().main([arg for arg in ours if arg != "--debug"] + programs, *more, **options)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            sys.exit(error.exit_code)
        except (KeyboardInterrupt, click.Abort):
            click.echo("Interrupted. Finished trials are stored: run the same command to resume.", err=True)
            sys.exit(_INTERRUPTED)
        except Exception as error:
            if debug:
                traceback.print_exc()
            message, status = _message_and_status(error)
            click.echo(f"error: {_shortened(' '.join(message.split()))}", err=True)
            sys.exit(status)
        sys.exit(0)


class _WarningPrinter(logging.Handler):
    """Prints warnings on stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, because the progress display redirects it.
        print(_shortened(record.getMessage()), file=sys.stderr)


def _shortened(message: str) -> str:
    """Drops the middle of a message that quotes a huge input. The cause is at its start, and the fix at its end."""
    half = _MAX_MESSAGE_LENGTH // 2
    return message if len(message) <= _MAX_MESSAGE_LENGTH else f"{message[:half]} ... {message[-half:]}"


def _message_and_status(error: Exception) -> tuple[str, int]:
    match error:
        case TunerError():
            return str(error), error.exit_status
        case click.ClickException():
            # click may quote a misplaced database URL, so remove any password.
            return re.sub(r"(://[^:/\s]*):\S*@", r"\1@", error.format_message()), error.exit_code
        case StoreError():
            return str(error), 2
        case ModuleNotFoundError(name="triton"):
            fix = "install torch's build for your GPU, or with no GPU run `pip install triton`"
            return f"Triton is not installed: {fix}", 2
    return f"{describe_error(error)} (--debug shows the traceback)", 1


@click.group(
    cls=_Tuner,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="`tuner COMMAND --help` lists a command's options, with examples.",
)
@click.version_option(package_name="triton-tuner")
@click.option("--debug", is_flag=True, expose_value=False, help="Show tracebacks.")
def main() -> None:
    """Search Triton kernel configs, check every one, and export the fastest as a table for your program."""


for section in _SECTIONS.values():
    for command in section:
        main.add_command(command)
