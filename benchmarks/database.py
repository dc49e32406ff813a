"""The cost of reading 100,000 and 1,000,000 made-up trials over the same 500 shapes. It needs no GPU.

python benchmarks/database.py [FOLDER]

Each command runs in a process of its own. The databases in FOLDER are kept, and used again by the next run.
"""

import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from json import dumps
from pathlib import Path

from tuner_db import Finalist, Outcome, Rebenchmark, Setup, Store, canonical

SHAPES, SIZES, FINALISTS = 500, (100_000, 1_000_000), 6
KNOBS = {
    "BLOCK_M": (16, 32, 64, 128, 256),
    "BLOCK_N": (16, 32, 64, 128, 256),
    "BLOCK_K": (32, 64, 128, 256),
    "GROUP_M": (1, 4, 8, 16),
    "SPLIT_K": (1, 2, 4, 8),
    "num_warps": (2, 4, 8),
    "num_stages": (2, 3, 4, 5),
}
SETUP = Setup("gemm", "0", "Made-up card", "", "0", "3.6.0", "device", "events")
RULES = {"defaults": {}, "same_as": {}}
COLUMNS = "study_id, key, config, status, phase, message, us, compile_s, check_s, time_s, facts, finished_at"
COMMANDS = (
    "export --device none --out table.py",
    "export --out table.py",
    "export --device none --max-configs 8 --out table.py",
    "best",
    "report --format csv",
    "report --out report.html",
    "db dump --out landscape.csv",
)


def make_up(db: Path, trials: int) -> None:
    """Fills a database in which every shape has a winner, and one trial in seven has failed."""
    chance = random.Random(0)
    drawn = ({name: chance.choice(values) for name, values in KNOBS.items()} for _ in range(100_000))
    configs = [(key, config, dumps(config)) for key, config in {canonical(each): each for each in drawn}.items()]
    with Store(str(db), create=True) as store, closing(sqlite3.connect(db)) as connection:
        for number in range(SHAPES):
            study = store.begin_study(SETUP, RULES, {"m": 2 ** (number % 13), "n": 1024 + 16 * number, "k": 4096})
            rows, timed = [], []
            for index, (key, config, text) in enumerate(
                [configs[0], *chance.sample(configs[1:], trials // SHAPES - 1)]
            ):
                us = 100 * chance.lognormvariate(0, 0.3)
                result = ("invalid", "compile", f"out of shared memory: needs {233_000 + index} bytes", None)
                if index % 7 != 6:
                    result = ("ok", "run", "", us)
                    timed.append(Finalist(config, us, 0.99 * us, 1.01 * us))
                shared = config["BLOCK_K"] * (config["BLOCK_M"] + config["BLOCK_N"]) * config["num_stages"]
                facts = dumps({"host": ["SPLIT_K"], "regs": 128, "spills": 0, "shared": shared, "seed": 0})
                rows.append((study, key, text, *result, 2.0, 0.01, 0.02, facts, index / 7))
            # The store commits each trial, which would take an hour.
            with connection:
                connection.executemany(f"INSERT INTO trials ({COLUMNS}) VALUES ({', '.join('?' * 12)})", rows)
            finalists = [*sorted(timed[1:], key=lambda each: each.us)[: FINALISTS - 1], timed[0]]
            store.record_rebenchmark(study, Rebenchmark(finalists, timed[0].config, len(rows)))


def measure(db: Path, command: str) -> str:
    """Runs a command, and returns its wall time, CPU time and peak memory."""
    start = time.monotonic()
    process = _start(db, command)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, command
    cpu_s, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    return f"{time.monotonic() - start:.1f} s ({cpu_s:.1f} s of CPU), {megabytes:.0f} MB"


def longest_write(db: Path) -> str:
    """Stores a trial every 20 ms while `report` runs, and returns the longest time that one took."""
    waits, outcome = [], Outcome("ok", "run", us=1e6)
    with Store(str(db), create=True) as store:
        process = _start(db, "report --out report.html")
        while process.poll() is None:
            start = time.monotonic()
            store.record(1, dict.fromkeys(KNOBS, 1), outcome)
            waits.append(time.monotonic() - start)
            time.sleep(0.02)
    assert process.returncode == 0
    return f"{max(waits):.2f} s, of {len(waits)} writes"


def _start(db: Path, command: str) -> subprocess.Popen[bytes]:
    words = [sys.executable, "-m", "tuner", *command.split(), "--db", db.name]
    # --max-configs warns of each shape that it leaves out.
    stderr = subprocess.DEVNULL if "--max-configs" in command else None
    return subprocess.Popen(words, cwd=db.parent, stdout=subprocess.DEVNULL, stderr=stderr)


def main(folder: Path) -> None:
    for trials in SIZES:
        if not (db := folder / f"{trials}.db").exists():
            make_up(db, trials)
        print(f"{trials:,} trials over {SHAPES} shapes, in {db.stat().st_size / 1e6:.0f} MB")
        for command in COMMANDS:
            print(f"  {command:<54}{measure(db, command)}", flush=True)
        print(f"  {'the longest write beside report':<54}{longest_write(db)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
