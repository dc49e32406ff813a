"""How long tuning takes on a GPU, from empty Triton caches: the first GEMM shape, and each shape of Llama-3-8B.

Every tenth of the model's shapes is then searched thoroughly, and the two winners are timed together.

python benchmarks/tuning_time.py
"""

import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

MODEL = str(Path(__file__).parent.parent / "examples" / "llama-3-8b.json")
CHECK_EVERY = 10


def search(keywords: dict[str, Any]) -> list[dict[str, Any]]:
    """Run a search. Return each shape's winner, with the times of its start and of its first and last results."""
    from tuner import api

    moments: list[list[float]] = []

    def watch(label: str) -> Any:
        moments.append(own := [time.time()])
        return lambda *_: own.append(time.time())

    return [
        {"kernel": each.kernel, "shape": each.shape | each.sample, "config": each.best.config}
        | {"trials": each.measured, "start": own[0], "first": own[1], "last": own[-1]}
        for each, own in zip(api.search(**keywords, progress=watch), moments, strict=True)
    ]


def in_a_new_process(cache: str, **keywords: Any) -> tuple[float, list[dict[str, Any]]]:
    """Return when the process started, and the results of `search` with the time at which each shape ended."""
    start, environment = time.time(), os.environ | {"TRITON_CACHE_DIR": cache, "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, __file__, json.dumps(keywords)]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    found = json.loads(printed.splitlines()[-1])
    pairs = itertools.pairwise([*found, {"start": time.time()}])
    return start, [each | {"end": following["start"]} for each, following in pairs]


def breakdown(found: list[dict[str, Any]]) -> str:
    def mean(later: str, earlier: str) -> float:
        return statistics.fmean(each[later] - each[earlier] for each in found)

    return (
        f"{mean('first', 'start'):.2f} s to the first result, {mean('last', 'first'):.2f} s for "
        f"{statistics.fmean(each['trials'] for each in found):.0f} trials, "
        f"{mean('end', 'last'):.2f} s from the re-benchmark to the next shape"
    )


def main(folder: str) -> None:
    # Imported here, since the timed processes run this file too, and start their workers before they import torch.
    import torch

    from tuner import backends
    from tuner.benchmark import timing
    from tuner.workloads.suites import suites
    from tuner_kernels.registry import TEMPLATES

    # The second shape's start is the first one's end.
    texts = list(suites()["gemm"][1][:2])
    start, (first, _) = in_a_new_process(f"{folder}/gemm", kernel="gemm", shapes=texts, db=f"{folder}/gemm.db")
    print(f"First GEMM shape, on {len(os.sched_getaffinity(0))} cores: {first['end'] - start:.1f} s")
    print(f"  {first['start'] - start:.2f} s to start, {breakdown([first])}", flush=True)

    cache = os.environ["TRITON_CACHE_DIR"] = f"{folder}/model"
    start, found = in_a_new_process(cache, model=MODEL, db=f"{folder}/model.db")
    print(f"Llama-3-8B: {(found[-1]['end'] - start) / len(found):.2f} s for each of {len(found)} shapes")
    for kernel, group in itertools.groupby(found, lambda each: each["kernel"]):
        print(f"  {kernel}, {len(shapes := list(group))} shapes: {breakdown(shapes)}", flush=True)

    sample, listed = found[::CHECK_EVERY], Path(folder, "sample.json")
    listed.write_text(json.dumps([{"kernel": each["kernel"], "shape": each["shape"]} for each in sample]))
    _, thorough = in_a_new_process(cache, shapes=str(listed), effort="thorough", db=f"{folder}/thorough.db")
    device, losses = backends.choose_device("auto"), []
    device.open()
    # These rounds are longer than a search's own, so that each winner runs at the clock rate that it can sustain.
    sustained = timing.TimingSchedule(rounds=9, seconds=0.1, max_runs=1000, warm_up=0.5)
    for own in sample:
        pair = own, next(each for each in thorough if each["shape"] == own["shape"])
        template = TEMPLATES[own["kernel"]]
        inputs = template.inputs(own["shape"], torch.device(device.torch_device))
        calls = [functools.partial(template.launch, each["config"], *inputs) for each in pair]
        times = timing.time_interleaved(functools.partial(device.time, reset=lambda: None), calls, sustained)
        losses.append(statistics.median(times[0]) / statistics.median(times[1]))
    print(f"Winners' time over a thorough search's: {statistics.geometric_mean(losses):.3f}, worst {max(losses):.3f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(search(json.loads(sys.argv[1]))))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(scratch)
