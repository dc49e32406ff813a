"""The service's parts that need no worker."""

import contextlib
import dataclasses
import http.server
import json
import socket
import sys
import threading
from unittest import mock

import pytest

from tests.support import store_winner, tuner
from tests.tuner import faulty
from tuner.backends import typical_card
from tuner.errors import BadInput, TunerError
from tuner.server import client, protocol, service, validation
from tuner.server.device import DeviceOptions, ServerDevice
from tuner.workloads import shapes
from tuner_db import Store, connection
from tuner_db.connection import Database
from tuner_db.jobs import JobQueue, QueueFull
from tuner_kernels.registry import TEMPLATES


@pytest.fixture
def jobs(tmp_path):
    with contextlib.closing(Database(str(tmp_path / "t.db"), create=True)) as database:
        yield JobQueue(database)


def test_open_work_is_queued_once_and_the_queue_has_a_limit(jobs):
    first, new = jobs.add("a", "Card", ["gemm"], {}, 1)
    assert new
    assert jobs.add("a", "Card", ["gemm"], {}, 1) == (first, False)
    with pytest.raises(QueueFull):
        jobs.add("b", "Card", ["gemm"], {}, 1)
    assert jobs.cancel(first.id) and not jobs.cancel(first.id)
    second, new = jobs.add("a", "Card", ["gemm"], {}, 1)
    assert new and jobs.latest("a") == second
    assert [each.id for each in jobs.newest(9)] == [second.id, first.id]
    assert [each.id for each in jobs.newest(9, "cancelled")] == [each.id for each in jobs.newest(9, before=second.id)]


def test_a_job_has_one_holder(jobs):
    seen, _ = jobs.add("a", "Card", ["gemm"], {}, 1)
    mine = jobs.claim(seen)
    assert jobs.claim(seen) is None
    (silent,) = jobs.open()
    assert jobs.heartbeat(mine, 1.5)
    assert jobs.claim(silent) is None
    theirs = jobs.claim(*jobs.open())
    assert (theirs.spent_s, theirs.started_at) == (1.5, mine.started_at)
    assert not (jobs.heartbeat(mine, 2) or jobs.finish(mine, "done", {}) or jobs.release(mine))
    assert jobs.cancel(seen.id)
    assert not jobs.finish(theirs, "done", {})


def test_a_shape_is_found_among_current_studies_and_those_from_before_a_key(tmp_path):
    db, rules = tmp_path / "t.db", {"defaults": {"bias": 0}, "same_as": {}}
    store_winner(db, {"m": 6}, {"B": 1}, rules=rules, triton="3.5.0")
    wanted = store_winner(db, {"m": 6}, {"B": 1}, rules=rules)
    store_winner(db, {"m": 64}, {"B": 1}, rules=rules)
    biased = store_winner(db, {"m": 6, "bias": 1}, {"B": 1}, rules=rules)
    with Store(str(db)) as store:
        assert store.current_study_ids("gemm", {"m": 6, "bias": 0}) == [wanted]
        assert store.current_study_ids("gemm", {"m": 6, "bias": 1}) == [biased]


def test_the_service_opens_its_database_once(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "Catalogue", mock.Mock())
    monkeypatch.setattr(connection, "_open_dialect", opened := mock.Mock(wraps=connection._open_dialect))
    service.Service(str(tmp_path / "t.db"), DeviceOptions("cpu", None), []).close()
    assert opened.call_count == 1


def test_a_cancel_that_finds_its_work_done_still_kills_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "Catalogue", mock.Mock())
    monkeypatch.setattr(service, "JobDispatcher", mock.Mock())
    with contextlib.closing(service.Service(str(tmp_path / "t.db"), DeviceOptions("cpu", None), [])) as served:
        job, _ = served.jobs.add("a", "Card", ["gemm"], {}, 1)
        served.jobs.cancel(job.id)
        assert served.cancel(job.id).state == "cancelled"
        served.dispatcher.kill.assert_called_once_with(job.id)


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_full_shape_from_a_client_is_taken_as_it_is(template):
    full = shapes.complete(template, template.example)
    assert validation.parse_shape(template, json.loads(json.dumps(full))) == full


def test_no_shape_names_a_file_or_holds_free_text(tmp_path):
    (file := tmp_path / "lengths.json").write_text("[3, 4]")
    for given in (f"h=2,d=32,lengths={file}", f"h=2 d=32 LENGTHS = {file}", {"h": 2, "d": 32, "Lengths": str(file)}):
        with pytest.raises(BadInput, match="no file or free text for lengths"):
            validation.parse_shape(TEMPLATES["attn-varlen"], given)
    with pytest.raises(BadInput, match="choices"):
        validation.parse_shape(faulty.sound, "n=16,k=16,type=float32")
    shown = dataclasses.replace(faulty.sound, example={"type": "float32"})
    assert validation.parse_shape(shown, "n=16,k=16,type=float32")["type"] == "float32"


def test_a_knob_takes_new_numbers_but_no_new_text():
    card = typical_card("cuda:90")
    validation.check_settings(faulty.sound, {}, card, {"splits": ["2"], "FAULT": ["None"]})
    with pytest.raises(BadInput, match="no new text for knob FAULT"):
        validation.check_settings(faulty.sound, {}, card, {"fault": ["raises"]})


@pytest.fixture
def guarded():
    pytest.importorskip("fastapi")
    from starlette.responses import Response
    from starlette.testclient import TestClient

    from tuner.server.security import RequestGuard

    return TestClient(RequestGuard(Response("in"), "secret", ["Tuner.test"]), base_url="http://localhost:8765")


RIGHT = {"Authorization": "Bearer secret"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (RIGHT, 200),
        ({"Authorization": "Basic YW55OnNlY3JldA=="}, 200),
        (RIGHT | {"Host": "tuner.test", "Origin": "https://tuner.test", "Sec-Fetch-Site": "same-origin"}, 200),
        (RIGHT | {"Host": "[::1]:8765"}, 200),
        ({}, 401),
        ({"Authorization": "Bearer secre"}, 401),
        ({"Authorization": "Basic ="}, 401),
        (RIGHT | {"Host": "other.test"}, 403),
        (RIGHT | {"Origin": "http://localhost:9"}, 403),
        (RIGHT | {"Origin": "null"}, 403),
        (RIGHT | {"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_the_guard_checks_the_token_host_and_origin(guarded, headers, status):
    assert guarded.get("/", headers=headers).status_code == status


def test_a_body_is_json_of_a_limited_size(guarded):
    assert guarded.post("/", content="{}", headers=RIGHT | {"Content-Type": "text/plain"}).status_code == 415
    assert guarded.post("/", json="x" * protocol.MAX_BODY_BYTES, headers=RIGHT).status_code == 413


def test_only_loopback_is_served_without_a_token(monkeypatch, tmp_path):
    monkeypatch.delenv("TUNER_TOKEN", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = tuner("serve", "--host", "0.0.0.0", "--db", tmp_path / "t.db")
    assert result.exit_code == 2 and "needs a token" in result.stderr
    result = tuner("serve", "--db", tmp_path / "t.db")
    assert result.exit_code == 2 and "triton-tuner[serve]" in result.stderr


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


def test_a_job_may_ask_only_for_the_servers_own_timer(tmp_path, monkeypatch):
    device = ServerDevice("xpu", ("xpu:0",), "Card", False, "profiler", (), b"")
    entries = [{"kernel": "gemm", "shape": {"m": 8}, "count": 1}]
    monkeypatch.setattr(service, "Catalogue", lambda *_: mock.Mock(device=device, entries=lambda *_: entries))
    asked = {"shapes": entries, "device": "auto", "settings": {}, "retry": None}
    with contextlib.closing(service.Service(str(tmp_path / "t.db"), DeviceOptions("xpu", None), [])) as served:
        first, second = (served.submit(asked | {"timer": timer})[0] for timer in (None, "profiler"))
        assert (first.id, "timer" in first.request) == (second.id, False)
        with pytest.raises(BadInput, match="timer is profiler, not events"):
            served.submit(asked | {"timer": "events"})
