"""Real compilers, and no GPU."""

import functools
import os
import runpy
from types import SimpleNamespace

import pytest
import torch
import triton

from tests.support import DOUBLE, tuner, tuner_json
from tuner import shapes
from tuner.measure import launches
from tuner.measure.station import Station
from tuner.screen import intel
from tuner.screen.job import choose_target
from tuner.screen.screener import Screener
from tuner_db import Store
from tuner_kernels.registry import TEMPLATES

# CI must run these, so there a missing toolchain fails them.
needs_intel = pytest.mark.skipif(
    not (os.environ.get("CI") or (intel.toolchain_folder() / "ocloc").exists()), reason="run scripts/xpu-toolchain"
)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def screen(kernel, shape, target, **knobs):
    settings = [f"--set={name}={values}" for name, values in knobs.items()]
    return tuner_json("screen", "--kernel", kernel, "--shape", shape, "--target", target, *settings)


class Screeners:
    def __init__(self, report):
        self.report = report

    def screen(self, name, shape, target, configs):
        return list(map(Screener(name, shape, target, self.report).screen, configs))


# Every template's example, and the shapes that reach its other kernels.
SHAPES = [(name, template.example) for name, template in TEMPLATES.items()]
SHAPES += [("attn-varlen", TEMPLATES["attn-varlen"].example | {"mask": "tags-upper"})]
SHAPES += [("attn-decode", TEMPLATES["attn-decode"].example | {"page": 16})]
SHAPES += [("gemm", {"m": 64, "n": 64, "k": 64, "act": "swiglu", "residual": 1, "dtype": "int8", "scales": "row"})]


@pytest.fixture(scope="module")
def compile_default():
    """Compiles a shape's default with one knob varied. All share a worker, since starting one costs more than most."""
    station = Station(Screeners, {"TRITON_INTERPRET": "0"})

    def run(name, example, target, knob, values):
        template, target = TEMPLATES[name], choose_target(target)
        shape = shapes.complete(template, example)
        default = template.default_for(shape, target.hardware)
        configs = [default | {knob: value} for value in values]
        outcomes = station.ask("screen", name, shape, target, configs, timeout_s=600)
        assert [outcome.message for outcome in outcomes] == [""] * len(values)
        return [outcome.facts for outcome in outcomes]

    yield run
    station.close()


@pytest.mark.service
@needs_intel
@pytest.mark.parametrize("target", ["xpu:pvc", "xpu:bmg"])
@pytest.mark.parametrize(("name", "example"), SHAPES)
def test_every_template_builds_natively_in_both_grf_modes_and_uses_dpas(compile_default, name, example, target):
    found = compile_default(name, example, target, "grf_mode", ["128", "256"])
    assert [(facts["regs"], facts["matrix_unit"]) for facts in found] == [(128, True), (256, True)]


@pytest.mark.parametrize(("target", "more"), [("cuda:90", ["tma"]), ("hip:gfx942", [])])
@pytest.mark.parametrize(("name", "example"), SHAPES[:-1])
def test_every_template_builds_for_other_vendors_in_every_load_style(compile_default, name, example, target, more):
    found = compile_default(name, example, target, "LOADS", ["pointers", "descriptors", *more])
    assert all(facts["matrix_unit"] and facts["regs"] for facts in found)


@needs_intel
def test_a_large_tile_spills_at_128_and_less_at_256():
    knobs = {"BLOCK_M": 256, "BLOCK_N": 128, "BLOCK_K": 32, "num_stages": 2, "num_warps": 16, "GROUP_M": 4}
    rows = screen("gemm", "4096x4096x4096", "xpu:pvc", LOADS="pointers", **knobs)
    spills = {row["config"]["grf_mode"]: row["spills"] for row in rows}
    assert spills["128"] > 2 * spills["256"]


@needs_intel
def test_a_users_file_is_screened_and_stored_as_facts_and_not_as_times():
    (row,) = screen(DOUBLE, "n=1024", "xpu:bmg", BLOCK=64, num_warps=2)
    assert row == {
        "config": {"BLOCK": 64, "num_warps": 2},
        "shared": 0,
        "regs": 128,
        "spills": 0,
        "matrix_unit": False,
        "error": None,
    }
    with Store("tuner.db") as store:
        ((screening, (stored,)),) = store.screenings("double", "xpu:bmg")
        assert store.studies() == []
    assert "ocloc" in screening.compiler
    assert stored.facts["regs"] == 128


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
    assert good.endswith("no  BLOCK=64,num_warps=4")
    assert "power of 2" in bad


@needs_intel
def test_an_installed_intel_triton_is_preferred(monkeypatch):
    """Its SPIR-V is scripted here, by way of the offline toolchain."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    kernel = SimpleNamespace(fn=runpy.run_path(DOUBLE.split(":")[0], run_name="tests")["double_kernel"].fn)
    launch = functools.partial(print, kernel, *[torch.empty(64)] * 2, 64, BLOCK=64, grf_mode="256")
    spirv, flags, _ = intel.Intel("pvc")._build_offline(kernel, launch)
    compiled = SimpleNamespace(asm={"spv": spirv}, metadata=SimpleNamespace(build_flags=flags, shared=96))
    monkeypatch.setitem(intel.backends, "intel", None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(triton.runtime.driver, "_active", None)

    target = intel.Intel("pvc")
    target.open()

    assert target.hardware.descriptors
    assert isinstance(triton.runtime.driver.active, launches._Driver)
    assert os.environ["TRITON_INTEL_DEVICE_ARCH"] == "pvc"
    assert target.build(kernel, functools.partial(lambda warmup: compiled)) == intel.Usage(96, 256, 0, False)


@pytest.mark.parametrize(
    ("target", "words"), [("xpu:pvx", "did you mean xpu:pvc"), ("xpu:pvc", "scripts/xpu-toolchain")]
)
def test_bad_targets_say_what_to_do(monkeypatch, tmp_path, target, words):
    monkeypatch.setenv("TUNER_XPU_TOOLCHAIN", str(tmp_path))
    monkeypatch.delitem(intel.backends, "intel", raising=False)
    result = tuner("screen", "--kernel", "gemm", "--shape", "8x8x8", "--target", target)
    assert (result.exit_code, words in result.stderr) == (2, True)
