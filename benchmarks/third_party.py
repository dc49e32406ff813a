"""Compares `tuner tune` and `tuner pin` with @triton.autotune on other people's kernels, each from an empty cache.

pip install fla-core liger-kernel
python benchmarks/third_party.py gla|delta|liger [OPTIONS OF tuner tune]
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE
from typing import Any

ROUNDS, STEPS = 60, 10


def make_step(name: str) -> Callable[[], Any]:
    """Return a function that runs one step of a program, and returns its outputs and gradients."""
    import torch

    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator()

    def randn(*sizes: int, scale: float = 1.0) -> torch.Tensor:
        return (scale * torch.randn(sizes, device=device)).bfloat16().requires_grad_()

    def with_gradients(op: Callable[..., Any], *inputs: torch.Tensor) -> Callable[[], Any]:
        def step() -> tuple[torch.Tensor, ...]:
            out = op(*inputs)
            return out, *torch.autograd.grad(out, inputs, torch.ones_like(out))

        return step

    if name == "liger":
        from liger_kernel.ops.dyt import LigerDyTFunction

        return with_gradients(LigerDyTFunction.apply, randn(16384, 4096), randn(1), randn(4096), randn(4096))
    q, k, v = (randn(4, 4096, 16, 128) for _ in range(3))
    if name == "gla":
        from fla.ops.gla import chunk_gla

        gate = torch.nn.functional.logsigmoid(randn(4, 4096, 16, 128)).detach().requires_grad_()
        return with_gradients(lambda *inputs: chunk_gla(*inputs)[0], q, k, v, gate)
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    gate, beta = torch.nn.functional.logsigmoid(randn(4, 4096, 16).float()), randn(4, 4096, 16).sigmoid()
    inputs = [x.detach() for x in (q, torch.nn.functional.normalize(k, dim=-1), v, gate, beta)]
    return lambda: chunk_gated_delta_rule(*inputs)[:1]


def program(name: str, outputs: str | None = None) -> None:
    """Run the first step. If `outputs` names a file, save the results there and print the step's times.

    After that, each line on stdin makes it time one round of steady steps, and print those times.
    """
    import torch

    def timed(steps: int) -> tuple[dict[str, float], Any]:
        torch.accelerator.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            result = step()
        queued = time.perf_counter()
        torch.accelerator.synchronize()
        return {"step_s": (time.perf_counter() - start) / steps, "host_s": (queued - start) / steps}, result

    step = make_step(name)
    first, result = timed(1)
    if outputs:
        torch.save([x.detach().cpu() for x in result], outputs)
        print(json.dumps(first), flush=True)
        for _ in sys.stdin:
            # The other program has just run, so this one's caches are cold.
            step()
            print(json.dumps(timed(STEPS)[0]), flush=True)


def next_times(process: subprocess.Popen[str]) -> dict[str, float]:
    """Return the next times that a program prints, and skip what its libraries print."""
    for line in process.stdout or ():
        if line.startswith('{"step_s"'):
            return json.loads(line)
    raise SystemExit(f"The program exited with status {process.wait()}.")


def next_round(process: subprocess.Popen[str]) -> dict[str, float]:
    print(file=process.stdin, flush=True)
    return next_times(process)


def main(name: str, *options: str) -> None:
    import torch

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:

        def environment(label: str) -> dict[str, str]:
            return os.environ | {"TRITON_CACHE_DIR": f"{folder}/{label}"}

        ours, theirs = [sys.executable, "-m", "tuner"], [sys.executable, str(Path(__file__).resolve()), "program", name]
        table, start = f"{folder}/table.json", time.perf_counter()
        tune = [*ours, "tune", "--out", table, "--db", f"{folder}/db", *options, "--", *theirs]
        subprocess.run(tune, env=environment("tune"), check=True)
        tune_s = time.perf_counter() - start
        print(f"tuner tune: {tune_s:.1f} s", flush=True)

        commands = {"pinned": [*ours, "pin", "--table", table, "--", *theirs], "autotuned": theirs}
        processes, first_s = [], []
        for label, command in commands.items():
            process = subprocess.Popen(
                [*command, f"{folder}/{label}.pt"], env=environment(label), stdin=PIPE, stdout=PIPE, text=True
            )
            processes.append(running.enter_context(process))
            first_s.append(next_times(process)["step_s"])
        # A shared host's speed drifts, so the programs take turns.
        rounds = [[next_round(process) for process in processes] for _ in range(ROUNDS)]
        pairs = zip(*(torch.load(f"{folder}/{label}.pt") for label in commands), strict=True)
        error = max(((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in pairs)

    print(f"tuner tune: {first_s[1] / tune_s:.2f}x sooner than autotune's first step")
    times = {"First step": first_s}
    for key, label in (("step_s", "Steady step"), ("host_s", "Host time of a step")):
        times[label] = [statistics.median(each[key] for each in side) for side in zip(*rounds, strict=True)]
    for label, (pinned, autotuned) in times.items():
        print(f"{label}: {pinned:.4g} s pinned, {autotuned:.4g} s autotuned, {autotuned / pinned:.3f}x")
    print(f"Largest relative difference of an output: {error:.2g}")


if __name__ == "__main__":
    program(*sys.argv[2:]) if sys.argv[1] == "program" else main(*sys.argv[1:])
