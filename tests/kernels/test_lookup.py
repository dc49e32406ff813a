"""Which config a shape gets, and what the runtime says of it."""

import collections
import dataclasses
import json
import os

import pytest
import torch
import triton
import triton.language as tl

from tests.kernels.test_templates import CALLS, example
from tests.support import TILED_KERNELS, python, tuner, tuner_json
from tuner.backends import typical_card
from tuner.backends.triton_hooks import intercepted
from tuner.workloads import shapes
from tuner_kernels import flash_attn_func, flash_attn_varlen_func, fused_gemm, pinned, stats, use_table
from tuner_kernels.backends import hardware_of
from tuner_kernels.fingerprint import digest
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import lookup, miss_log, tracing
from tuner_kernels.runtime import table as tables
from tuner_kernels.runtime.pinned import _device_of
from tuner_kernels.version import template_version

H20 = dataclasses.replace(typical_card("cuda:90"), name="NVIDIA H20")
GEMM, ATTN = TEMPLATES["gemm"], TEMPLATES["attn"]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def nothing_shipped(tmp_path, monkeypatch):
    """On an H100 the shipped rows would serve."""
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped")


def write(path, kernel, device, rows, **setup):
    """Each row is a shape, a config and its other fields."""
    key = {"kernel": kernel, "device": device}
    setup = {"template": "", "triton": triton.__version__, "driver": "", "defaults": {}, "same_as": {}} | setup
    rows = [key | {"shape": shape, "config": config, "host": {}, "us": 1} | more for shape, config, more in rows]
    path.write_text(json.dumps({"format": 1, "setups": [key | setup], "rows": rows}))
    return path


@pytest.fixture
def table(tmp_path):
    def make(rows, kernel=GEMM, name="t.json", fields=None, **setup):
        entries = [(shapes.parse(kernel, text), config, fields or {}) for text, config in rows.items()]
        setup.setdefault("template", template_version(kernel, "cuda"))
        return write(tmp_path / name, kernel.name, H20.name, entries, **setup)

    return make


def marked(*sizes):
    """GEMM rows that can be told apart by GROUP_M, which is 8 by default."""
    return {f"{m}x4096x4096": {"GROUP_M": 100 + m} for m in sizes}


def served(text, hardware=H20, template=GEMM, knob="GROUP_M"):
    return tracing.config_for(template, shapes.parse(template, text), hardware)[knob]


def logged(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("m", "row"), [(16, 16), (20, 16), (24, 64), (32, 64), (63, 64), (256, 64), (4, 16)])
def test_the_nearest_row_serves_and_a_smaller_one_counts_as_further(table, m, row):
    use_table(table(marked(16, 64)))
    assert served(f"{m}x4096x4096") == 100 + row
    assert stats() == {"exact": int(m == row), "near": int(m != row), "default": 0}


def test_a_table_for_decoding_does_not_capture_prefill(table, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_MISSES", str(log := tmp_path / "misses.jsonl"))
    use_table(table(marked(*range(1, 9))))
    assert [served(text) for text in ("2048x4096x4096", "33x4096x4096", "32x16384x16384", "8x8x8,bias=1")] == [8] * 4
    assert [line["served"] for line in logged(log)] == ["out of range"] * 3 + ["no row"]


@pytest.mark.parametrize("change", ["dtype=fp16", "d=72", "dv=32", "causal=1", "window=512", "softcap=30"])
def test_a_row_is_never_lent_across_dtype_head_size_or_mask(table, change):
    use_table(table({"h=8,s=1024,d=64": {"BLOCK_N": 16}}, ATTN))
    assert served("b=2,h=4,s=1500,d=64", template=ATTN, knob="BLOCK_N") == 16
    text = f"h=8,s=1024,{change}" + ",d=64" * (not change.startswith("d="))
    assert served(text, template=ATTN, knob="BLOCK_N") != 16


def test_a_row_that_is_illegal_here_gives_way_to_the_next(table):
    rows = {"64x4096x4096": {"LOADS": "tma", "GROUP_M": 1}, "128x4096x4096": {"LOADS": "pointers", "GROUP_M": 2}}
    with pytest.warns(UserWarning, match="BLOCK_M is 'huge'"):
        use_table(table(rows | {"64x4096x4095": {"BLOCK_M": "huge"}}))
    assert [served(f"64x4096x{k}") for k in (4096, 4095)] == [1, 2]


WIDE = {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 64, "num_stages": 4, "num_warps": 8, "GROUP_M": 1}


@pytest.mark.parametrize(
    ("template", "row", "config", "like", "smaller"),
    [
        (GEMM, "1024x4096x4096", WIDE, "1000x4096x4096", "1024x1024x4096"),
        (TEMPLATES["attn-decode"], "16x8x4096x128", {"SPLITS": 1}, "15x8x4096x128", "4x8x4096x128"),
    ],
)
def test_a_row_is_not_lent_where_it_would_idle_most_cores(
    table, tmp_path, monkeypatch, template, row, config, like, smaller
):
    monkeypatch.setenv("TUNER_MISSES", str(log := tmp_path / "misses.jsonl"))
    use_table(table({row: config}, template))
    knob = [*config][-1]
    assert [served(text, template=template, knob=knob) for text in (row, like, smaller)] == [1, 1, 8]
    assert [line["served"] for line in logged(log)] == ["near", "unsuited"]


def test_a_winner_that_the_cost_model_misjudges_is_still_lent(table):
    use_table(table({"1024x1024x4096": WIDE}))
    assert served("1000x1024x4096") == 1


def test_a_row_that_failed_on_other_shapes_serves_only_its_own(table):
    use_table(table(marked(64), fields={"near": []}))
    assert [served(f"{m}x4096x4096") for m in (64, 65)] == [164, 8]


def test_a_variant_of_a_device_warns_once_and_can_be_aliased(table, monkeypatch):
    variant, h200 = (dataclasses.replace(H20, name=name) for name in ("NVIDIA H20-3e", "NVIDIA H200"))
    use_table(path := table(marked(64)))
    with pytest.warns(
        UserWarning, match='is for NVIDIA H20, and this device is NVIDIA H20-3e.*="NVIDIA H20-3e='
    ) as said:
        assert [served("64x4096x4096", card) for card in (variant, variant, h200)] == [8] * 3
        served("h=8,s=64,d=64", variant, ATTN, "BLOCK_M")
    assert len(said) == 1
    use_table(path, aliases={variant.name: H20.name})
    assert served("64x4096x4096", variant) == 164
    monkeypatch.setenv("TUNER_ALIASES", "Other=Card; NVIDIA H200 = NVIDIA H20")
    assert served("64x4096x4096", h200) == 164


@pytest.mark.parametrize("version", ["triton", "template"])
def test_another_version_warns_once_and_says_what_to_run(table, version):
    use_table(path := table(marked(64), **{version: "0.1"}))
    with pytest.warns(UserWarning, match=f"{version} 0.1, not .*tuner verify {path}") as said:
        assert [served(f"{m}x4096x4096") for m in (64, 65)] == [164, 164]
    assert len(said) == 1


def test_a_table_of_another_version_is_quiet_once_all_its_rows_are_overridden(table):
    use_table(table(marked(16, 64), name="old.json", triton="0.1"))
    use_table(table({f"{m}x4096x4096": {"GROUP_M": 3} for m in (16, 64)}, name="whole.json"))
    assert served("64x4096x4096") == 3
    use_table(table(marked(64), name="whole.json"))
    with pytest.warns(UserWarning, match="old.json was measured with triton 0.1"):
        assert served("16x4096x4096") == 116


@pytest.mark.parametrize("version", ["triton", "template"])
def test_shipped_rows_of_another_version_serve_where_they_are_legal_with_no_warning(table, tmp_path, version):
    (tmp_path / "shipped").mkdir()
    rows = marked(64) | {"4096x4096x4096": {"GROUP_M": 1, "A_KNOB_THAT_IS_GONE": 1}}
    table(rows, name="shipped/h20.json", **{version: "0.1"})
    assert [served(f"{m}x4096x4096") for m in (64, 65, 4096)] == [164, 164, 8]


def test_shipped_tables_lie_under_the_users_and_keep_quiet_on_other_devices(table, tmp_path):
    (tmp_path / "shipped").mkdir()
    table(marked(16, 64), name="shipped/h20.json")
    assert served("64x4096x4096", dataclasses.replace(H20, name="Other")) == 8
    use_table(table({"64x4096x4096": {"GROUP_M": 3}}))
    assert [served(f"{m}x4096x4096") for m in (16, 64)] == [116, 3]


def test_with_no_table_the_default_fits_a_small_card(tmp_path):
    code = """
from tuner.workloads import shapes
from triton.backends.compiler import GPUTarget
from tuner.benchmark.compile_worker import CompileWorker
from tuner.backends import typical_card
from tuner_kernels.runtime import tracing
from tuner_kernels.registry import TEMPLATES

card = typical_card("cuda:86")
for name, text in (("gemm", "4096x4096x4096"), ("attn", "4x32x4096x128")):
    compiler, shape = CompileWorker(name), shapes.parse(TEMPLATES[name], text)
    compiler.prepare(GPUTarget("cuda", 86, 32), shape)
    config = tracing.config_for(TEMPLATES[name], shape, card)
    print(card.shared_bytes, compiler.compile(config, card.shared_bytes).status)
"""
    assert python(code, TRITON_INTERPRET="0").split() == ["101376", "ok"] * 2


def test_keys_that_never_match_show_in_the_counts_and_the_log(table, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_MISSES", str(log := tmp_path / "misses.jsonl"))
    use_table(table(marked(64)))
    for _ in range(100):
        served("65x4096x4096")
    assert sum(line["count"] for line in logged(log)) == 64, "a killed process has logged over half"
    assert stats() == {"exact": 0, "near": 100, "default": 0}
    assert sum(line["count"] for line in logged(log)) == 100
    assert all(line["shape"] == shapes.parse(GEMM, "65x4096x4096") for line in logged(log))


def test_stats_by_kernel_show_which_rows_are_hit(table):
    use_table(table(marked(64, 1024)))
    for m in (64, 1024, 1000, 1000, 1):
        served(f"{m}x4096x4096")
    (kernel, counts), *others = stats(by="kernel").items()
    rows = [(row["shape"]["m"], row["exact"], row["near"]) for row in counts.pop("rows")]
    assert (kernel, counts, others) == ("gemm", stats(), [])
    assert (rows, counts) == ([(1024, 1, 2), (64, 1, 0)], {"exact": 2, "near": 2, "default": 1})
    with pytest.raises(ValueError, match="by is 'row'"):
        stats(by="row")


def test_lengths_that_one_row_would_serve_are_logged_as_one_shape(table, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_MISSES", str(log := tmp_path / "misses.jsonl"))
    for m in range(200, 600):
        served(f"{m}x4096x4096")
    served("200x4000x4096")
    stats()
    counts = collections.Counter()
    for line in logged(log):
        counts[line["shape"]["m"], line["shape"]["n"]] += line["count"]
    assert counts == {(200, 4096): 57, (257, 4096): 256, (513, 4096): 87, (200, 4000): 1}
    assert len(logged(log)) < 30
    use_table(table(marked(200, 257, 513)))
    for m in range(200, 600):
        served(f"{m}x4096x4096")
    assert stats()["exact"] + stats()["near"] == 400


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_log_its_parents_calls_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_MISSES", str(log := tmp_path / "misses.jsonl"))
    for _ in range(3):
        served("8x8x8")
    if not (child := os.fork()):
        os._exit(stats()["default"])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == stats()["default"] == 3
    assert sum(line["count"] for line in logged(log)) == 3


@pytest.mark.parametrize("name", ["missing/log.jsonl", "full.jsonl"])
def test_a_log_that_cannot_be_written_warns_once_and_stops_nothing(tmp_path, monkeypatch, name):
    (tmp_path / "full.jsonl").write_text("x" * 11)
    monkeypatch.setattr(miss_log, "_MAX_BYTES", 10)
    monkeypatch.setenv("TUNER_MISSES", str(tmp_path / name))
    with pytest.warns(UserWarning, match="not logged") as said:
        assert [served(f"{m}x8x8") for m in (1, 2)] == [8, 8]
    assert len(said) == 1


def test_the_cache_is_bounded_and_loses_no_count(monkeypatch):
    monkeypatch.setattr(lookup, "_MAX_CACHED_CHOICES", 4)
    for m in [*range(1, 11)] * 3:
        served(f"{m}x8x8")
    assert (len(lookup.choices), stats()["default"]) == (4, 30)


@triton.jit
def scale_kernel(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, 2 * tl.load(x + i, i < n), i < n)


def pin(key=None):
    return pinned("scale", key=key or {"n": "n", "dtype": "x"}, default=triton.Config({"BLOCK": 32}))(scale_kernel)


def block_of(kernel, x, *args, **kwargs):
    seen, before = [], x.clone()
    with intercepted(lambda _, knobs, run: (seen.append(knobs.get("BLOCK")), run())):
        kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, *args, **kwargs)
    assert torch.equal(x, 2 * before)
    return seen[0]


def test_a_pinned_launch_finds_the_device_of_tensors_in_a_tuple():
    x = torch.empty(1, device="meta")
    assert _device_of(((x, x), 4), {}) == _device_of((4,), {"pair": (x, x)}) == x.device


def test_a_users_kernel_runs_pinned_and_falls_back_only_to_checked_rows(device, tmp_path):
    rows = [({"n": 100}, {"BLOCK": 64}, {"near": ["n"]}), ({"n": 1000, "dtype": "fp16"}, {"BLOCK": 128}, {})]
    use_table(write(tmp_path / "t.json", "scale", hardware_of(device).name, rows, defaults={"dtype": "fp32"}))
    kernel = pin()

    def run(n, dtype=torch.float32):
        return block_of(kernel, torch.rand(n, dtype=dtype, device=device), n=n)

    assert [run(100), run(150), run(100, torch.half), run(1000, torch.half), run(999, torch.half)] == [
        64,
        64,
        32,
        128,
        32,
    ]
    assert stats() == {"exact": 2, "near": 1, "default": 2}


def test_a_templates_launch_passes_through_and_keeps_its_version(device):
    x = torch.rand(40, device=device)
    assert (block_of(pin(), x, 40, BLOCK=16), block_of(pin(), x, 40, 16)) == (16, None)
    assert sum(stats().values()) == 0
    assert digest(pin()) == digest(scale_kernel)


def test_a_key_that_cannot_match_the_table_warns(device, tmp_path):
    use_table(write(tmp_path / "t.json", "scale", hardware_of(device).name, [({"size": 40}, {"BLOCK": 64}, {})]))
    with pytest.warns(UserWarning, match="keys scale by size, and @pinned by n"):
        assert block_of(pin(["n"]), torch.rand(40, device=device), 40) == 32
    with pytest.raises(ValueError, match="no argument size"):
        pin(["size"])


def test_the_miss_log_is_a_shape_file(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_MISSES", str(log := tmp_path / "misses.jsonl"))
    q, offsets = torch.ones(9, 2, 16, device=device), torch.tensor([0, 4, 9], device=device)
    with intercepted(lambda *_: None):
        for name, call in CALLS.items():
            call(*example(TEMPLATES[name], device)[1])
        for loose_bound in (1, 4096, 4096):
            flash_attn_varlen_func(q, q, q, offsets, offsets, loose_bound, loose_bound)
        fused_gemm(q[0], q[0].T)
        flash_attn_func(*[q[None]] * 3)
    assert stats()["default"] == 8
    assert tuner("shapes", "--shapes", log).stderr == ""
    read = tuner_json("shapes", "--shapes", log)
    assert ({row["kernel"] for row in read}, sum(row["count"] for row in read)) == (set(TILED_KERNELS), 8)
    assert all(any(line["shape"].items() <= row["shape"].items() for row in read) for line in logged(log))


def test_a_long_log_gives_its_commonest_shapes_that_can_be_tuned(tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.workloads.sources.MAX_SHAPES", 2)
    for m, count in ((0, 9), (1, 2), (2, 3), (3, 1), (1, 2)):
        miss_log.append(str(tmp_path / "log"), "gemm", {"m": m, "n": 8, "k": 8}, count, "no row")
    read = tuner_json("shapes", "--shapes", tmp_path / "log")
    assert [(row["shape"]["m"], row["count"]) for row in read] == [(1, 4), (2, 3)]


def test_a_launch_option_alone_keeps_the_pinned_knobs(device):
    assert block_of(pin(), torch.rand(40, device=device), 40, num_warps=2) == 32


def test_a_missing_table_names_its_variable(monkeypatch):
    monkeypatch.setenv("TUNER_TABLES", "nowhere.json")
    with pytest.raises(ValueError, match=r"TUNER_TABLES names .*nowhere\.json"):
        served("8x8x8")


def test_a_pinned_kernel_is_chosen_while_tracing(device, tmp_path):
    rows = [({"n": n}, {"BLOCK": n}, {}) for n in (16, 64)]
    use_table(write(tmp_path / "t.json", "scale", hardware_of(device).name, rows))
    kernel = pin(["n"])

    @torch.compile(fullgraph=True, backend="eager")
    def block(x):
        return x[0] * kernel.config_for((x, len(x)), {})["BLOCK"]

    assert [block(torch.ones(n, device=device)) for n in (16, 64, 5)] == [16, 64, 32]
