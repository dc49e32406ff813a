"""`tuner serve`: checks the options, opens the port, and runs the server."""

import contextlib
import importlib.util
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any

from tuner.errors import BadInput
from tuner.server import protocol

log = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT_S = 3


def serve(
    db: str,
    device: str,
    ray: str | None,
    kernels: Sequence[str],
    host: str,
    port: int,
    allowed_hosts: Sequence[str],
    timer: str | None = None,
) -> None:
    """Runs the server until it is interrupted. The arguments are the options of `tuner serve`."""
    token = protocol.read_token()
    # Hide the token from templates and compilers, since what they print can reach a client.
    os.environ.pop(protocol.TOKEN_VARIABLE, None)
    family, address = _resolve(host, port)
    local = ipaddress.ip_address(address[0]).is_loopback
    if not (local or token):
        raise BadInput(f"other machines can reach {host!r}, so it needs a token: set $TUNER_TOKEN, or drop --host")
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise BadInput("the server needs FastAPI and uvicorn: pip install 'triton-tuner[serve]'")
    import uvicorn

    from tuner.server import app
    from tuner.server.connection import LimitedConnection
    from tuner.server.device import DeviceOptions
    from tuner.server.service import Service

    options = DeviceOptions(device, ray, timer)
    with _listen(family, address) as listener, contextlib.closing(Service(db, options, kernels)) as service:
        names = [host, *allowed_hosts, *([] if local else [socket.gethostname()])]
        settings = uvicorn.Config(
            app.create_app(service, token, names),
            log_level="warning",
            http=LimitedConnection,
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
        )
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        log.warning("Serving %s on %s at %s", ", ".join(service.catalogue.specs), service.catalogue.device.model, url)
        # uvicorn raises SIGTERM again after it stops. Exiting normally lets `close` requeue the running job.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        service.dispatcher.start()
        uvicorn.Server(settings).run([listener])


def _resolve(host: str, port: int) -> tuple[int, Any]:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise BadInput(f"cannot find the address of {host!r}: give --host one of this machine's") from error
    return family, address


def _listen(family: int, address: Any) -> socket.socket:
    # asyncio sets TCP_NODELAY only on a socket that names its protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        raise BadInput(f"cannot listen on port {address[1]} ({error.strerror}): change --host or --port") from error
    return listener
