"""Templates that go wrong in the ways that real kernels do.

The kernel's faults are real ones, run by Triton. Two in `launch` stand in for the compiler's: Triton waits for ptxas
and ocloc as child processes (each backend's compiler.py), and LLVM's report_fatal_error aborts the process.
"""

import os
import subprocess
import time

import torch
import triton
import triton.language as tl

from tuner_kernels import Template


@triton.jit
def matmul_kernel(A, B, C, K, FAULT: tl.constexpr, SPLITS: tl.constexpr, N: tl.constexpr):
    i, k = tl.arange(0, N), tl.arange(0, 16)
    part = K // SPLITS
    end = (tl.program_id(0) + 1) * part
    if FAULT == "skips the last block":
        end -= 16
    acc = tl.zeros((N, N), tl.float32)
    for at in range(tl.program_id(0) * part, end, 16):
        a, b = tl.load(A + i[:, None] * K + at + k), tl.load(B + (at + k)[:, None] * N + i)
        acc = tl.dot(a, b, acc, input_precision="ieee")
    tl.static_assert(FAULT != "does not compile", "no such layout")
    if FAULT == "writes out of bounds":
        C += 2**40
    rows = N - 1 if FAULT == "leaves a row unwritten" else N
    tl.store(C + (tl.program_id(0) * N + i[:, None]) * N + i, acc, i[:, None] < rows)


def launch(config, a, b):
    fault, splits, n = config["FAULT"], config["SPLITS"], len(a)
    if fault == "raises":
        raise RuntimeError(f"constraint {splits} is not met")
    if fault == "hangs" and not a.is_meta:
        time.sleep(600)
    if fault == "compiles for ever":
        subprocess.run(["sleep", "600"])
    if fault == "aborts the compiler":
        os.abort()
    parts = torch.empty(splits, n, n, device=a.device)
    matmul_kernel[(splits,)](a, b, parts, a.shape[1], fault, splits, n)
    return (parts[:-1] if fault == "drops a split" else parts).sum(0).to(a.dtype)


def inputs(shape, device):
    dtype = getattr(torch, shape["type"])
    n, k = shape["n"], shape["k"]
    return torch.randn(n, k, dtype=dtype, device=device), torch.randn(k, n, dtype=dtype, device=device)


def template(name, fault):
    return Template(
        name=name,
        shape={"n": int, "k": int, "type": str},
        space={"FAULT": [fault], "SPLITS": [1]},
        default={"FAULT": fault, "SPLITS": 1},
        inputs=inputs,
        launch=launch,
        reference=torch.matmul,
    )


sound = template("sound", "none")
wrong_default = template("wrong_default", "skips the last block")
raising = template("raising", "raises")


def logged_launch(config, x):
    """Notes each config as it starts, and hangs on the one that $HANG_AT counts to."""
    with open(os.environ["LAUNCH_LOG"], "a+") as log:
        print(config["N"], file=log, flush=True)
        log.seek(0)
        if len(set(log.read().split())) == int(os.environ["HANG_AT"]):
            subprocess.run(["sleep", "600"])
    assert x.max() < 2, "the input was not restored"
    return x.add_(2)


logged = Template(
    name="logged",
    shape={"n": int},
    space={"N": range(70)},
    default={"N": 0},
    inputs=lambda shape, device: (torch.rand(shape["n"], device=device),),
    launch=logged_launch,
    reference=lambda x: x + 2,
)
