import click


@click.command("devices")
def command() -> None:
    """List what kernels can be tuned on, in the order that `auto` prefers."""
    from tuner import catalogue

    click.echo("\n".join(catalogue.devices()))
