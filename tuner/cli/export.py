import json
from pathlib import Path

import click

from tuner import results
from tuner.cli import options
from tuner.export import python, table
from tuner.files import write_atomically


@click.command("export")
@options.out(".py", ".json")
@options.only_kernel
@options.db
@click.option("--allow-interpreter", is_flag=True, help="Also export rows that were timed in Triton's interpreter.")
def command(out: Path, kernel: str | None, db: str, allow_interpreter: bool) -> None:
    """Write the winners as a table of pinned configs."""
    built = table.build(results.read(db, kernel), allow_interpreter)
    write_atomically(out, python.render(built) if out.suffix.lower() == ".py" else json.dumps(built, indent=1) + "\n")
    click.echo(f"Wrote {len(built['rows'])} row(s) to {out}")
    if any(row["timing"] == "interpreter" for row in built["rows"]):
        click.echo(results.INTERPRETER_NOTE)
