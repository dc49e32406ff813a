import pytest
import torch
import triton

from tests.support import python, store_winner, tuner
from tuner.backends.triton_hooks import intercepted
from tuner.workloads import shapes
from tuner_kernels import flash_attn_func, fused_gemm, use_table
from tuner_kernels.backends import hardware_of
from tuner_kernels.registry import TEMPLATES


@pytest.fixture
def pin(tmp_path, device):
    """Exports a table that changes one knob of a shape's default."""

    def export(name, kernel, text, change, model=None, drop=None):
        template, hardware, db = TEMPLATES[kernel], hardware_of(device), tmp_path / f"{name}.db"
        shape = shapes.parse(template, text)
        config = template.default_for(shape, hardware) | change
        shape.pop(drop, None)
        facts = {"host": list(template.host_knobs)}
        store_winner(db, shape, config, kernel_metadata=facts, kernel=kernel, device=model or hardware.name)
        assert tuner("export", "--db", db, "--out", tmp_path / name, "--device", "none").exit_code == 0
        return tmp_path / name

    return export


def launched(call):
    seen = []
    with intercepted(lambda kernel, kwargs, run: seen.append(kwargs)):
        call()
    return seen[0]


def gemm_knobs(device, m=64, **options):
    a, b = (torch.randn(rows, 64, device=device).bfloat16() for rows in (m, 64))
    return launched(lambda: fused_gemm(a, b.T, **options))


@pytest.mark.parametrize("name", ["table.py", "table.json"])
def test_ops_launch_the_pinned_config_for_its_shape_and_those_near(pin, device, name):
    use_table(pin(name, "gemm", "64x64x64", {"GROUP_M": 3}))
    assert gemm_knobs(device)["GROUP_M"] == 3
    assert gemm_knobs(device, m=48)["GROUP_M"] == 3
    assert gemm_knobs(device, m=8)["GROUP_M"] != 3
    assert gemm_knobs(device, act="relu")["GROUP_M"] != 3


def test_attention_key_matches_the_searched_one(pin, device):
    use_table(pin("t.py", "attn", "h=2,hkv=1,s=40,d=16,causal=1,window=9,softcap=30", {"BLOCK_N": 16}))
    q, k = (torch.randn(1, 40, heads, 16, device=device).bfloat16() for heads in (2, 1))
    assert launched(lambda: flash_attn_func(q, k, k, causal=True, window_size=(8, 0), softcap=30))["BLOCK_N"] == 16


def test_another_models_rows_are_not_used(pin, device):
    use_table(pin("t.py", "gemm", "64x64x64", {"GROUP_M": 3}, model="Some other card"))
    assert gemm_knobs(device)["GROUP_M"] != 3


def test_row_from_before_a_key_was_added(pin, device):
    use_table(pin("t.py", "gemm", "64x64x64", {"GROUP_M": 3}, drop="act"))
    assert gemm_knobs(device)["GROUP_M"] == 3


def test_precedence(pin, device, monkeypatch):
    first, second, used = (pin(f"t{n}.py", "gemm", "64x64x64", {"GROUP_M": n}) for n in (3, 5, 7))
    monkeypatch.setenv("TUNER_TABLES", f"{first}:{second}")
    assert gemm_knobs(device)["GROUP_M"] == 3
    use_table(used)
    assert gemm_knobs(device)["GROUP_M"] == 7
    assert gemm_knobs(device, config=triton.Config({"GROUP_M": 9}))["GROUP_M"] == 9


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("t.json", '{"format": 99, "rows": []}', "upgrade"),
        ("t.json", "[1, 2", "not a table"),
        ("t.json", "[]", "not a table"),
        ("t.py", "x = 1", "not a table"),
        ("t.py", "FORMAT = 1\nROWS = [print('ran')]", "not a literal"),
    ],
)
def test_bad_tables_are_refused(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=words):
        use_table(tmp_path / name)


def test_cpu_tensors_without_the_interpreter_say_what_to_do():
    code = "import torch, tuner_kernels\ntry: tuner_kernels.fused_gemm(torch.ones(2, 2), torch.ones(2, 2))\n"
    assert "TRITON_INTERPRET=1" in python(code + "except ValueError as error: print(error)", TRITON_INTERPRET="0")


def test_ops_trace_whole(device):
    def model(x, w):
        y = fused_gemm(x, w, act="silu", config={"GROUP_M": 2}).view(1, -1, 2, 16)
        return flash_attn_func(y, y, y, causal=True)

    x, w = torch.randn(24, 32, device=device).half(), torch.randn(32, 32, device=device).half()
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x, w), model(x, w))
