"""A real server on loopback, with the interpreter as its device."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid

import pytest

from tests.support import DOUBLE, ROOT, processes_with, store_winner, tuner, tuner_json, wait_until
from tuner.errors import BadInput
from tuner.server import protocol
from tuner.server.catalogue import Catalogue
from tuner.server.device import DeviceOptions
from tuner_db import Store
from tuner_db.jobs import JobQueue

pytest.importorskip("fastapi")
pytestmark = pytest.mark.service

TOKEN = "open sesame"
LEASE_S = 5
# The server, the child that reads its requests, and that child's guard.
IDLE_PROCESSES = 3
# A shorter lease and queue keep the tests short.
SERVE = f"""
from tuner.server import protocol, job_worker
job_worker.LEASE_S, protocol.MAX_OPEN_JOBS = {LEASE_S}, 2
from tuner.__main__ import main
main()
"""


class Server:
    def __init__(self, folder, hang_at=0, port=0):
        self.db, self.launches, self.marker = folder / "t.db", folder / "launches", uuid.uuid4().hex
        self.log = folder / f"{self.marker}.log"
        kernels = ["--kernel", DOUBLE, "--kernel", f"{ROOT}/tests/tuner/faulty.py:logged"]
        command = [sys.executable, "-c", SERVE, "serve", "--device", "cpu", "--db", self.db, f"--port={port}", *kernels]
        extra = {"TUNER_TOKEN": TOKEN, "LAUNCH_LOG": str(self.launches), "HANG_AT": str(hang_at), "MARK": self.marker}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=os.environ | extra, stderr=log)

    def __enter__(self):
        try:
            wait_until(lambda: "Serving" in self.log.read_text() or self.process.poll() is not None)
            found = re.search(r"http://127.0.0.1:(\d+)", self.log.read_text())
            assert found, self.log.read_text()
        except BaseException:
            self.process.kill()
            raise
        self.url, self.port = found[0], int(found[1])
        return self

    def __exit__(self, *_):
        self.end(signal.SIGTERM)
        assert "Traceback" not in self.log.read_text()

    def end(self, how):
        self.process.send_signal(how)
        self.process.wait(30)
        wait_until(lambda: not processes_with(self.marker), 10)

    def call(self, path, body=None, token=TOKEN, **headers):
        headers |= {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.getheader("Content-Type") else text

    def submit(self, kernel, shape, **options):
        return self.call("/v1/jobs", {"shapes": [{"kernel": kernel, "shape": shape}], **options})

    def launched(self):
        """The configs in the order that they first ran, with any that was gone back to."""
        lines = self.launches.read_text().split() if self.launches.exists() else []
        return [line for place, line in enumerate(lines) if place == 0 or line != lines[place - 1]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), hang_at=2) as server:
        yield server


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TUNER_TOKEN", TOKEN)


@pytest.mark.parametrize("offered", [None, "wrong"])
def test_no_token_and_a_wrong_one_are_refused(server, monkeypatch, offered):
    for path in ("/", "/queue", "/queue/1", "/status", "/docs", "/openapi.json", "/v1/jobs", "/v1/table"):
        assert server.call(path, token=offered)[0] == 401
    monkeypatch.setenv("TUNER_TOKEN", offered or "")
    result = tuner("search", "--server", server.url, "--kernel", "double", "--shape", "n=8")
    assert result.exit_code == 2 and "$TUNER_TOKEN" in result.stderr


def test_a_request_names_no_file(server, tmp_path):
    (file := tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for kernel in (f"{file}:mine", str(file), DOUBLE):
        for status, answer in (
            server.submit(kernel, "n=8"),
            server.call(f"/v1/best?kernel={kernel}&shape=n=8"),
            server.call("/v1/table", {"kernel": kernel, "device": "cpu"}),
        ):
            assert status == 400 and "no file" in answer["error"]
    assert not (tmp_path / "ran").exists()
    assert "no file" in server.submit("attn-varlen", f"h=2,d=32,lengths={file}")[1]["error"]
    assert "no file" in server.call(f"/v1/best?kernel=attn-varlen&shape=h=2,d=32,lengths={file}")[1]["error"]
    assert server.submit("double", "n=8", db=str(file))[0] == 422


def test_limits_and_bad_input(server):
    assert server.call("/v1/jobs", Host="other.test")[0] == server.call("/", Origin="http://other.test")[0] == 403
    chunks = iter([b" " * protocol.MAX_BODY_BYTES, b"{}"])
    assert server.call("/v1/jobs", chunks)[0] == 413
    many = [{"kernel": "double", "shape": {"n": n + 1}} for n in range(protocol.MAX_SHAPES + 1)]
    assert server.call("/v1/jobs", {"shapes": many})[0] == 413
    assert "too large" in server.submit("attn-varlen", "h=2,d=32,tokens=4e8,seqs=4e8")[1]["error"]
    assert server.submit("double", "n=8", device="cuda")[0] == 400
    assert server.call("/v1/jobs", b"{")[0] == 422
    for depth in (200, 900, 100_000):
        nested = b'{"shapes": [{"kernel": "double", "shape": {"n": %s}}]}' % (b"[" * depth + b"]" * depth)
        assert server.call("/v1/jobs", nested)[0] in (400, 422)
    for kernel, shape in (("attn-sparse", "h=32,s=1e9,d=128"), ("attn-varlen", "h=2,d=32,tokens=9,seqs=3,cv=1e300")):
        assert server.submit(kernel, shape)[0] == server.call(f"/v1/best?kernel={kernel}&shape={shape}")[0] == 400
    assert server.submit("double", {"n": 10**400})[0] == 400
    assert server.call("/v1/best?kernel=attn-sparse&shape=h=32,s=524288,d=128")[0] == 404
    assert server.call("/v1/jobs/999")[0] == server.call("/v1/best?kernel=double&shape=n=7")[0] == 404
    schema = server.call("/openapi.json")[1]
    assert "/v1/jobs/{id}/cancel" in schema["paths"]
    fields = [each for model in schema["components"]["schemas"].values() for each in model["properties"].values()]
    fields += [
        each for path in schema["paths"].values() for route in path.values() for each in route.get("parameters", ())
    ]
    assert [each for each in fields if not each.get("description")] == []
    assert "does not take vllm-moe" in server.submit("vllm-moe", "1x128x64x4x2")[1]["error"]
    assert (
        "as FILE.py:NAME" in tuner("search", "--server", server.url, "--kernel", "double", "--shapes", "s.csv").stderr
    )
    result = tuner("search", "--server", server.url, "--kernel", "double", "--shape", "m=8")
    local = tuner("search", "--device", "cpu", "--kernel", DOUBLE, "--shape", "m=8")
    assert (result.exit_code, result.stderr) == (local.exit_code, local.stderr)


def test_the_client_says_what_a_local_run_does_and_work_is_done_once(server, tmp_path):
    search = "search", "--server", server.url, "--kernel", "double", "--trials", 3, "--shape"
    first = tuner(*search, "n=100", "--json")
    assert "double n=100: 3/3 best" in first.stderr
    (stored,) = tuner_json("best", "--kernel", "double", "--db", server.db)["results"]
    assert json.loads(first.stdout) == {"results": [stored | {"measured": 3}]}
    count = len(server.call("/v1/jobs")[1]["jobs"])
    assert tuner_json(*search, "100") == {"results": [stored | {"measured": 0}]}
    assert tuner(*search, "N = 100").stdout == tuner("best", "--kernel", "double", "--db", server.db).stdout
    assert len(server.call("/v1/jobs")[1]["jobs"]) == count
    assert server.call("/v1/best?kernel=double&shape=100") == (200, {"results": [stored]})
    assert '"double"' in server.call("/")[1]

    out = tmp_path / "table.py"
    export = "export", "--out", out, "--kernel", "double"
    refused, local = tuner(*export, "--server", server.url), tuner(*export, "--db", server.db, "--device", "none")
    assert (refused.exit_code, refused.stderr) == (2, local.stderr)
    remote = tuner(*export, "--allow-interpreter", "--server", server.url, "--device", "cpu")
    assert remote.exit_code == 0 and "unchecked" not in remote.stdout, remote.stderr
    table = out.read_text()
    assert tuner(*export, "--allow-interpreter", "--db", server.db, "--device", "none").stdout == remote.stdout
    assert table == out.read_text() == server.call("/v1/table?kernel=double&allow_interpreter=1")[1]

    store_winner(server.db, {"n": 5}, {"BLOCK": 64}, kernel="double", device=stored["device"])
    assert server.call("/v1/best?kernel=double&shape=100")[0] == 404
    status, again = server.submit("double", "n=100", trials=3)
    assert status == 201
    server.call(f"/v1/jobs/{again['id']}/cancel", b"")


def test_cancel_kills_a_job_and_the_queue_has_a_limit(server):
    _, job = server.submit("logged", "n=8")
    assert server.submit("logged", {"n": 8})[1]["id"] == job["id"]
    _, behind = server.submit("logged", "n=9")
    assert server.submit("logged", "n=10")[0] == 429
    assert server.call(f"/v1/jobs/{behind['id']}/cancel", b"")[1]["state"] == "cancelled"
    wait_until(lambda: len(server.launched()) == 2)
    assert server.call(f"/v1/jobs/{job['id']}/cancel", b"")[1]["state"] == "cancelled"
    wait_until(lambda: len(processes_with(server.marker)) == IDLE_PROCESSES, 10)

    result = tuner("search", "--server", server.url, "--kernel", "logged", "--shape", "n=8", "--set", "M=1")
    assert result.exit_code == 2 and "unknown knob 'M'" in result.stderr
    assert server.submit("logged", "n=8", settings={"M": ["1"]})[0] == 400
    status, again = server.submit("logged", "n=8")
    assert status == 201
    server.call(f"/v1/jobs/{again['id']}/cancel", b"")


def test_a_job_outlives_its_server_and_is_run_by_one_at_a_time(tmp_path):
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(Server(tmp_path, hang_at=4))
        search = ["search", "--server", first.url, "--kernel", "logged", "--shape", "n=8", "--trials", "7", "--json"]
        client = subprocess.Popen([sys.executable, "-m", "tuner", *search], stdout=subprocess.PIPE)
        stack.callback(client.kill)
        wait_until(lambda: len(first.launched()) == 4)
        with Server(tmp_path) as other:
            time.sleep(LEASE_S + 1)
            assert len(processes_with(other.marker)) == IDLE_PROCESSES
        assert other.process.returncode == 0
        with Store(str(first.db)) as store:
            before = store.studies()[0].trials
        assert len(before) == 3
        first.end(signal.SIGKILL)

        second = stack.enter_context(Server(tmp_path, port=first.port))
        (result,) = json.loads(client.communicate(timeout=90)[0])["results"]
        assert (client.returncode, result["measured"], result["trials"]["ok"]) == (0, 7, 7)
        with Store(str(second.db)) as store:
            # The re-benchmark may correct a time, and marks the winner. A repeated trial would end later.
            kept = [(trial.config, trial.finished_at) for trial in store.studies()[0].trials[:3]]
            assert kept == [(trial.config, trial.finished_at) for trial in before]
        assert [job["state"] for job in second.call("/v1/jobs")[1]["jobs"]] == ["done"]


# The key and request that commit 1b107f1 stored for `--kernel gemm --shape 16x16x16 --trials 2`.
OLD_KEY = "4bff30778c7844e0aa103079b1b0ac386868e44c18ac9693e848e5ae3dbf3007"
OLD_REQUEST = """
{"shapes": [{"kernel": "gemm", "shape": {"m": 16, "n": 16, "k": 16, "b": 1, "layout": "nt", "bias": 0, "act": "none",
 "residual": 0, "pre": "none", "scales": "none", "dtype": "bf16", "out": "bf16"}, "count": 1}], "effort": null,
 "trials": 2, "time_s": null, "timeout_s": 60.0, "exhaustive": false, "settings": {}, "retry": null, "peers": false,
 "sampler": "guided", "seed": 0}
"""


def test_a_job_that_an_earlier_release_queued_is_run_and_recognised(tmp_path):
    with Store(str(tmp_path / "t.db"), create=True) as store:
        job, _ = JobQueue(store.database).add(OLD_KEY, "cpu", ["gemm"], json.loads(OLD_REQUEST), 1)
    with Server(tmp_path) as server:
        wait_until(lambda: server.call(f"/v1/jobs/{job.id}")[1]["ended_at"])
        ended = server.call(f"/v1/jobs/{job.id}")[1]
        assert (ended["state"], ended["results"][0]["measured"]) == ("done", 2)
        status, again = server.submit("gemm", "16x16x16", trials=2)
        assert (status, again["id"]) == (200, job.id)


def test_a_template_that_an_edit_breaks_stops_only_itself(tmp_path):
    source, file = (ROOT / "examples" / "double.py").read_text(), tmp_path / "own.py"
    file.write_text(source)
    with contextlib.closing(Catalogue([f"{file}:double"], DeviceOptions("cpu,cpu", None))) as catalogue:
        assert [catalogue.device.matches(text) for text in ("cpu", "CPU,cpu", "cuda")] == [True, True, False]
        before = catalogue.versions(["double", "gemm"])
        file.write_text("def (")
        assert catalogue.versions(["gemm"])[-1] == before[-1]
        with pytest.raises(BadInput, match=r"cannot load double.*SyntaxError"):
            catalogue.lookup_key("double", "n=8")
        file.write_text(source)
        assert catalogue.versions(["double", "gemm"]) == before
