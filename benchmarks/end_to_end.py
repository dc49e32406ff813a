"""The main job on an NVIDIA GPU, from an empty Triton cache: search, export, then the ops against torch's kernels.

python benchmarks/end_to_end.py [FOLDER]
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
from triton.testing import do_bench

import tuner_kernels
from tuner_kernels.registry import TEMPLATES

SEARCHES = {"attn": "b=4,h=32,hkv=8,s=4096,d=128,causal=1", "gemm": "m=4096,n=4096,k=4096,bias=1,act=gelu_tanh"}
ROUNDS = 7


def tuner(*args: str) -> str:
    return subprocess.run([sys.executable, "-m", "tuner", *args], check=True, stdout=subprocess.PIPE, text=True).stdout


def compare(result: dict[str, Any]) -> None:
    """Times with Triton's do_bench, which shares no code with the tuner's timer."""
    template = TEMPLATES[result["kernel"]]
    inputs = template.inputs(result["shape"], torch.device("cuda"))
    if template.name == "attn":
        ours = functools.partial(tuner_kernels.flash_attn_func, *inputs[:3], causal=True)
    else:
        a, b, fusion = inputs
        ours = functools.partial(tuner_kernels.fused_gemm, a[0], b[0], bias=fusion.bias, act=fusion.act)
    rivals = {"ours": ours, **template.peers(*inputs)}
    for call in rivals.values():
        torch.testing.assert_close(ours(), call(), atol=0.05, rtol=0.02)
    # These kernels all outlast their Python, so the device never waits and do_bench times it alone.
    rounds = [
        {name: 1e3 * do_bench(call, return_mode="median") for name, call in rivals.items()} for _ in range(ROUNDS)
    ]
    us = {name: statistics.median(each[name] for each in rounds) for name in rivals}

    reported, own = result["best"]["us"], us.pop("ours")
    print(f"{template.name}: reported {reported:.1f} us, re-timed {own:.1f} us ({reported / own - 1:+.1%})")
    for name, theirs in us.items():
        print(f"{template.name}: {theirs / own:.3f}x {name} ({theirs:.1f} us)")


def main(folder: str) -> None:
    table = f"{folder}/table.py"
    os.environ |= {"TUNER_DB": f"{folder}/tuner.db", "TUNER_TABLES": table}
    results = []
    with tempfile.TemporaryDirectory() as caches:
        for kernel, shape in SEARCHES.items():
            os.environ["TRITON_CACHE_DIR"] = f"{caches}/{kernel}"
            start = time.monotonic()
            printed = tuner("search", "--kernel", kernel, "--shape", shape, "--trials", "160", "--json")
            (result,) = json.loads(printed)["results"]
            print(f"{kernel}: searched in {time.monotonic() - start:.1f} s on {result['device']}, {result['trials']}")
            print(f"{kernel}: default {result['default']['us']:.1f} us, best {result['best']}")
            results.append(result)
        tuner("export", "--out", table)
        tuner("report", "--out", f"{folder}/report.html")
        for result in results:
            compare(result)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else scratch)
