"""How much of a search goes to checking: the `gemm` suite from an empty Triton cache, or the given GEMM shapes.

python benchmarks/check_cost.py [SHAPE...]
"""

import collections
import functools
import os
import sys
import tempfile
import time
from typing import Any

from tuner import api
from tuner.benchmark.local import LocalBenchmarker
from tuner.search import rebenchmark
from tuner.workloads.suites import suites


def main() -> None:
    seconds: dict[str, float] = collections.defaultdict(float)

    def clock(owner: object, name: str, label: str) -> None:
        function = getattr(owner, name)

        @functools.wraps(function)
        def timed(*args: Any) -> Any:
            start = time.perf_counter()
            try:
                return function(*args)
            finally:
                seconds[label] += time.perf_counter() - start

        setattr(owner, name, timed)

    clock(LocalBenchmarker, "stress_test", "Stress tests")
    clock(rebenchmark, "_retime_slow_starts", "Timing the first trials again")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        start = time.perf_counter()
        results = api.search("gemm", sys.argv[1:] or suites()["gemm"][1], db=f"{folder}/tuner.db")
        total = time.perf_counter() - start
        trials = [trial for result in results for trial in result.study.trials]
    seconds["Trials' checks, of the output and for stray writes"] = sum(trial.outcome.check_s for trial in trials)
    print(f"The search: {total:.1f} s, {len(trials)} trials")
    for label, spent in seconds.items():
        print(f"{label}: {spent:.2f} s, {spent / total:.1%}")


if __name__ == "__main__":
    main()
