"""Clients that stall, against a real server on loopback."""

import contextlib
import signal
import socket
import time

import pytest

from tests.server import test_server
from tests.server.test_server import TOKEN, Server

pytestmark = pytest.mark.service

HEADERS = f"HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Type: application/json\r\n"
STALLS = ("", "GET /v1/jo", f"POST /v1/jobs {HEADERS}Content-Length: 99\r\n\r\n{{")
# The dashboard stands for any request that outlasts the shutdown.
SETTINGS = """
import time
from tuner.server import main, protocol, service
protocol.CLIENT_TIMEOUT_S, protocol.MAX_CONNECTIONS, main._SHUTDOWN_TIMEOUT_S = 2, 60, 0.2
service.Service.dashboard = lambda self: time.sleep(4) or "page"
"""


def test_stalled_connections_are_closed_and_a_shutdown_logs_no_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(test_server, "SERVE", SETTINGS + test_server.SERVE)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(tmp_path))

        def connect(text):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=20))
            client.sendall(text.encode())
            return client

        slow_answer, stalled = connect(f"GET / {HEADERS}\r\n"), [connect(text) for text in STALLS * 17]
        assert server.call("/v1/jobs")[0] == 200
        trickling = connect("GET /")
        with pytest.raises(ConnectionError):
            for _ in range(200):
                trickling.sendall(b"a")
                time.sleep(0.1)
        assert {client.recv(1) for client in stalled} == {b""}
        assert slow_answer.recv(12) == b"HTTP/1.1 200"

        crowd = [connect("") for _ in range(60)]
        with pytest.raises(ConnectionError):
            server.call("/v1/jobs")
        for client in crowd:
            # Once the server has closed its end too, the connection no longer counts.
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_WR)
                client.recv(1)

        running, stalled = connect(f"GET / {HEADERS}\r\n"), [connect(text) for text in STALLS * 17]
        assert server.call("/v1/jobs")[0] == 200
        server.end(signal.SIGTERM)
        assert running.recv(12) == b"HTTP/1.1 503"
        assert (server.process.returncode, "Traceback" in server.log.read_text()) == (0, False)
