"""Measures the latency of a server's lookup route, idle and while a search is writing, over 100,000 made-up trials.

python benchmarks/serve.py
"""

import http.client
import itertools
import json
import multiprocessing
import os
import random
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

from tuner.search import scheduler
from tuner.workloads import shapes
from tuner_db import Finalist, Outcome, Rebenchmark, Setup, Store, canonical
from tuner_kernels.registry import TEMPLATES

SHAPES, TRIALS, SECONDS = 500, 200, 10
GEMM = TEMPLATES["gemm"]
SETUP = Setup("gemm", "0", "Made-up card", "", "0", "3.6.0", "device", "events")
DOUBLE = f"{Path(__file__).parent.parent / 'examples' / 'double.py'}:double"
TEXTS = [f"{16 * (number + 1)}x4096x4096" for number in range(SHAPES)]
COLUMNS = "study_id, key, config, status, phase, message, us, compile_s, check_s, time_s, facts, finished_at"


def create_database(db: Path) -> None:
    """Stores SHAPES finished studies of TRIALS synthetic trials each."""
    configs = [{"BLOCK_M": number, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 4} for number in range(TRIALS)]
    rows = []
    with Store(str(db), create=True) as store:
        for text in TEXTS:
            study = scheduler.begin_study(store, SETUP, GEMM, "gemm", shapes.parse(GEMM, text))
            rows += [(study, canonical(c), json.dumps(c), "ok", "run", "", 9.0, 2, 0, 0, "{}", 0) for c in configs]
            store.record_rebenchmark(study, Rebenchmark([Finalist(configs[0], 9.0, 8.9, 9.1)], configs[0], 0))
    # Insert directly: the store commits each trial separately, which would take minutes.
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.executemany(f"INSERT INTO trials ({COLUMNS}) VALUES ({', '.join('?' * 12)})", rows)


def call(server: http.client.HTTPConnection, path: str, body: object = None) -> dict:
    """Sends a GET, or a POST if there is a body, and returns the JSON response."""
    method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
    server.request(method, path, data, {"Content-Type": "application/json"})
    response = server.getresponse()
    reply = json.load(response)
    assert response.status < 300, reply
    return reply


def latencies(server: http.client.HTTPConnection) -> str:
    """Looks up shapes for SECONDS, and returns a summary of the latencies."""
    times_ms, end = [], time.monotonic() + SECONDS
    for text in itertools.cycle(random.Random(0).sample(TEXTS, SHAPES)):
        if (start := time.monotonic()) > end:
            break
        call(server, f"/v1/best?kernel=gemm&shape={text}")
        times_ms.append(1e3 * (time.monotonic() - start))
    p99 = statistics.quantiles(times_ms, n=100)[-1]
    return f"median {statistics.median(times_ms):.1f} ms, p99 {p99:.1f}, worst {max(times_ms):.0f} of {len(times_ms)}"


def flood(db: Path, written: Synchronized) -> None:
    """Commits trials far faster than the interpreter can make them."""
    with Store(str(db)) as store:
        study = scheduler.begin_study(store, SETUP, GEMM, "gemm", shapes.parse(GEMM, "8x8x8"))
        while True:
            store.record(study, {"BLOCK_M": written.value}, Outcome("ok", "run", us=9.0))
            written.value += 1
            time.sleep(0.01)


def measure(server: http.client.HTTPConnection, db: Path) -> None:
    """Prints the latencies while the server is idle, while it runs a search, and while `flood` writes."""
    print("idle:   ", latencies(server))
    wanted = [{"kernel": "double", "shape": {"n": n + 1}} for n in range(1000)]
    path = f"/v1/jobs/{call(server, '/v1/jobs', {'shapes': wanted})['id']}"

    def written() -> int:
        seen = call(server, path)
        assert seen["state"] in ("queued", "running"), seen
        return sum(entry["done"] for entry in seen["progress"])

    while not (before := written()):
        time.sleep(0.2)
    print("writing:", latencies(server), f"({(written() - before) / SECONDS:.0f} trials/s)")
    call(server, f"{path}/cancel", {})

    count = multiprocessing.Value("i", 0)
    writer = multiprocessing.Process(target=flood, args=(db, count), daemon=True)
    writer.start()
    while not (before := count.value):
        time.sleep(0.2)
    print("flooded:", latencies(server), f"({(count.value - before) / SECONDS:.0f} trials/s)")
    writer.kill()


def main(db: Path) -> None:
    """Starts a server on a new database, and measures it."""
    create_database(db)
    os.environ.pop("TUNER_TOKEN", None)
    command = [sys.executable, "-m", "tuner", "serve", "--device=cpu", "--port=0", "--db", db, "--kernel", DOUBLE]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(int(line.rpartition(":")[2]) for line in process.stderr if line.startswith("Serving"))
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
                measure(server, db)
        finally:
            process.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch, "made-up.db"))
