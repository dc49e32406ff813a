"""Compares `tuner tune` and `tuner pin` with @triton.autotune on other people's kernels, each from an empty cache.

pip install fla-core liger-kernel
python benchmarks/third_party.py gla|delta|liger [OPTIONS OF tuner tune]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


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
    """Run the first step. With a file for its outputs, also time steady steps and print the figures."""
    import torch

    def timed(steps: int) -> tuple[float, float, Any]:
        torch.accelerator.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            result = step()
        queued = time.perf_counter()
        torch.accelerator.synchronize()
        return (time.perf_counter() - start) / steps, (queued - start) / steps, result

    step = make_step(name)
    first_s, _, result = timed(1)
    if outputs:
        torch.save([x.detach().cpu() for x in result], outputs)
        steady = [timed(10)[:2] for _ in range(30)]
        step_s, host_s = (statistics.median(each) for each in zip(*steady, strict=True))
        print(json.dumps({"first_s": first_s, "step_s": step_s, "host_s": host_s}))


def main(name: str, *options: str) -> None:
    import torch

    with tempfile.TemporaryDirectory() as folder:

        def run(label: str, *command: str) -> tuple[float, str]:
            environment = os.environ | {"TRITON_CACHE_DIR": f"{folder}/{label}"}
            start = time.perf_counter()
            done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
            return time.perf_counter() - start, done.stdout

        ours, theirs = [sys.executable, "-m", "tuner"], [sys.executable, str(Path(__file__).resolve()), "program", name]
        table = f"{folder}/table.json"
        tune_s, text = run("tune", *ours, "tune", "--out", table, "--db", f"{folder}/db", *options, "--", *theirs)
        print(text, f"tuner tune: {tune_s:.1f} s", flush=True)
        commands = {"pinned": [*ours, "pin", "--table", table, "--", *theirs], "autotuned": theirs}
        pinned, autotuned = (
            json.loads(run(label, *command, f"{folder}/{label}.pt")[1].splitlines()[-1])
            for label, command in commands.items()
        )
        pairs = zip(*(torch.load(f"{folder}/{label}.pt") for label in commands), strict=True)
        error = max(((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in pairs)
    print(f"tuner tune: {autotuned['first_s'] / tune_s:.2f}x sooner than autotune's first step")
    for key, label in (("first_s", "First step"), ("step_s", "Steady step"), ("host_s", "Host time of a step")):
        ratio = autotuned[key] / pinned[key]
        print(f"{label}: {pinned[key]:.4g} s pinned, {autotuned[key]:.4g} s autotuned, {ratio:.3f}x")
    print(f"Largest relative difference of an output: {error:.2g}")


if __name__ == "__main__":
    program(*sys.argv[2:]) if sys.argv[1] == "program" else main(*sys.argv[1:])
