"""One search on one scripted device, and on eight. It needs no GPU.

PYTHONPATH=. python benchmarks/workers.py [SHAPES]
"""

import sys
import tempfile
import time

from tests.tuner import timed_devices
from tuner.fleet.local import Local
from tuner.search import job

# Sixteen trials and a final of 150 ms runs make a shape take about ten seconds.
RUN_US, TRIALS = 150_000, 16


def timed(workers: int, shapes: int) -> tuple[float, float]:
    """The whole search's seconds, and those before its first shape began."""
    start, begun = time.monotonic(), []
    fleet = Local([timed_devices.Card(index, RUN_US) for index in range(workers)])
    with tempfile.TemporaryDirectory() as folder:
        sizes = [f"n={n + 1}" for n in range(shapes)]
        request = job.Request(f"{timed_devices.__file__}:plain", sizes, f"{folder}/tuner.db", trials=TRIALS)
        job.run_all([request], fleet, lambda label: begun.append(time.monotonic()) or (lambda *_: None))
    return time.monotonic() - start, begun[0] - start


if __name__ == "__main__":
    seconds = {workers: timed(workers, int(sys.argv[1]) if len(sys.argv) > 1 else 96) for workers in (8, 1)}
    for workers, (total, start_up) in seconds.items():
        print(f"{workers} worker(s): {total:.1f} s, of which {start_up:.1f} s were start-up")
    print(f"{seconds[1][0] / seconds[8][0]:.2f}x sooner")
