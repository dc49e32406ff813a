"""What happens to a table on a device: checks near each row, fewer configs, and `verify`."""

import itertools
import json
import math

import numpy as np
import pytest
import torch

from tests.support import TILED_KERNELS, search_on, store_winner, tuner, tuner_json
from tests.tuner import fake_xpu
from tuner import api
from tuner.backends import typical_card
from tuner.backends.base import DeviceInfo
from tuner.benchmark import benchmark_worker, local
from tuner.tables import select, validate
from tuner.tables.verify import VerifyOptions, verify_table
from tuner.workloads import shapes
from tuner_db import Outcome, Store
from tuner_kernels import Template
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime.table_file import read

SPEC = f"{__file__}:tiled"


def launch(config, x):
    """Fastest where TILE is a quarter of n. A tile of 16 does not mask its edge."""
    fake_xpu.CARD.work(fake_xpu.CARD.slowdown(config) * (10 + abs(math.log2(len(x) / 4 / config["TILE"]))))
    return x + (config["TILE"] != 16 or len(x) % 16 == 0) + fake_xpu.CARD.error(config)


tiled = Template(
    name="tiled",
    shape={"n": int},
    space={"TILE": [16, 64, 256]},
    default={"TILE": 64},
    inputs=lambda shape, device: (torch.rand(shape["n"], device=device),),
    launch=launch,
    reference=lambda x: x + 1,
)


one_block = Template(
    name="one-block",
    shape={"m": int, "n": int},
    space={"BLOCK": [256]},
    default={"BLOCK": 256},
    inputs=lambda shape, device: (torch.rand(shape["m"], shape["n"], device=device),),
    launch=lambda config, x: fake_xpu.CARD.work(1) or x + (x.numel() <= config["BLOCK"]),
    reference=lambda x: x + 1,
)


@pytest.fixture(autouse=True)
def card(tmp_path, monkeypatch):
    """The real session and benchmark worker, with a scripted card in this process in place of a worker's."""

    class InProcess:
        running = True

        def __init__(self, factory, environment, spare):
            self.worker = factory()

        def call(self, work, timeout_s=None):
            return work(self.worker)

        def try_config(self, work, *, timeout_s, phase, prepare):
            prepare(self.worker)
            return work(self.worker)

        def close(self):
            pass

    card = fake_xpu.Card()
    card.install(monkeypatch)
    card.slowdown, card.error = lambda config: 1, lambda config: 0
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_XPU_GEN_NATIVE_CODE", "0")
    monkeypatch.setattr(fake_xpu, "CARD", card, raising=False)
    monkeypatch.setattr(local, "RestartingWorker", InProcess)
    monkeypatch.setattr(local, "max_workers", lambda reserved_cores: 0)
    # What the launches read of the card is no part of the kernel.
    monkeypatch.setattr(benchmark_worker, "template_version", lambda template, backend: "1")
    return card


def searched(*sizes, **options):
    search_on(fake_xpu.HostXpu(0, "events"), SPEC, [f"n={n}" for n in sizes], **options)


def exported(tmp_path, max_configs=None):
    with local.SharedWorkers(60) as workers:
        validate.validate_rows("tuner.db", SPEC, fake_xpu.HostXpu(0, "events"), workers, max_configs)
    limit = ["--max-configs", max_configs] if max_configs else []
    result = tuner("export", "--out", "t.json", "--device", "none", *limit)
    assert result.exit_code == 0, result.stderr
    return read(tmp_path / "t.json").rows, result


def test_a_config_that_is_wrong_on_odd_shapes_serves_only_its_own(tmp_path):
    searched(64, 1024)
    assert "2 unchecked" in tuner("export", "--out", "t.json", "--device", "none").stdout
    rows, result = exported(tmp_path)
    assert [(row.config["TILE"], row.near) for row in rows] == [(16, ()), (256, ("n",))]
    assert "tiled n=64 serves only that shape, since its config is wrong on n=65" in result.stderr
    assert "unchecked" not in result.stdout


def test_a_users_config_is_checked_with_all_its_sizes_grown_together(tmp_path):
    spec, device = f"{__file__}:one_block", fake_xpu.HostXpu(0, "events")
    search_on(device, spec, ["8x8"])
    with local.SharedWorkers(60) as workers:
        validate.validate_rows("tuner.db", spec, device, workers, None)
    assert "wrong on m=31,n=31" in tuner("export", "--out", "t.json", "--device", "none").stderr


@pytest.mark.parametrize("template", [TEMPLATES[name] for name in TILED_KERNELS], ids=TILED_KERNELS)
def test_built_in_rows_are_checked_on_ragged_shapes_where_they_are_legal(template, monkeypatch):
    hardware, started = typical_card("cuda:90"), []
    info = DeviceInfo(hardware, "", "", "", 2**36, True, None)
    shape = shapes.complete(template, template.example)
    key = {name: value for name, value in shape.items() if not template.keys[name].sample}
    config = template.default_for(shape, hardware) | {"LOADS": "tma"}
    monkeypatch.setattr(validate.NeighborShapeCheck, "_start", lambda _, shape: started.append(shape))
    stand_in = type("Session", (), {"info": info, "setup": type("Setup", (), {"interpreted": False})})
    validate.NeighborShapeCheck(stand_in, template, key, config)
    assert len(started) >= 3
    assert any(each[name] % 2 and each[name] > 3 * key[name] for each in started for name in template.sizes)
    for each in started:
        assert template.allows(config, each, hardware)
        assert all(each[name] == value for name, value in key.items() if name not in template.sizes)


def test_the_few_configs_come_from_cross_measured_times_and_the_loss_is_told(tmp_path):
    searched(1024, 2048, settings={"TILE": ["256"]})
    searched(256, trials=1)
    rows, result = exported(tmp_path, max_configs=1)
    assert [(row.config["TILE"], row.us) for row in rows] == [(256, 12), (256, 10), (256, 11)]
    assert "1 config(s) lose 6.3% (geomean), and at worst 20.0% on tiled n=256" in result.stdout
    verdicts = verify_table(tmp_path / "t.json", VerifyOptions("new.db", [SPEC]), fake_xpu.HostXpu(0, "events"))
    assert [verdict.status for verdict in verdicts] == ["ok"] * 3
    assert "2 config(s) lose 0.0%" in exported(tmp_path, max_configs=2)[1].stdout


def test_a_shape_gets_no_config_that_is_not_known_to_be_correct_on_it(tmp_path):
    for m, block in enumerate((1, 1, 2)):
        study = store_winner("tuner.db", {"m": m}, {"B": block})
    with Store("tuner.db") as store:
        store.record(study, {"B": 1}, Outcome("wrong", "run"))
    result = tuner("export", "--out", "t.json", "--max-configs", 1, "--device", "none")
    assert [row.shape["m"] for row in read(tmp_path / "t.json").rows] == [0, 1]
    assert "Left out gemm m=2" in result.stderr


@pytest.mark.parametrize(("max_subsets", "slack"), [(10**6, 1), (0, 1.1)])
def test_the_subset_is_the_best_or_in_a_large_choice_near_it(monkeypatch, max_subsets, slack):
    monkeypatch.setattr(select, "_MAX_SUBSETS", max_subsets)
    for seed in range(20):
        losses = np.random.default_rng(seed).random((9, 30))
        best = min(losses[list(rows)].min(axis=0).sum() for rows in itertools.combinations(range(9), 3))
        assert losses[select._best_subset(losses, 3)].min(axis=0).sum() <= best * slack + 1e-9


def test_verify_finds_wrong_and_regressed_rows_and_retunes_just_those(tmp_path, card, monkeypatch):
    searched(64, 256, 1024)
    exported(tmp_path)
    monkeypatch.setattr("tuner.backends.choose_device", lambda text, timer: fake_xpu.HostXpu(0, "events"))
    command = "verify", "t.json", "--kernel", SPEC, "--db", "new.db"
    assert [row["status"] for row in tuner_json(*command)["results"]] == ["ok"] * 3

    card.error, card.slowdown = lambda config: config["TILE"] == 16, lambda config: 2 if config["TILE"] == 256 else 1
    result = tuner(*command, "--json")
    assert [row["status"] for row in json.loads(result.stdout)["results"]] == ["wrong", "ok", "regressed"]
    assert (result.exit_code, (tmp_path / "new.db").exists()) == (1, False)
    assert "67% slower than the default and 100% slower than the table says" in tuner(*command, "--retune").stdout
    with Store("new.db") as store:
        assert [(len(study.trials), study.best.config) for study in store.studies()] == [
            (count, {"TILE": 64}) for count in (3, 1, 3)
        ]


def test_verify_says_which_times_it_judged_and_strict_fails_on_a_skipped_row(tmp_path, monkeypatch):
    searched(256, 1024)
    exported(tmp_path)
    monkeypatch.setattr("tuner.backends.choose_device", lambda text, timer: fake_xpu.HostXpu(0, "events"))
    table = json.loads((tmp_path / "t.json").read_text())

    def verify(rows, *options, setups=()):
        (tmp_path / "t.json").write_text(json.dumps(table | {"rows": rows, "setups": [*table["setups"], *setups]}))
        result = tuner("verify", "t.json", "--kernel", SPEC, "--json", *options)
        found = json.loads(result.stdout)
        return result, found["times_judged"], [row["compared_with"] for row in found["results"]]

    result, *judged = verify(table["rows"], "--strict")
    assert (result.exit_code, "judged" in result.stderr, judged) == (0, False, [2, [["table"], ["default", "table"]]])

    default, tuned = (row | {"us": None} for row in table["rows"])
    result, *judged = verify([default, tuned])
    assert ("Some times were not judged: 1 row(s)" in result.stderr, judged) == (True, [1, [[], ["default"]]])

    rows, setups = [default, tuned | {"device": "Other"}], [table["setups"][0] | {"device": "Other"}]
    result, *judged = verify(rows, setups=setups)
    assert (result.exit_code, "No times were judged" in result.stderr, judged) == (0, True, [0, [[], []]])
    result, *_ = verify(rows, "--strict", setups=setups)
    assert result.exit_code == 1
    assert "1 of 2 row(s) were skipped, the first because it is for Other" in result.stderr
    assert [row.failed for row in api.verify("t.json", kernel=SPEC, strict=True)] == [False, True]


@pytest.mark.parametrize("near", ["[]", '["n"]'])
def test_a_retune_remembers_which_configs_must_not_serve_other_shapes(tmp_path, near):
    searched(64, 1024)
    exported(tmp_path)
    (tmp_path / "t.json").write_text((tmp_path / "t.json").read_text().replace('"near": []', f'"near": {near}'))
    verify_table(tmp_path / "t.json", VerifyOptions("new.db", [SPEC], retune=True), fake_xpu.HostXpu(0, "events"))
    tuner("export", "--db", "new.db", "--out", "new.json", "--device", "none")
    assert [row.near for row in read(tmp_path / "new.json").rows] == [(), ("n",)]


def test_verify_refuses_what_it_cannot_check(tmp_path, card):
    searched(64)
    exported(tmp_path)
    for table, words in (("t.json", "pass --kernel FILE.py:NAME"), ("none.json", "cannot read")):
        result = tuner("verify", table)
        assert (result.exit_code, words in result.stderr) == (2, True)
    options = VerifyOptions("new.db", [SPEC])
    (tmp_path / "t.json").write_text((tmp_path / "t.json").read_text().replace('"TILE"', '"OLD"'))
    (verdict,) = verify_table(tmp_path / "t.json", options, fake_xpu.HostXpu(0, "events"))
    assert (verdict.status, verdict.reason) == ("wrong", "the template has no knob OLD")
