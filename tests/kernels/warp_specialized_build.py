"""Builds the warp-specialised kernel for Hopper, and launches it on a fake driver. It needs a process of its own."""

import itertools
import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch
import triton

import tuner_kernels as tk
from tests.kernels.random_calls import ordinary_calls
from tests.kernels.recorded_launches import record
from tests.kernels.test_warp_specialized import H100, KERNEL, config_of, table_of
from tuner.backends.triton_hooks import intercepted
from tuner.benchmark.benchmark_worker import LaunchRecorder
from tuner.workloads import shapes
from tuner_kernels.attention.templates import attn


def check_binary(compiled, consumers, folder):
    (cubin := folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)
    assert compiled.name == KERNEL
    assert compiled.metadata.shared <= H100.shared_bytes
    assert not re.search(r"\b(STL|LDL)\b", sass), "registers spill"
    assert "USETMAXREG" in sass
    # A consumer has four products, and ptxas waits after every instruction of one that it has serialised.
    assert len(re.findall(r"HGMMA.*gsb0", sass)) == 4 * consumers < sass.count("HGMMA")
    assert sass.count("WARPGROUP.DEPBAR.LE gsb0, 0x1") == consumers
    # One thread arrives or stores for its whole warp group. The stand-in assumes that the warps synchronise first.
    by_one_thread, waits = r"mbarrier\.arrive\.shared|tensor\.\dd\.global", r"try_wait|wait_group|fence\.proxy"
    order = re.findall(rf"(bar\.sync)|({by_one_thread})|{waits}", compiled.asm["ptx"])
    before = [previous for previous, (_, signal) in itertools.pairwise(order) if signal]
    assert len(before) >= 7 * consumers and all(map(any, before))


def check_op(op, args, kwargs, consumers, folder):
    """The binary is sound, and a plan hands the C launcher what the ordinary launch does."""
    built = []
    with intercepted(lambda kernel, _, run: built.append(run(warmup=True))):
        op(*args, **kwargs)
    (attention,) = (each for each in built if each.name != "zero_unused_rows_kernel")
    check_binary(attention, consumers, folder)
    expected = record(op, args, kwargs, planned=False)
    for _ in range(3):
        with ordinary_calls() as seen:
            assert record(op, args, kwargs, planned=True) == expected
    assert expected[0] and not seen


def check_trial():
    """A trial pins the warps that the kernel was launched with, and not the binary's total."""
    config, recorder = config_of(persistent=0), LaunchRecorder(lambda phase: None)
    inputs = attn.inputs(shapes.parse(attn, "b=2,h=4,hkv=2,sq=200,sk=300,d=128,causal=1"), torch.device("cpu"))
    with intercepted(recorder):
        attn.launch(dict(config), *inputs)
    device = SimpleNamespace(kernel_metadata=lambda compiled: {"regs": compiled.metadata.num_warps})
    metadata = recorder.kernel_metadata(config, attn.host_knobs, device)
    assert (metadata["regs"], metadata["options"]["num_warps"]) == (12, 4)


def main(folder):
    folder = Path(folder)
    rows = [
        ("attn", "b=2,h=4,hkv=2,sq=200,sk=300,d=128,causal=1", config_of(persistent=0)),
        ("attn-varlen", "lengths=150/50,h=2,d=64,window=41,softcap=30", config_of(stages=3, consumers=3)),
    ]
    (folder / "table.json").write_text(json.dumps(table_of(rows, H100.name)))
    tk.use_table(folder / "table.json")

    q = torch.zeros(2, 200, 4, 128, dtype=torch.bfloat16)
    # The key length is a symbol in a plan, so the later ones run the first one's.
    for length in (300, 301, 310):
        k, v = torch.zeros(2, 2, length, 2, 128, dtype=torch.bfloat16)
        check_op(tk.flash_attn_func, (q, k, v), {"causal": True}, 2, folder)

    cu, qkv = torch.tensor([0, 150, 200], dtype=torch.int32), torch.zeros(200, 3, 2, 64, dtype=torch.bfloat16).unbind(1)
    options = {"window_size": (40, 40), "softcap": 30.0, "return_attn_probs": True}
    check_op(tk.flash_attn_varlen_func, (*qkv, cu, cu, 150, 150), options, 3, folder)
    check_trial()
    print("ok")
