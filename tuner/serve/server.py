"""A whole `tuner serve`."""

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
from tuner.serve import limits

log = logging.getLogger(__name__)

_GRACE_S = 3


def run(
    db: str,
    device: str,
    ray: str | None,
    kernels: Sequence[str],
    host: str,
    port: int,
    allowed_hosts: Sequence[str],
    timer: str | None = None,
) -> None:
    token = limits.read_token()
    # Templates and compilers have no use for it, and what they print can reach a client.
    os.environ.pop(limits.TOKEN_VARIABLE, None)
    family, address = _resolved(host, port)
    local = ipaddress.ip_address(address[0]).is_loopback
    if not (local or token):
        raise BadInput(f"other machines can reach {host!r}, so it needs a token: set $TUNER_TOKEN, or drop --host")
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise BadInput("the server needs FastAPI and uvicorn: pip install 'triton-tuner[serve]'")
    import uvicorn

    from tuner.serve import app
    from tuner.serve.machine import Site
    from tuner.serve.service import Service

    site = Site(device, ray, timer)
    with _listener(family, address) as listener, contextlib.closing(Service(db, site, kernels)) as service:
        names = [host, *allowed_hosts, *([] if local else [socket.gethostname()])]
        settings = uvicorn.Config(
            app.build(service, token, names),
            log_level="warning",
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=_GRACE_S,
        )
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        log.warning("Serving %s on %s at %s", ", ".join(service.catalogue.specs), service.catalogue.machine.model, url)
        # uvicorn raises the signal again when it has stopped, which would leave the running job to lapse.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        service.runner.start()
        uvicorn.Server(settings).run([listener])


def _resolved(host: str, port: int) -> tuple[int, Any]:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise BadInput(f"cannot find the address of {host!r}: give --host one of this machine's") from error
    return family, address


def _listener(family: int, address: Any) -> socket.socket:
    # asyncio turns off Nagle's delay only on a socket that names its protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        raise BadInput(f"cannot listen on port {address[1]} ({error.strerror}): change --host or --port") from error
    return listener
