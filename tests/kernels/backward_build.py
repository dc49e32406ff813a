"""Builds attention's backward pass for Hopper, and launches it on a fake driver. It needs a process of its own."""

import re
import subprocess
from pathlib import Path
from unittest import mock

import torch
import triton

from tests.kernels.random_calls import ordinary_calls
from tests.kernels.recorded_launches import record
from tuner.backends import typical_card
from tuner.backends.triton_hooks import intercepted
from tuner.workloads import shapes
from tuner_kernels.attention_backward.op import attn_backward
from tuner_kernels.attention_backward.templates import attn_bwd, attn_varlen_bwd

H100 = typical_card("cuda:90")


def sass_of(call, folder):
    """Each attention kernel's SASS."""
    built, found = [], {}
    with intercepted(lambda kernel, _, run: built.append(run(warmup=True))):
        call()
    for compiled in (each for each in built if each.name.startswith("attention")):
        assert compiled.metadata.shared <= H100.shared_bytes
        # A loop-invariant operand in registers has given wrong results on Hopper. Only P and dS may be there.
        ttgir = compiled.asm["ttgir"]
        assert 2 * len(re.findall(r"warp_group_dot .*: tensor<", ttgir)) <= ttgir.count("warp_group_dot ")
        (cubin := folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        found[compiled.name] = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)
    return found


def check(template, text, knobs, products, folder):
    """`products` counts each kernel's matrix products, over all of its loops."""
    shape = shapes.parse(template, text)
    q, k, v, outputs, packing, _, options = template.inputs(shape, torch.device("cpu"))
    tensors = outputs.dout, None, outputs.out, outputs.lse, q, k, v, None, *(packing or [None] * 4), None, None
    args = *tensors, False, 70, *options[:5], False, False
    with mock.patch.object(type(template), "default_for", return_value=template.default_for(shape, H100) | knobs):
        sass = sass_of(lambda: attn_backward(*args), folder)
        expected = record(attn_backward, args, {}, planned=False)
        for _ in range(3):
            with ordinary_calls() as seen:
                assert record(attn_backward, args, {}, planned=True) == expected
    assert expected[0] and not seen
    # ptxas waits after every instruction of a product that it has serialised.
    assert [len(re.findall(r"HGMMA.*gsb0", each)) for each in sass.values()] == products
    assert not any(re.search(r"\b(STL|LDL)\b", each) for each in sass.values()), "registers spill"
    assert ("UTMAREDG" in sass["attention_dkdv_kernel"]) == bool(knobs.get("ATOMIC"))


def main(folder):
    check(attn_bwd, "h=4,hkv=2,s=200,d=128,causal=1", {"SPLITS": 1}, [6, 8], Path(folder))
    check(attn_varlen_bwd, "lengths=70/33,h=2,hkv=1,d=64", {"ATOMIC": 1, "maxnreg": None}, [0, 10], Path(folder))
    print("ok")
