"""Helpers that several test modules share."""

import dataclasses
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from click.testing import CliRunner

from tuner.cli import main
from tuner.search.options import SearchOptions, no_progress
from tuner_db import Finalist, Outcome, Rebenchmark, Setup, Store

ROOT = Path(__file__).parent.parent
DOUBLE = f"{ROOT / 'examples' / 'double.py'}:double"
# The built-in kernels that have tiled matmuls, a LOADS knob and shipped rows. Another built-in need have none of these.
TILED_KERNELS = ("attn", "attn-varlen", "attn-decode", "attn-sparse", "gemm")

SETUP = Setup("gemm", "abc123", "Card A", "variant", "580.1", "3.6.0", "device", "events")
NO_RULES = {"defaults": {}, "same_as": {}}


def tuner(*args):
    """Runs the command in this process."""
    return CliRunner().invoke(main, [str(arg) for arg in args])


def tuner_json(*args):
    result = tuner(*args, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def python(code, **environment):
    """Runs code in a fresh process, and returns what it printed."""
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def store_winner(db, shape, config, *, us=10.0, default=None, kernel_metadata=None, rules=NO_RULES, **setup):
    """Stores a finished search whose default, if it is another config, took twice as long."""
    entries = [(config, us)] + ([(default, 2 * us)] if default else [])
    with Store(str(db), create=True) as store:
        study = store.begin_study(dataclasses.replace(SETUP, **setup), rules, shape)
        for each, time_us in entries:
            store.record(study, each, Outcome("ok", "run", us=time_us * 0.9, kernel_metadata=kernel_metadata or {}))
        store.add_metadata(study, config, {"stress_tested": True})
        finalists = [Finalist(each, t, t * 0.99, t * 1.01) for each, t in entries]
        store.record_rebenchmark(study, Rebenchmark(finalists, default or config, time.time()))
    return study


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.02)


def processes_with(marker):
    """The live processes whose environment holds the marker."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if marker.encode() in (entry / "environ").read_bytes():
                found.append(int(entry.name))
        except OSError:
            continue
    return found


def search_on(devices, kernel, shapes, progress=no_progress, db="tuner.db", **options):
    """Searches on device objects, which `api.search` cannot be given."""
    from tuner.benchmark.local import LocalExecutor
    from tuner.search.scheduler import run_search
    from tuner.workloads.sources import Sources, gather

    executor = LocalExecutor(devices if isinstance(devices, list) else [devices])
    return run_search(gather(Sources(kernel, shapes)), SearchOptions(**options), executor, db, progress)
