import json
import types

import pytest
import torch

from tests.support import ROOT, search_on, tuner
from tests.tuner import fake_xpu
from tuner import bench
from tuner.benchmark import timing
from tuner.benchmark.interface import PeakRates
from tuner.benchmark.local import LocalSession
from tuner.cli import display
from tuner.search import rebenchmark
from tuner_kernels import Template


def working(us):
    return lambda: fake_xpu.CARD.work(us)


def missing():
    raise RuntimeError("no such backend")


def launch(config, x):
    fake_xpu.CARD.work(x.numel() * config["COST"])
    return x + 1


compared = Template(
    name="compared",
    shape={"n": int},
    space={"COST": [1, 2]},
    default={"COST": 2},
    inputs=lambda shape, device: (torch.ones(shape["n"], device=device),),
    launch=launch,
    reference=lambda x: x + 1,
    flops=lambda shape: 1e6 * shape["n"] ** 2,
    bytes=lambda shape: 1e5 * shape["n"],
    peers=lambda x: {
        "Peer/slow": working(90),
        "Peer/fast": working(20),
        "Rare": missing if len(x) > 10 else working(5),
    },
)


def test_winners_are_compared_with_each_peer_at_its_best(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setenv("SCRIPTED_DRIVER", "1")
    monkeypatch.setattr("tuner.benchmark.local.max_workers", lambda reserved_cores: 0)
    monkeypatch.setattr(bench, "suites", lambda: {"own": (f"{ROOT}/tests/tuner/test_bench.py:compared", ["10", "40"])})
    monkeypatch.setattr(LocalSession, "measure_peak_rates", lambda _: PeakRates(tflops=80, gb_per_s=400))

    found = bench.run("own", fake_xpu.ScriptedXpu(0), lambda label: lambda *_: None, db=str(tmp_path / "t.db"))

    small, large = found["results"]
    assert (small["us"], small["bound"], small["share_of_ceiling"]) == (10, "memory", 0.25)
    assert (large["tflops"], large["bound"], large["share_of_ceiling"]) == (40, "compute", 0.5)
    assert small["peers"] == {"Peer": {"us": 20, "ratio": 2}, "Rare": {"us": 5, "ratio": 0.5}}
    assert found["geomean"] == {"Peer": pytest.approx(1)}
    assert found["partial_geomean"] == {"Rare": {"ratio": pytest.approx(0.5), "shapes": 1}}
    assert "Rare did not run on compared n=40: RuntimeError: no such backend" in caplog.text
    summary = tuner("report", "--db", tmp_path / "t.db", "--format", "csv").stdout.splitlines()
    assert summary[2].startswith("compared,n=40,Scripted Intel GPU,,80.0,40.0,40.0,40.0,2.0,Peer,20.0,40.0,0.5,")
    display.print_suite(found)
    lines = capsys.readouterr().out.splitlines()
    assert lines[3].split() == ["n=40", "40.0", "40", "TFLOP/s", "50%", "0.50x", "-"]
    assert lines[5] == "Rare ran on 1 of 2 shapes. Its geomean there is 0.500x."


@pytest.mark.service
def test_a_search_for_ratios_times_the_peers_once(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRIPTED_DRIVER", "1")
    monkeypatch.setattr("tuner.benchmark.local.max_workers", lambda reserved_cores: 0)
    db, kernel, timed = str(tmp_path / "t.db"), f"{ROOT}/tests/tuner/test_bench.py:compared", []
    compare = rebenchmark.compare_with_peers
    monkeypatch.setattr(rebenchmark, "compare_with_peers", lambda *args: timed.append(compare(*args)))
    for _ in range(2):
        search_on(fake_xpu.ScriptedXpu(0), kernel, ["40"], db=db, ratios=True)
    tuner("export", "--db", db, "--out", tmp_path / "t.json", "--device", "none")
    assert (len(timed), json.loads((tmp_path / "t.json").read_text())["rows"][0]["ratio"]) == (1, 0.5)


@pytest.mark.parametrize(("name", "words"), [("atn", "did you mean attn"), ("attn", "needs a GPU")])
def test_bad_requests(name, words):
    result = tuner("bench", "--suite", name, "--device", "cpu")
    assert (result.exit_code, words in result.stderr) == (2, True)


def test_each_dtypes_peak_is_timed_under_its_own_precision(monkeypatch):
    monkeypatch.setattr(timing, "_PEAK_MATMUL_SIZE", 32)
    monkeypatch.setattr(timing, "_PEAK_COPY_BYTES", 64)

    def time(call, runs, _):
        is_fp32 = call().dtype == torch.float32
        return [1 if not is_fp32 else 2 if torch.get_float32_matmul_precision() == "high" else 4] * runs

    rates = timing.measure_peak_rates(types.SimpleNamespace(torch_device="cpu", time=time))
    assert (rates.tflops / rates.tflops_tf32, rates.tflops / rates.tflops_fp32) == (2, 4 * 2**3)
    assert torch.get_float32_matmul_precision() == "highest"
