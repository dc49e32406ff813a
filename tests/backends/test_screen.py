"""Real compilers, and no GPU."""

import functools
import os
import re
import runpy
from types import SimpleNamespace

import pytest
import torch
import triton

from tests.support import DOUBLE, TILED_KERNELS, tuner, tuner_json
from tests.xpu.support import needs_intel
from tuner.backends import choose_target, triton_hooks
from tuner.backends.intel import target as intel
from tuner.backends.intel.block_loads import uses_block_loads
from tuner.benchmark.process import RestartingWorker
from tuner.screen import ScreenWorker
from tuner.workloads import shapes
from tuner_db import Screened, Screening, Store
from tuner_kernels.registry import TEMPLATES
from tuner_reports.details import of_screening


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def screen(kernel, shape, target, **knobs):
    settings = [f"--set={name}={values}" for name, values in knobs.items()]
    return tuner_json("screen", "--kernel", kernel, "--shape", shape, "--target", target, *settings)


class Screeners:
    def screen(self, name, shape, target, configs):
        return list(map(ScreenWorker(name, shape, target).screen, configs))


# Every template's example, and the shapes that reach its other kernels.
SHAPES = [(name, TEMPLATES[name].example) for name in TILED_KERNELS]
SHAPES += [("attn-varlen", TEMPLATES["attn-varlen"].example | {"mask": "tags-upper"})]
SHAPES += [("attn-decode", TEMPLATES["attn-decode"].example | {"page": 16})]
SHAPES += [("gemm", {"m": 64, "n": 64, "k": 64, "act": "swiglu", "residual": 1, "dtype": "int8", "scales": "row"})]


@pytest.fixture(scope="module")
def compile_default():
    """Compiles a shape's default with one knob varied. All share a worker, since starting one costs more than most."""
    worker = RestartingWorker(Screeners, {"TRITON_INTERPRET": "0"})

    def run(name, example, target, knob, values):
        template, target = TEMPLATES[name], choose_target(target)
        shape = shapes.complete(template, example)
        default = template.default_for(shape, target.hardware)
        configs = [default | {knob: value} for value in values]
        outcomes = worker.call(lambda screeners: screeners.screen(name, shape, target, configs))
        assert [outcome.message for outcome in outcomes] == [""] * len(values)
        return [outcome.kernel_metadata for outcome in outcomes]

    yield run
    worker.close()


@pytest.mark.service
@needs_intel
@pytest.mark.parametrize("target", ["xpu:pvc", "xpu:bmg"])
@pytest.mark.parametrize(("name", "example"), SHAPES)
def test_every_template_builds_natively_in_both_grf_modes_and_uses_dpas(compile_default, name, example, target):
    found = compile_default(name, example, target, "grf_mode", ["128", "256"])
    assert [(metadata["regs"], metadata["matrix_unit"]) for metadata in found] == [(128, True), (256, True)]


@pytest.mark.service
@pytest.mark.parametrize(("target", "more"), [("cuda:90", ["tma"]), ("hip:gfx942", [])])
@pytest.mark.parametrize(("name", "example"), SHAPES[:-1])
def test_every_template_builds_for_other_vendors_in_every_load_style(compile_default, name, example, target, more):
    found = compile_default(name, example, target, "LOADS", ["pointers", "descriptors", *more])
    assert all(metadata["matrix_unit"] and metadata["regs"] and metadata["block_loads"] is None for metadata in found)


@pytest.mark.service
@needs_intel
def test_a_large_tile_spills_at_128_and_less_at_256():
    knobs = {"BLOCK_M": 256, "BLOCK_N": 128, "BLOCK_K": 32, "num_stages": 2, "num_warps": 16, "GROUP_M": 4}
    rows = screen("gemm", "4096x4096x4096", "xpu:pvc", LOADS="pointers", **knobs)
    spills = {row["config"]["grf_mode"]: row["spills"] for row in rows}
    assert spills["128"] > 2 * spills["256"]


@needs_intel
def test_a_users_file_is_screened_and_stored_as_facts_and_not_as_times():
    (row,) = screen(DOUBLE, "n=1024", "xpu:b70", BLOCK=64, num_warps=2)
    assert row == {
        "config": {"BLOCK": 64, "num_warps": 2},
        "shared": 0,
        "regs": 128,
        "spills": 0,
        "matrix_unit": False,
        "block_loads": False,
        "error": None,
    }
    with Store("tuner.db") as store:
        # A search on the card asks by architecture.
        ((screening, (stored,)),) = store.screenings("double", "xpu:bmg")
        assert store.studies() == []
    assert re.search("ocloc .*bmg-g31", screening.compiler)
    assert stored.kernel_metadata["regs"] == 128


@pytest.mark.service
@needs_intel
def test_stored_rows_are_served_unless_they_lack_a_figure():
    again = functools.partial(screen, DOUBLE, "n=1024", "xpu:pvc", BLOCK=64, num_warps=2)
    (row,) = again()
    released = {"shared": 1, "regs": 2, "spills": 3, "matrix_unit": False}
    for metadata, expected in ((released | {"block_loads": True},) * 2, (released, {})):
        with Store("tuner.db") as store:
            ((screening, _),) = store.screenings()
            store.record_screened(screening, Screened(row["config"], metadata, ""))
        assert again() == [row | expected]


@pytest.mark.service
@needs_intel
def test_the_offline_compiler_is_kept_after_an_error_and_replaced_after_a_crash(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    compiler = intel._OfflineCompiler(intel.toolchain_folder() / "venv/bin/python")

    def error_of(name, code):
        (file := tmp_path / f"{name}.py").write_text(f"import os\n{code}")
        return compiler.compile({"target": {}, "packages": {}, "module": name, "file": str(file), "kernel": "k"})[
            "error"
        ]

    first, second = (error_of(name, "raise ValueError(os.getpid())").split()[-1] for name in "ab")
    assert first == second
    assert (
        error_of("c", "os.write(1, b'last words: '); os._exit(3)") == "last words: the compiler crashed with status 3"
    )
    assert int(error_of("d", "raise ValueError(os.getpid())").split()[-1]) != int(first)


def test_the_dashboard_counts_block_loads_only_where_they_were_checked():
    metadata = [{}, {"block_loads": None}, {"block_loads": True}, {"block_loads": False}]
    rows = [Screened({"B": 1}, {"shared": 0, "spills": 0} | each, "") for each in metadata]
    assert of_screening(Screening("gemm", "abc", "xpu:pvc", "ocloc", {}), rows)["block_loads"] == [True, False]


# As Intel's Triton spells them: TritonGENToLLVMPass.cpp in 3.6.0, 3.7.2 and main, and its tests in test/TritonGEN.
DPAS = "@_Z45__spirv_SubgroupMatrixMultiplyAccumulateINTELiDv8_sDv8_iDv8_fi"
BASE = "ptr addrspace(1) %0"
LOADS = {
    "spirv": f"""call spir_func void @_Z32__spirv_Subgroup2DBlockLoadINTELiiiiPU3AS1viiiDv2_iPv({BASE}, ptr %X.to)
  %X = load <8 x i16>, ptr %X.to""",
    "intrinsic": "%X = call <8 x i16> @llvm.genx.GenISA.LSC2DBlockRead.v8i16(i64 %1, i32 63)",
    "pointers": "%X = load <8 x i16>, ptr addrspace(1) %0",
    "predicated": f"%X = call <8 x i16> @llvm.genx.GenISA.PredicatedLoad.v8i16.p1v8i16.v8i16({BASE}, i1 %2)",
    "prefetched": f"""call spir_func void @_Z36__spirv_Subgroup2DBlockPrefetchINTELiiiiPU3AS1viiiDv2_i({BASE})
  %X = load <8 x i16>, ptr addrspace(1) %0""",
    "staged": """%X.from = load <8 x i16>, ptr addrspace(1) %0
  store <8 x i16> %X.from, ptr addrspace(3) %3
  %X = load <8 x i16>, ptr addrspace(3) %3""",
    "carried": """%X = phi <8 x i16> [ %X.next, %loop ], [ zeroinitializer, %4 ]
  %X.next = load <8 x i16>, ptr addrspace(1) %0""",
    "none": "",
}


@pytest.mark.parametrize(
    ("before", "a", "b", "expected"),
    [
        ("none", "spirv", "intrinsic", True),
        ("pointers", "none", "spirv", True),
        ("spirv", "none", "none", False),
        *(("none", "spirv", b, False) for b in ("pointers", "predicated", "prefetched", "staged", "carried")),
    ],
)
def test_block_loads_are_those_of_the_operands_that_the_loop_loads(before, a, b, expected):
    llir = f"""define spir_kernel void @kernel(ptr addrspace(1) %0, i64 %1, i1 %2, ptr addrspace(3) %3) {{
  {LOADS[before].replace("%X", "%a")}
  br label %loop

loop:                ; preds = %loop, %4
  %page = load i32, ptr addrspace(1) %0
  {LOADS[a].replace("%X", "%a")}
  {LOADS[b].replace("%X", "%b")}
  %c = call spir_func <8 x float> {DPAS}(i32 16, <8 x i16> %a, <8 x i32> %b, <8 x float> zeroinitializer, i32 12288)
  br i1 %2, label %loop, label %end

end:                 ; preds = %loop
  ret void
}}"""
    assert uses_block_loads(llir) is expected


@pytest.mark.service
def test_a_config_that_does_not_build_is_listed_with_its_reason():
    args = (
        "screen",
        "--kernel",
        DOUBLE,
        "--shape",
        "64",
        "--target",
        "cuda:90",
        "--set",
        "BLOCK=64,65",
        "--set",
        "num_warps=4",
    )
    _, good, bad = tuner(*args).stdout.splitlines()
    assert good.split()[-3:] == ["no", "-", "BLOCK=64,num_warps=4"]
    assert "power of 2" in bad


@needs_intel
def test_an_installed_intel_triton_is_preferred(monkeypatch):
    """Its SPIR-V is scripted here, by way of the offline toolchain."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    kernel = SimpleNamespace(fn=runpy.run_path(DOUBLE.split(":")[0], run_name="tests")["double_kernel"].fn)
    launch = functools.partial(print, kernel, *[torch.empty(64)] * 2, 64, BLOCK=64, grf_mode="256")
    compiled = intel.IntelTarget("pvc").compile(kernel, launch)
    compiled.metadata.shared = 96
    monkeypatch.setitem(intel.backends, "intel", None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(triton.runtime.driver, "_active", None)

    target = intel.IntelTarget("pvc")
    target.open()

    assert isinstance(triton.runtime.driver.active, triton_hooks._Driver)
    assert os.environ["TRITON_INTEL_DEVICE_ARCH"] == "pvc"
    assert target.build(kernel, functools.partial(lambda warmup: compiled)) == intel.Usage(96, 256, 0, False, False)


@pytest.mark.parametrize(
    ("target", "words"), [("xpu:pvx", "did you mean xpu:pvc"), ("xpu:pvc", "scripts/xpu-toolchain")]
)
def test_bad_targets_say_what_to_do(monkeypatch, tmp_path, target, words):
    monkeypatch.setenv("TUNER_XPU_TOOLCHAIN", str(tmp_path))
    monkeypatch.delitem(intel.backends, "intel", raising=False)
    result = tuner("screen", "--kernel", "gemm", "--shape", "8x8x8", "--target", target)
    assert (result.exit_code, words in result.stderr) == (2, True)
