"""The time to build and to open a report of 100,000 made-up trials over 500 shapes. It needs Chromium, and no GPU.

python benchmarks/report.py [FOLDER]
"""

import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from json import dumps
from pathlib import Path

from playwright.sync_api import sync_playwright

from tuner.backends import typical_card
from tuner.search import scheduler, space
from tuner.workloads import shapes
from tuner_db import Finalist, PeerTimes, Rebenchmark, Setup, Store, canonical
from tuner_kernels.registry import TEMPLATES

SHAPES, TRIALS = 500, 200
GEMM, CARD = TEMPLATES["gemm"], typical_card("cuda:90")
SETUP = Setup("gemm", "0", "Made-up card", "", "0", "3.6.0", "device", "events")
COLUMNS = "study_id, key, config, status, phase, message, us, compile_s, check_s, time_s, facts, finished_at"


def timed(config: dict[str, object], us: float) -> Finalist:
    return Finalist(config, us, 0.99 * us, 1.01 * us)


def make_up(db: Path, count: int = SHAPES) -> None:
    chance, rows = random.Random(0), []
    configs = space.build(GEMM, shapes.parse(GEMM, "4096x4096x4096"), CARD, {})
    legal = configs.legal
    with Store(str(db), create=True) as store:
        for number in range(count):
            shape = shapes.parse(GEMM, f"{int(8192 ** chance.random())}x{1024 + 16 * number}x4096,bias=1")
            study = scheduler.begin_study(store, SETUP, GEMM, "gemm", shape)
            tried = {canonical(c): c for c in (configs.default, *chance.sample(legal, TRIALS))}
            times = {}
            for index, (key, config) in enumerate(list(tried.items())[:TRIALS]):
                us = min(configs.cost(config, shape) / 1700, 1e5) * chance.lognormvariate(0, 0.05)
                result = ("invalid", "compile", f"out of shared memory: needs {233_000 + index} bytes", None)
                if index % 7 != 6:
                    result, times[key] = ("ok", "run", "", us), us
                facts = dumps({"spills": chance.choice((0, 0, 0, index)), "host": list(GEMM.host_knobs)})
                rows.append((study, key, dumps(config), *result, 2.0, 0.01, 0.02, facts, index / 7))
            keys = dict.fromkeys((min(times, key=times.__getitem__), canonical(configs.default)))
            finalists = [timed(tried[key], times[key]) for key in keys]
            store.record_rebenchmark(study, Rebenchmark(finalists, configs.default, TRIALS))
            store.record_peer_times(
                study, PeerTimes(finalists[0], {"Peer": timed({}, finalists[0].us * chance.gauss(1, 0.06))})
            )
        store.record_ceilings(SETUP, {"tflops": 800, "gb_per_s": 3500})
    # The store commits each trial, which would take minutes.
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.executemany(f"INSERT INTO trials ({COLUMNS}) VALUES ({', '.join('?' * 12)})", rows)


def main(folder: Path) -> None:
    db, page = folder / "made-up.db", folder / "report.html"
    make_up(db)
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "tuner", "report", "--db", db, "--out", page], check=True)
    print(f"built in {time.monotonic() - start:.1f} s, into {page.stat().st_size / 2**20:.0f} MiB")
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.monotonic()
        tab.goto(page.absolute().as_uri())
        tab.wait_for_selector("#parallel .scatterlayer .trace")
        print(f"opened, with every chart drawn, in {time.monotonic() - start:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
