import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from tuner.backends import interpreter_speed


@triton.jit
def plus_one(x):
    return x + tl.full([], 1, tl.int32)


@triton.jit
def count_kernel(out, CALLS: tl.constexpr):
    x = tl.load(out)
    for _ in tl.static_range(CALLS):
        x = plus_one(x)
    tl.store(out, x)


def test_each_launch_patches_the_language_once_and_restores_it(device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("this is about the interpreter")
    interpreter_speed.patch()
    patched, patch, load = [], interpreter._patch_lang_core, tl.load
    monkeypatch.setattr(interpreter, "_patch_lang_core", lambda *args: patched.append(args[0]) or patch(*args))
    out = torch.zeros(1, dtype=torch.int32)
    for calls in (1, 9):
        count_kernel[(2,)](out, calls)
    assert (out.item(), patched, tl.load) == (20, [tl, tl], load)
