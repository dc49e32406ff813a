"""One search on one scripted device, and on eight. It needs no GPU.

OPENBLAS_NUM_THREADS=1 PYTHONPATH=. python benchmarks/workers.py [SHAPES]
"""

import sys
import tempfile
import time

from tests.support import search_on
from tests.tuner import timed_devices

# Sixteen trials and a re-benchmark of 150 ms runs make a shape take about ten seconds.
RUN_US, TRIALS = 150_000, 16


def timed(workers: int, shapes: int) -> tuple[float, float]:
    """The whole search's seconds, and those before its first shape began."""
    start, begun = time.monotonic(), []
    cards = [timed_devices.Card(index, RUN_US) for index in range(workers)]
    with tempfile.TemporaryDirectory() as folder:
        sizes = [f"n={n + 1}" for n in range(shapes)]
        search_on(
            cards,
            f"{timed_devices.__file__}:plain",
            sizes,
            progress=lambda label: begun.append(time.monotonic()) or (lambda *_: None),
            db=f"{folder}/tuner.db",
            trials=TRIALS,
        )
    return time.monotonic() - start, begun[0] - start


if __name__ == "__main__":
    seconds = {workers: timed(workers, int(sys.argv[1]) if len(sys.argv) > 1 else 96) for workers in (8, 1)}
    for workers, (total, start_up) in seconds.items():
        print(f"{workers} worker(s): {total:.1f} s, of which {start_up:.1f} s were start-up")
    print(f"{seconds[1][0] / seconds[8][0]:.2f}x sooner")
