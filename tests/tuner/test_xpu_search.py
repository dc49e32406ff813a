"""Intel's spaces, GRF modes, and how screening guides a search."""

import dataclasses
import itertools
import runpy

import pytest
import torch
import triton

from tests.support import SETUP, TILED_KERNELS, search_on, store_winner, tuner
from tests.tuner import fake_xpu
from tests.tuner.test_loop import HARDWARE as NVIDIA
from tests.tuner.test_loop import ScriptedBenchmarker, configs, search  # noqa: F401
from tuner.backends.triton_hooks import intercepted
from tuner.errors import BadInput
from tuner.search import space, warm_start
from tuner.workloads import shapes
from tuner_db import Screened, Screening, Store
from tuner_kernels import Hardware, Template, fused_gemm
from tuner_kernels.backends import intel
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import dispatch, launch_options

PVC = Hardware("xpu", "Max 1100", "pvc", 56, 128 * 1024, 64, grf_modes=("128", "256"))


def built(kernel, text, hardware=PVC, **settings):
    return space.build(TEMPLATES[kernel], shapes.parse(TEMPLATES[kernel], text), hardware, settings)


def launch_on_card(config, x):
    fake_xpu.CARD.work(100.0 / int(config["grf_mode"]) + config["num_warps"])
    return x + 1


own = Template(
    name="own",
    shape={"n": int},
    space={"num_warps": [32, 64], "grf_mode": ["small", "large"]},
    default={"num_warps": 64, "grf_mode": "small"},
    inputs=lambda shape, device: (torch.ones(shape["n"], device=device),),
    launch=launch_on_card,
    reference=lambda x: x + 1,
)


@pytest.mark.parametrize("template", [TEMPLATES[name] for name in TILED_KERNELS], ids=TILED_KERNELS)
def test_large_registers_never_meet_64_warps(template):
    legal = space.build(template, shapes.complete(template, template.example), PVC, {}).legal
    pairs = {(config["grf_mode"], config["num_warps"]) for config in legal}
    assert ("256", 64) not in pairs
    assert {("128", 64), ("256", 32)} <= pairs


def test_a_users_modes_are_translated_and_limited_and_dropped_elsewhere():
    legal = space.build(own, {"n": 1}, PVC, {}).legal
    assert [tuple(config.values()) for config in legal] == [(32, "128"), (32, "256"), (64, "128")]
    elsewhere = space.build(own, {"n": 1}, NVIDIA, {})
    assert not any("grf_mode" in config for config in (*elsewhere.legal, elsewhere.default))


@pytest.mark.parametrize("mode", ["auto", "default", "512", "huge"])
def test_modes_that_pin_nothing_or_do_not_exist_are_refused(mode):
    with pytest.raises(BadInput, match="use 128 or 256"):
        built("gemm", "64x64x64", grf_mode=[mode])


@pytest.mark.parametrize(
    ("version", "name"), [("3.3.0b1", "large"), ("3.5.1", "large"), ("3.6.0", "256"), ("3.10.0+git1", "256")]
)
def test_the_mode_is_spelled_for_the_installed_triton(version, name):
    assert launch_options.to_triton(launch_options.normalize({"grf_mode": "large"}, PVC), version) == {"grf_mode": name}


@pytest.mark.parametrize(
    ("device_id", "arch", "version", "most"),
    [
        (0x0BD5, None, "3.8.0", "256"),
        (0xE20B, None, "3.8.0", "256"),
        (1, "cri", "3.7.1", "256"),
        (1, "cri", "3.7.2", "512"),
    ],
)
def test_512_registers_only_where_they_exist(monkeypatch, device_id, arch, version, most):
    fake_xpu.Card(device_id=device_id, arch=arch).install(monkeypatch)
    monkeypatch.setattr(triton, "__version__", version)
    assert built("gemm", "64x64x64", intel.describe(0)).knobs["grf_mode"][-1] == most


def test_intels_own_configs_are_tried_first():
    def picked(configs, *names):
        return {tuple(config[name] for name in names) for config in configs.picks}

    gemm = built("gemm", "b=4,m=4096,n=4096,k=4096")
    assert picked(gemm, "BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "grf_mode") >= {
        *(
            (*tile, 32, "256")
            for tile in [(256, 256, 32), (256, 128, 32), (64, 128, 32), (8, 512, 64), (128, 1024, 16)]
        ),
        *[(256, 128, 32, 64, "128"), (8, 512, 64, 64, "128"), (8, 128, 64, 4, "256")],
    }
    assert (gemm.default["BLOCK_N"], gemm.default["LOADS"]) == (256, "descriptors")
    theirs = set(itertools.product((128, 256), (32, 64), (2, 3, 4), (8, 16, 32)))
    assert picked(built("attn", "1x16x1024x128"), "BLOCK_M", "BLOCK_N", "num_stages", "num_warps") >= theirs


def test_stages_cost_no_shared_memory():
    small = dataclasses.replace(PVC, shared_bytes=1024)
    assert built("gemm", "64x64x64", small).legal == built("gemm", "64x64x64").legal


def test_grf_mode_reaches_only_intels_launches(device, monkeypatch):
    def launched():
        seen = []
        with intercepted(lambda kernel, kwargs, run: seen.append(kwargs)):
            fused_gemm(*[torch.ones(16, 16, device=device)] * 2, config={"grf_mode": "large", "num_warps": 4})
        return seen[0].get("grf_mode")

    monkeypatch.setattr(dispatch, "hardware_of", lambda _: NVIDIA)
    assert launched() is None
    monkeypatch.setattr(dispatch, "hardware_of", lambda _: PVC)
    assert launched() == "256"


def test_a_config_that_outgrows_shared_memory_gives_way_to_one_that_fits(device, monkeypatch):
    tried = []

    def launch(kernel, kwargs, run):
        tried.append(kwargs["BLOCK_N"])
        if kwargs["BLOCK_N"] == 512:
            raise triton.OutOfResources(135168, 131072, "shared memory")

    monkeypatch.setattr(dispatch, "hardware_of", lambda _: PVC)
    with intercepted(launch):
        fused_gemm(*[torch.ones(size, device=device).half() for size in ((16, 64), (64, 32768))])
    assert (tried[0], tried[-1]) == (512, 128)


@pytest.mark.service
def test_a_new_driver_asks_for_verification_and_rows_name_their_grf_size(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)

    def search_under(driver, *sizes):
        monkeypatch.setenv("SCRIPTED_DRIVER", driver)
        return search_on(fake_xpu.ScriptedXpu(1), f"{__file__}:own", sizes)

    monkeypatch.setattr("tuner.benchmark.local.max_workers", lambda reserved_cores: 0)
    search_under("1.6.1", "n=1", "n=2")
    (result,) = search_under("1.6.2", "n=1")

    assert "driver 1.6.1 to 1.6.2" in caplog.text
    assert result.measured == 3
    assert "n=2 on Scripted Intel GPU: it is stale; search it again" in tuner("export", "--out", "t.py").stderr
    (row,) = runpy.run_path("t.py")["ROWS"]
    assert (row["config"].num_warps, (row["config"].kwargs | row["host"])["grf_mode"]) == (32, "256")


def test_the_size_that_the_driver_chose_is_pinned_inside_the_dict(tmp_path):
    store_winner(tmp_path / "t.db", {}, {"B": 1}, kernel_metadata={"options": {"grf_mode": "256"}})
    tuner("export", "--db", tmp_path / "t.db", "--out", tmp_path / "t.py")
    assert "triton.Config({'B': 1, 'grf_mode': '256'}, num_warps=4" in (tmp_path / "t.py").read_text()


KNOBS = {"A": [*range(1, 9)], "B": [1, 2, 3], "STYLE": ["x", "y"]}


def warm_start_from(tmp_path, compiler, styles):
    """Of a screening in which A of 7 and 8 is spill-free and A of 3 spills heavily."""
    screening = Screening("gemm", SETUP.template, "xpu:pvc", compiler, {})
    with Store(str(tmp_path / "t.db"), create=True) as store:
        for config in configs(KNOBS, {"STYLE": styles}).legal:
            spills = {3: 5000, 7: 0, 8: 0}.get(config["A"], 64)
            store.record_screened(screening, Screened(config, {"spills": spills}, ""))
        return warm_start.gather(SETUP, {}, configs(KNOBS), [], store.screenings("gemm", "xpu:pvc"))


def test_the_same_compilers_heavy_spillers_go_last(search, tmp_path):  # noqa: F811
    search(KNOBS, benchmarker := ScriptedBenchmarker(), warm_start=warm_start_from(tmp_path, SETUP.triton, ["x", "y"]))
    tried = [config["A"] for config in benchmarker.tried]
    assert set(tried[1:13]) == {7, 8}
    assert tried[-6:] == [3] * 6


def test_another_compilers_spills_are_only_a_hint(search, tmp_path):  # noqa: F811
    study = search(
        KNOBS,
        benchmarker := ScriptedBenchmarker(),
        warm_start=warm_start_from(tmp_path, "triton-xpu 3.3", ["x"]),
        trials=40,
    )
    assert {(config["A"], config["STYLE"]) for config in benchmarker.tried[1:13]} == set(
        itertools.product((7, 8), "xy")
    )
    assert study.best.config["A"] == 3
