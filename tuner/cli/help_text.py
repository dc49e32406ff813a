"""Lays out `--help`: lists of commands whose descriptions are never cut, and examples that are never wrapped."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import click

# Descriptions start in one column in every list of commands.
_NAME_WIDTH = 7


class Command(click.Command):
    """A command whose help ends with examples. Pass `cls=Command, examples=[...]` to `click.command`."""

    def __init__(self, *args: Any, examples: Sequence[str], **options: Any) -> None:
        super().__init__(*args, **options)
        self.examples = examples

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples" if len(self.examples) > 1 else "Example"):
            for example in self.examples:
                formatter.write(f"{'':{formatter.current_indent}}{example}\n")


class Group(Command, click.Group):
    """A command with examples and subcommands."""

    command_class = Command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_commands(formatter, "Commands", self.commands.values())


def write_commands(formatter: click.HelpFormatter, heading: str, commands: Iterable[click.Command]) -> None:
    """Writes a heading, and under it each command with the first paragraph of its docstring."""
    rows = [(f"{each.name:{_NAME_WIDTH}}", inspect.cleandoc(each.help or "").split("\n\n")[0]) for each in commands]
    with formatter.section(heading):
        formatter.write_dl(rows)
