"""The client behind --server, against a scripted server on loopback."""

import contextlib
import http.server
import json
import socket
import threading

import pytest

from tests.support import tuner
from tuner.errors import TunerError
from tuner.server import client


@contextlib.contextmanager
def scripted(*answers):
    """A server that gives these statuses and bodies in turn, and what it was asked."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = answers[len(asked)]
            asked.append((self.headers["Authorization"], json.loads(body or "null")))
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_the_client_waits_for_a_server_but_follows_no_redirect(monkeypatch):
    monkeypatch.setenv("TUNER_TOKEN", "secret")
    monkeypatch.setattr(client, "_RETRY_S", 0)
    with scripted((503, {}), (307, {})) as (url, asked):
        result = tuner("search", "--server", url, "--kernel", "gemm", "--shape", "8x8x8")
    assert result.exit_code == 2 and "redirects" in result.stderr
    assert [token for token, _ in asked] == ["Bearer secret"] * 2


def test_the_client_uses_no_proxy(monkeypatch):
    with scripted() as (proxy, proxied), scripted((429, {"error": "full"})) as (url, asked):
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        monkeypatch.setenv("http_proxy", proxy)
        result = tuner("search", "--server", url, "--kernel", "gemm", "--shape", "8x8x8")
    assert (result.stderr, len(asked), proxied) == ("error: full\n", 1, [])


def test_the_client_names_why_a_server_is_unreachable(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_CONTACT_WAIT_S", 0)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(TunerError, match=r"cannot reach .* \(ConnectionRefusedError"):
            client.Client(f"http://127.0.0.1:{not_listening.getsockname()[1]}").call("GET", "/v1/jobs")


def test_the_client_reads_files_itself(tmp_path):
    (file := tmp_path / "lengths.json").write_text("[3, 4]")
    (table := tmp_path / "shapes.csv").write_text("m,n,k,count\n8,16,32,5\n")
    with scripted(*[(429, {"error": "full"})] * 2) as (url, asked):
        tuner("search", "--server", url, "--kernel", "attn-varlen", "--shape", f"h=2,d=32,lengths={file}")
        result = tuner("search", "--server", url, "--kernel", "gemm", "--shapes", table)
    assert (result.exit_code, result.stderr) == (1, "error: full\n")
    varlen, gemm = (body["shapes"][0] for _, body in asked)
    assert (varlen["shape"]["lengths"], gemm["shape"]["k"], gemm["count"]) == ("3/4", 32, 5)


def test_the_client_names_a_timer_only_when_asked():
    with scripted(*[(429, {"error": "full"})] * 2) as (url, asked):
        for options in ([], ["--timer", "profiler"]):
            tuner("search", "--server", url, "--kernel", "gemm", "--shape", "8x8x8", *options)
    assert [body.get("timer", "absent") for _, body in asked] == ["absent", "profiler"]
