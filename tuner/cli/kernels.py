import click


@click.command("kernels")
@click.option("--kernel", metavar="NAME|FILE.py:NAME", help="Only this template.")
@click.option("--device", default="auto", metavar="DEVICE", help="Whose knobs to show.")
def command(kernel: str | None, device: str) -> None:
    """List what can be tuned, with shape keys and knobs."""
    from tuner import catalogue

    click.echo("\n".join(catalogue.kernels(kernel, device)))
