"""Checks of plans against Triton's real compiler and launcher. test_plans.py runs them in a process of their own."""

import warnings

import torch
import triton
from torch.utils._pytree import tree_leaves, tree_map

import tuner_kernels as tk
from tests.kernels import fake_cuda, random_calls
from tests.kernels.random_calls import ordinary_calls
from tuner.backends.triton_hooks import intercepted
from tuner_kernels.runtime import plans

DRIVER = fake_cuda.install()
CPU = torch.device("cpu")


def record(op, args, kwargs, *, planned):
    """Returns what reached the C launcher, and the result's layout. New memory is numbered in order of use."""
    DRIVER.launches.clear()
    plans.enabled = planned
    result = op(*args, **kwargs)
    plans.enabled = True
    storages = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    new = {}

    def plain(x):
        if isinstance(x, torch.Tensor):
            x = x.data_ptr()
        if type(x) is int and x > 2**20 and not any(0 <= x - each.data_ptr() < each.nbytes() for each in storages):
            return f"new {new.setdefault(x, len(new))}"
        # A plan passes None for the hooks and their metadata, since it never runs while there are hooks.
        return repr(None if type(x).__name__ in ("HookChain", "LazyDict") else x)

    # Since Triton 3.7, the last argument holds the kernel's own. Triton passes it as a tuple or a list.
    launches = tree_map(plain, [[tuple(x) if type(x) is list else x for x in each] for each in DRIVER.launches])
    return launches, tree_map(lambda x: (x.shape, x.stride(), x.dtype, x.numel() and plain(x)), result)


def check_random_calls(seeds):
    for name in random_calls.OPS:
        for seed in seeds:
            for step in range(random_calls.STEPS):
                call = random_calls.call(name, seed, step, CPU)
                DRIVER.stream += 1
                expected = record(*call, planned=False)
                assert expected[0]
                for _ in range(3):
                    with ordinary_calls() as seen:
                        assert record(*call, planned=True) == expected, (name, seed, step)
                assert not seen, (name, seed, step)


def check_a_growing_cache_meets_each_specialization():
    """With a head size of 8, the strides are a multiple of 16 at every other length."""
    q, config = torch.zeros(2, 1, 2, 8).half(), {"BLOCK_N": 16, "num_stages": 1, "SPLITS": 1, "LOADS": "pointers"}
    binaries, traces = set(), 0
    for length in range(1030, 1100):
        call = (
            tk.flash_attn_with_kvcache,
            (q, *torch.zeros(2, 2, 2, length, 8).half().transpose(2, 3)),
            {"config": config},
        )
        with ordinary_calls() as seen:
            launches, _ = planned = record(*call, planned=True)
        assert planned == record(*call, planned=False)
        binaries.add(launches[0][4])
        traces += len(seen)
    assert (len(binaries), traces) == (2, 3)


def check_hooks_see_every_launch():
    op, args, kwargs = random_calls.call("dense", 0, 0, CPU)
    names = []
    for _ in range(3):
        op(*args, **kwargs)
    with intercepted(lambda kernel, kwargs, run: names.append(kernel.__name__)):
        op(*args, **kwargs)
    assert names == ["dense_attention_kernel"]
    triton.knobs.runtime.launch_enter_hook.add(print)
    op(*args, **kwargs)
    assert triton.knobs.runtime.launch_enter_hook in DRIVER.launches[-1]
    triton.knobs.runtime.launch_enter_hook.remove(print)
    tk.pin_all()
    with ordinary_calls() as seen:
        op(*args, **kwargs)
    assert not seen


def main(seeds):
    warnings.simplefilter("ignore")
    check_random_calls(seeds)
    check_a_growing_cache_meets_each_specialization()
    check_hooks_see_every_launch()
    print("ok")
