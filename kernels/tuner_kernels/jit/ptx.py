"""Hints that only NVIDIA's GPUs take. SM is the compute capability, such as 90, and 0 on any other target."""

import triton
import triton.language as tl


@triton.jit
def prefetch(pointers, SM: tl.constexpr):
    if SM:
        tl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def let_next_kernel_start(SM: tl.constexpr):
    """Only one that is launched with `launch_pdl` does."""
    if SM >= 90:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def wait_for_last_kernel(SM: tl.constexpr):
    if SM >= 90:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
