"""Templates with races, stray writes and mistakes. The kernels are real, and run in the interpreter or on a GPU."""

import dataclasses
import errno
import os
import random
import time

import torch
import triton
import triton.language as tl

from tuner_kernels import Template


@triton.jit
def double_kernel(x_ptr, out_ptr, n, shift, BLOCK: tl.constexpr, MASKED: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = 2 * tl.load(x_ptr + i, i < n, 1.0)
    tl.store(out_ptr + i, x, (i < n) | (not MASKED))
    tl.store(out_ptr + shift, 7.0, shift < 0)


def double(config, x, out):
    fault = config["FAULT"]
    double_kernel[(triton.cdiv(len(x), 64),)](x, out, len(x), -(fault == "before"), 64, fault != "unmasked")
    return out


def template(name, launch, faults, more_inputs=lambda device: (), **fields):
    return Template(
        name=name,
        shape={"n": int},
        space={"FAULT": faults},
        default={"FAULT": faults[0]},
        inputs=lambda shape, device: (torch.randn(shape["n"], device=device), *more_inputs(device)),
        launch=launch,
        reference=lambda x, *_: 2 * x,
        **fields,
    )


STORES = ["none", "unmasked", "before"]
fresh = template("fresh", lambda config, x: double(config, x, torch.empty_like(x)), STORES)
zeroed = template("zeroed", lambda config, x: double(config, x, x.new_zeros(len(x))), STORES)
from_list = template("from_list", lambda config, x: double(config, x, x.new_tensor([0.0] * len(x))), STORES)
in_place = template("in_place", lambda config, x: double(config, x, x), STORES)
workspace = template("workspace", lambda config, x: double(config, x, x.clone()) + 0, STORES)
larger_input = template(
    "larger_input",
    lambda config, x, buffer: double(config, x, buffer[8 : 8 + len(x)]),
    STORES,
    lambda device: (torch.randn(256, device=device),),
)
scratch_input = dataclasses.replace(larger_input, name="scratch_input", scratch=[1])


@torch.library.custom_op("unsound::double", mutates_args=())
def double_op(x: torch.Tensor, fault: str) -> torch.Tensor:
    return fresh.launch({"FAULT": fault}, x)


in_custom_op = template("in_custom_op", lambda config, x: double_op(x, config["FAULT"]), STORES)


@dataclasses.dataclass(slots=True)
class Holder:
    buffer: torch.Tensor


in_object = template(
    "in_object",
    lambda config, x, holder: double(config, x, holder.buffer[8 : 8 + len(x)]),
    STORES,
    lambda device: (Holder(torch.randn(256, device=device)),),
)


def launch_with_bad_default(config, x, buffer):
    if config["FAULT"] == "aborts":
        os.abort()
    if config["FAULT"] == "raises":
        raise RuntimeError("no default")
    return larger_input.launch(config, x, buffer)


raising_default, aborting_default = (
    dataclasses.replace(
        larger_input, launch=launch_with_bad_default, space={"FAULT": [fault, *STORES]}, default={"FAULT": fault}
    )
    for fault in ("raises", "aborts")
)

_races = random.Random(0)


def launch_racing(config, x):
    """Config 0 is correct and slow. The others are fast, and spoil one value on a share of their launches."""
    out = 2 * x
    if not config["FAULT"]:
        time.sleep(0.002)
    elif _races.random() < float(os.environ.get("RACE_RATE", 0.3)):
        out[17] += 1
    return out


racing = template("racing", launch_racing, [*range(7)])


@triton.jit
def sum_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr, ATOMIC: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.sum(tl.load(x_ptr + i, i < n, 0))
    # Only the first and the last program share an output, so most launches get away with a plain add.
    slot = out_ptr + tl.program_id(0) % (tl.num_programs(0) - 1)
    if ATOMIC:
        tl.atomic_add(slot, total)
    else:
        tl.store(slot, tl.load(slot) + total)


def launch_sum(config, x):
    out = x.new_zeros(len(x) // 256 - 1)
    sum_kernel[(len(x) // 256,)](x, out, len(x), 256, config["FAULT"] == "none")
    return out


def reference_sum(x):
    sums = x.view(-1, 256).sum(1)
    return torch.cat([sums[:1] + sums[-1:], sums[1:-1]])


plain_add = dataclasses.replace(template("plain_add", launch_sum, ["none", "plain add"]), reference=reference_sum)


def launch_on_full_disk(config, x):
    if config["FAULT"] >= 2 and os.environ.get("DISK_FULL"):
        with open("/dev/full", "w") as file:
            file.write("a kernel")
    return 2 * x


full_disk = template("full_disk", launch_on_full_disk, [*range(6)])
FULL_DISK = os.strerror(errno.ENOSPC)


@triton.jit
def helper(x):
    return x + undefined  # noqa: F821


@triton.jit
def mistaken_kernel(x_ptr, FAULT: tl.constexpr):
    tl.store(x_ptr, helper(tl.load(x_ptr)))


mistaken = template("mistaken", lambda config, x: mistaken_kernel[(1,)](x, **config), [*range(8)])

autotuned_kernel = triton.autotune([triton.Config({"FAULT": each}) for each in (0, 1)], key=[])(mistaken_kernel)
autotuned = template("autotuned", lambda config, x: autotuned_kernel[(1,)](x, **config), [*range(8)])


@triton.jit
def bf16_kernel(a_ptr, b_ptr, out_ptr, sum_ptr, N: tl.constexpr):
    i = tl.arange(0, N)
    tile = i[:, None] * N + i
    a, b = tl.load(a_ptr + tile), tl.load(b_ptr + tile)
    mixed = tl.where(a > b, a * b, -a + b) + tl.full((N, N), 0.5, tl.bfloat16) + i.to(tl.bfloat16)
    tl.store(out_ptr + tile, tl.dot(a, b) + mixed + tl.max(a, 1)[:, None] + tl.cumsum(b, 1))
    tl.atomic_add(sum_ptr + i % 2, tl.sum(tl.abs(a), 0).to(tl.bfloat16))


def launch_bf16(config, a, b):
    out, sums = torch.empty_like(a), a.new_zeros(2)
    bf16_kernel[(1,)](a, b, out, sums, len(a))
    return out, sums


def reference_bf16(a, b):
    mixed = torch.where(a > b, a * b, b - a) + 0.5 + torch.arange(len(a), device=a.device, dtype=a.dtype)
    return a @ b + mixed + a.amax(1, keepdim=True) + b.cumsum(1), a.abs().sum(0).view(-1, 2).sum(0)


bf16 = dataclasses.replace(
    template("bf16", launch_bf16, ["none"]),
    inputs=lambda shape, device: tuple(torch.randn(2, 16, 16, device=device).bfloat16()),
    reference=reference_bf16,
)
