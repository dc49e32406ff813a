import sys

import pytest
import torch
import triton

import tuner_kernels as tk
from tests.support import python, store_winner, tuner
from tuner.backends import typical_card
from tuner.workloads import shapes
from tuner_kernels.backends import hardware_of
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import lookup, table

ROWS = {"gemm": "8x64x64", "attn-decode": "h=2,hkv=1,sk=64,d=16"}


def write_table(folder, hardware):
    for kernel, text in ROWS.items():
        template = TEMPLATES[kernel]
        shape = shapes.parse(template, text)
        config, rules = template.default_for(shape, hardware) | {"num_stages": 2}, shapes.key_rules(template)
        store_winner(folder / "t.db", shape, config, rules=rules, kernel=kernel, device=hardware.name)
    assert tuner("export", "--db", folder / "t.db", "--out", folder / "t.json", "--device", "none").exit_code == 0
    return folder / "t.json"


def compiles_in_warm_up_and_after(path, device):
    compiles = []
    tk.use_table(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "_shipped_tables", list)
        patch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **facts: compiles.append(facts["key"]))
        ready = tk.warm_up(device)
        during = len(compiles)
        assert during <= ready == tk.warm_up(device)
        assert not lookup.choices
        patch.setattr(triton.knobs.runtime.kernel_load_start_hook, "calls", [lambda *args: compiles.append(args)])

        def zeros(*sizes):
            return torch.zeros(sizes, dtype=torch.bfloat16, device=device)

        for tokens in range(2, 33):
            tk.fused_gemm(zeros(1, tokens, 64), zeros(64, 64).T)
        q, new = zeros(1, 1, 2, 16), zeros(1, 1, 1, 16)
        for length in range(16, 257):
            cache = zeros(1, 1, length, 16).transpose(1, 2)
            tk.flash_attn_with_kvcache(q, cache, cache)
            tk.flash_attn_with_kvcache(q, cache, cache, new, new, cache_seqlens=zeros(1).int())
    return during, len(compiles) - during


@pytest.mark.service
def test_no_call_near_a_row_compiles_after_warm_up(tmp_path):
    code = f"""
from tests.kernels import fake_cuda, test_warm_up
fake_cuda.install()
print(*test_warm_up.compiles_in_warm_up_and_after({str(write_table(tmp_path, typical_card("cuda:90")))!r}, "cpu"))
"""
    during, after = map(int, python(code, TRITON_INTERPRET="0", PYTHONPATH=":".join(sys.path)).split())
    assert during >= 5
    assert after == 0


@pytest.mark.gpu
def test_no_call_near_a_row_compiles_after_warm_up_on_a_gpu(tmp_path, gpu):
    assert compiles_in_warm_up_and_after(write_table(tmp_path, hardware_of(gpu)), gpu)[1] == 0


def test_the_interpreter_has_nothing_to_compile(device):
    if device.type != "cpu":
        pytest.skip("needs the interpreter")
    assert tk.warm_up() == 0
