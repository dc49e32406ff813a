from typing import Any

import click

from tuner.cli import options


@click.command("serve")
@click.option("--kernel", "kernels", multiple=True, metavar="FILE.py:NAME", help="Offer this template too. Repeatable.")
@options.devices
@options.timer
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs $TUNER_TOKEN.")
@click.option("--port", type=click.IntRange(0, 65535), default=8765, show_default=True, help="0 takes a free one.")
@click.option("--allow-host", "allowed_hosts", multiple=True, metavar="NAME", help="Answer to this name. Repeatable.")
@options.db
def command(**request: Any) -> None:
    """Run searches for others, from a queue, over HTTP."""
    from tuner.serve import server

    server.run(**request)
