"""The `gemm` suite on a Hopper GPU, from empty Triton caches: our search, @triton.autotune, and a longer search.

python benchmarks/search_speed.py [NEW_FOLDER]
"""

import dataclasses
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
import triton

from tuner import api, backends
from tuner.backends.triton_hooks import intercepted
from tuner.benchmark import timing
from tuner.search.plan import roofline_cost
from tuner.workloads import shapes
from tuner.workloads.sources import Sources, gather
from tuner.workloads.suites import suites
from tuner_kernels.backends import hardware_of
from tuner_kernels.common.operands import cdiv
from tuner_kernels.gemm.kernel import gemm_kernel
from tuner_kernels.registry import TEMPLATES

GEMM, TEXTS = TEMPLATES["gemm"], suites()["gemm"][1]
TIMES_AS_LONG = 10
KNOBS = "BLOCK_M", "BLOCK_N", "BLOCK_K", "num_stages", "num_warps"
# Each of these, with and without a persistent grid, makes the 32 configs.
TILES = [
    (128, 256, 64, 3, 8), (256, 128, 64, 3, 8), (128, 128, 64, 3, 4), (128, 128, 64, 4, 8),
    (128, 128, 64, 5, 4), (128, 128, 128, 3, 8), (64, 256, 64, 4, 4), (64, 128, 64, 4, 4),
    (64, 128, 128, 4, 4), (128, 64, 64, 4, 4), (64, 64, 64, 4, 4), (64, 64, 128, 5, 4),
    (64, 32, 128, 5, 4), (32, 64, 128, 4, 4), (16, 64, 128, 5, 4), (16, 32, 256, 4, 4),
]  # fmt: skip
FIXED = {"LOADS": "tma", "GROUP_M": 8, "SUBTILE": 1, "SPLIT_K": 1, "APPROX": 1}


def ours(db: str, seconds: str = "") -> dict[str, Any]:
    starts = []

    def watch(label: str) -> Any:
        starts.append(time.time())
        return lambda *_: None

    # Time is shared by count times cost, and these counts share it evenly.
    entries = gather(Sources("gemm", TEXTS))
    costs = [roofline_cost(GEMM, entry.shape) if seconds else 1 for entry in entries]
    entries = [dataclasses.replace(e, count=round(100 * max(costs) / c)) for e, c in zip(entries, costs, strict=True)]
    found = api.search("gemm", entries, time=float(seconds) if seconds else None, db=db, progress=watch)
    trials = sum(each.measured for each in found)
    return {"winners": [each.best.config for each in found], "starts": starts, "trials": trials}


def autotuned() -> dict[str, Any]:
    device = torch.device(backends.choose_device("auto").torch_device)

    def resize(args: dict[str, Any]) -> None:
        m, n, k = (args[name] for name in KNOBS[:3])
        for name, block in (("A", (m, k)), ("B", (n, k)), ("C", (m, n))):
            args[name].block_shape = [1, 1, *block]

    def grid(args: dict[str, Any]) -> tuple[int]:
        tiles = cdiv(args["M"], args["BLOCK_M"]) * cdiv(args["N"], args["BLOCK_N"])
        return (min(tiles, hardware_of(device).cores) if args["FLATTEN"] else tiles,)

    configs = [
        triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "FLATTEN": flat}, warps, stages, pre_hook=resize)
        for (m, n, k, stages, warps), flat in itertools.product(TILES, (False, True))
    ]
    kernel, winners = triton.autotune(configs, key=["M", "N", "K"])(gemm_kernel), []
    for text in TEXTS:
        # The template's own launch supplies every argument that is not tuned.
        calls: list[Any] = []
        with intercepted(lambda _, kwargs, run, calls=calls: calls.append((run.args[1:], kwargs))):
            config = dict(zip(KNOBS, TILES[0], strict=True), PERSISTENT=0) | FIXED
            GEMM.launch(config, *GEMM.inputs(shapes.parse(GEMM, text), device))
        args, kwargs = calls[0]
        kernel[grid](*args, **{name: value for name, value in kwargs.items() if name not in (*KNOBS, "FLATTEN")})
        best = kernel.best_config.all_kwargs()
        winners.append({name: best[name] for name in KNOBS} | {"PERSISTENT": int(best["FLATTEN"])} | FIXED)
    return {"winners": winners}


def in_a_new_process(cache: str, *args: str) -> dict[str, Any]:
    start, environment = time.time(), os.environ | {"TRITON_CACHE_DIR": cache, "OPENBLAS_NUM_THREADS": "1"}
    printed = subprocess.run([sys.executable, __file__, *args], env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(printed.stdout.splitlines()[-1]) | {"start": start, "seconds": time.time() - start}


def main(folder: str) -> None:
    runs = {"ours": in_a_new_process(f"{folder}/ours", "ours", f"{folder}/short.db")}
    runs["autotune"] = in_a_new_process(f"{folder}/theirs", "autotuned")
    seconds = runs["ours"]["seconds"]
    start_up, first = (moment - runs["ours"]["start"] for moment in runs["ours"]["starts"][:2])
    further = (seconds - first) / (len(TEXTS) - 1)
    print(f"ours: {seconds:.1f} s; first shape {first:.1f} s ({start_up:.1f} to start), each further {further:.2f} s")
    print(f"@triton.autotune: {runs['autotune']['seconds']:.1f} s", flush=True)
    longer_s = start_up + TIMES_AS_LONG * (seconds - start_up)
    runs["longer"] = in_a_new_process(f"{folder}/ours", "ours", f"{folder}/long.db", str(longer_s))

    print(f"trials: {runs['ours']['trials']}, and {runs['longer']['trials']} in {runs['longer']['seconds']:.0f} s")

    os.environ["TRITON_CACHE_DIR"] = f"{folder}/ours"
    device, ratios = backends.choose_device("auto"), []
    device.open()
    for index, text in enumerate(TEXTS):
        inputs = GEMM.inputs(shapes.parse(GEMM, text), torch.device(device.torch_device))
        calls = [functools.partial(GEMM.launch, run["winners"][index], *inputs) for run in runs.values()]
        times = timing.time_interleaved(functools.partial(device.time, reset=lambda: None), calls, timing.PEERS)
        own, theirs, longer = map(statistics.median, times)
        ratios.append((theirs / own, longer / own))
        print(f"{text}: {own:.1f} us, {theirs / own:.3f}x autotune's winner, {longer / own:.3f}x the longer search's")
    print("geomean: {:.3f}x and {:.3f}x".format(*map(statistics.geometric_mean, zip(*ratios, strict=True))))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["ours", *rest]:
            print(json.dumps(ours(*rest)))
        case ["autotuned"]:
            print(json.dumps(autotuned()))
        case rest:
            with tempfile.TemporaryDirectory() as scratch:
                os.makedirs(folder := rest[0] if rest else f"{scratch}/runs")
                main(folder)
