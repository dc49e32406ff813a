"""A program with one kernel for each thing that real autotuned kernels do. Its arguments name the cases to run.

Each case checks its own result, and the program prints the config that each autotuner used.
"""

import json
import os
import sys

import torch
import triton
import triton.language as tl
from triton.runtime import Autotuner
from triton.tools.tensor_descriptor import TensorDescriptor

DEVICE = "cpu" if triton.knobs.runtime.interpret else torch.accelerator.current_accelerator()
SCALE = tl.constexpr(2.0)
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


def over(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


def randn(*sizes, dtype=torch.float32):
    return torch.randn(*sizes, device=DEVICE).to(dtype)


@triton.jit
def scaled(x):
    return SCALE * x


@triton.heuristics({"HAS_BIAS": lambda args: args["bias"] is not None})
@triton.autotune(blocks(16, 32, 64), key=["HAS_BIAS"])
@triton.jit(do_not_specialize=["n"])
def bias_kernel(x, bias, out, n, HAS_BIAS: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = scaled(tl.load(x + i, i < n))
    if HAS_BIAS:
        y += tl.load(bias + i, i < n)
    tl.store(out + i, y, i < n)


@case
def heuristics_above_and_optional_pointers():
    for dtype, has_bias in ((torch.float32, False), (torch.float32, True), (torch.float16, True)):
        for n in (70, 90):
            x, bias = randn(n, dtype=dtype), randn(n, dtype=dtype) if has_bias else None
            bias_kernel[over(n)](x, bias, out := torch.empty_like(x), n)
            torch.testing.assert_close(out, 2 * x + (bias if has_bias else 0))
    return bias_kernel.fn


@triton.autotune(blocks(16, 32, 64), key=["n"])
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def gather_kernel(x, index, out, n, row_stride, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if EVEN:
        tl.store(out + i, tl.load(x + tl.load(index + i) * row_stride))
    else:
        tl.store(out + i, tl.load(x + tl.load(index + i, i < n, 0) * row_stride), i < n)


@case
def heuristics_below_indices_and_strides():
    x = randn(10, 7)[2:, 3]
    for n in (48, 80):
        index = torch.randint(8, (n,), device=DEVICE)
        gather_kernel[over(n)](x, index, out := torch.empty(n, device=DEVICE), n, x.stride(0))
        assert torch.equal(out, x[index])
    return gather_kernel


@triton.autotune([triton.Config({}, num_warps=w, num_stages=s) for w in (1, 2) for s in (1, 2)], key=[])
@triton.jit
def backward_kernel(x, dy, dx, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dx + i, 2 * tl.load(x + i) * tl.load(dy + i))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        # The closure holds `ctx`, which cannot be pickled.
        grid = lambda meta: (len(ctx.saved_tensors[0]) // meta["BLOCK"],)  # noqa: E731
        backward_kernel[grid](x, dy.contiguous(), dx := torch.empty_like(x), BLOCK=32)
        return dx


@case
def backward_with_a_fixed_block_and_only_warps_tuned():
    x = randn(64).requires_grad_()
    Square.apply(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())
    return backward_kernel


class CountingAutotuner(Autotuner):
    calls = 0

    def run(self, *args, **kwargs):
        self.calls += 1
        return super().run(*args, **kwargs)


@triton.jit
def shift_kernel(source, target, n, BLOCK: tl.constexpr):
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        tl.store(target + i, tl.load(target + i, i < n) + tl.load(source + i, i < n), i < n)


shift_kernel = CountingAutotuner(shift_kernel, shift_kernel.arg_names, blocks(16, 32, 64), ["n"], None, None)


@case
def subclass_in_place_and_aliased_with_a_fixed_grid():
    memory = randn(100)
    expected = torch.cat([memory[:50], memory[50:] + memory[:50]])
    shift_kernel[(1,)](memory[:50], memory[50:], 50)
    assert torch.equal(memory, expected) and shift_kernel.calls == 1
    return shift_kernel


@triton.autotune(blocks(16, 32), key=[])
@triton.jit
def same_name_kernel(x, BLOCK: tl.constexpr):
    tl.store(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 2.0)


first_of_that_name = same_name_kernel


@triton.autotune(blocks(8, 64), key=[])
@triton.jit
def same_name_kernel(x, BLOCK: tl.constexpr):
    tl.store(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 3.0)


@case
def shared_name():
    for value, kernel in ((2, first_of_that_name), (3, same_name_kernel)):
        kernel[over(64)](x := torch.ones(64, device=DEVICE))
        assert x.tolist() == [value] * 64
    return same_name_kernel


def only_small(configs, nargs, **kwargs):
    return [config for config in configs if config.kwargs["BLOCK"] <= nargs["n"] and config.num_warps <= 4]


@triton.autotune(
    blocks(16, 32, 64, 512),
    key=["n"],
    prune_configs_by={"early_config_prune": only_small},
    reset_to_zero=["total"],
    restore_value=["x"],
)
@triton.jit
def atomic_kernel(x, total, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + i, i < n, 0)))
    tl.store(x + i, 0, i < n)


@case
def pruning_atomics_reset_and_restore():
    x, total = randn(300).abs(), torch.ones(1, device=DEVICE)
    expected = x.sum()
    atomic_kernel[over(300)](x, total, 300)
    torch.testing.assert_close(total[0], expected)
    return atomic_kernel


def set_block_shapes(nargs):
    for name in ("source", "target"):
        nargs[name].block_shape = [nargs["BLOCK"], 16]


@triton.autotune(blocks(8, 16, 32, pre_hook=set_block_shapes), key=["rows"])
@triton.jit
def descriptor_kernel(source, target, rows, BLOCK: tl.constexpr):
    target.store([tl.program_id(0) * BLOCK, 0], source.load([tl.program_id(0) * BLOCK, 0]) + 1)


@case
def descriptors_and_pre_hook():
    x, out = randn(64, 16), randn(64, 16)
    descriptor_kernel[over(64)](*(TensorDescriptor.from_tensor(each, [1, 16]) for each in (x, out)), 64)
    assert torch.equal(out, x + 1)
    return descriptor_kernel


def first_is_fastest(call, quantiles):
    call()
    return [1.0] * 3


@triton.autotune(blocks(128, 256, 16, 32), key=["n"], reset_to_zero=["partial"], do_bench=first_is_fastest)
@triton.jit
def workspace_kernel(x, partial, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(partial + tl.program_id(0), tl.sum(tl.load(x + i, i < n, 0)))


@case
def workspace_and_best_config():
    x, partial = randn(128), torch.zeros(8, device=DEVICE)
    workspace_kernel[over(128)](x, partial, 128)
    torch.testing.assert_close(partial[: 128 // workspace_kernel.best_config.kwargs["BLOCK"]].sum(), x.sum())
    return workspace_kernel


@triton.autotune(blocks(128, 8, 16, 32, 64, 256), key=["n"])
@triton.jit
def buggy_kernel(x, out, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 256)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # One config leaves the last element unwritten, and one has no mask.
    tl.store(out + i, tl.load(x + i, i < n) + 1, (i < n - (BLOCK == 128)) | (BLOCK == 64))


@case
def dissenters():
    x = randn(100)
    # The right answer is there already, as memory from an earlier call may hold it.
    memory = torch.cat([x + 1, randn(50)])
    buggy_kernel[over(100)](x, memory[:100], 100)
    torch.testing.assert_close(memory[:100], x + 1)
    return buggy_kernel


@triton.jit
def plain_kernel(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, -tl.load(x + i, i < n), i < n)


@case
def no_autotuner():
    x = randn(50)
    plain_kernel[over(50)](x, out := torch.empty_like(x), 50, 32, num_warps=2)
    assert torch.equal(out, -x)


# Not under a guard: workers must never run this again.
with open(os.environ.get("CENSUS_LOG", os.devnull), "a") as log:
    print("ran", file=log)
torch.manual_seed(0)
used = {name: CASES[name]() for name in sys.argv[1:] or CASES}
print(json.dumps({name: kernel and kernel.best_config.all_kwargs() for name, kernel in used.items()}))
