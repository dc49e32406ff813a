import csv
import gzip

import pytest

from tests.support import ROOT, store_winner, tuner, tuner_json
from tuner.search import landscape
from tuner.search.replay import RecordedBenchmarker
from tuner_db import Outcome, Store

TINY = "shape,status,us,A,STYLE\nn=1,ok,4,1,x\nn=1,ok,2,2,x\nn=1,invalid,,4,x\nn=2,ok,3,1,x\nn=2,ok,6,2,y\n"


def recorded(kernel, *options):
    return tuner_json("replay", ROOT / "benchmarks" / "landscapes" / f"{kernel}-h200.csv", *options)


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "tiny.csv").write_text(TINY)
    return tmp_path / "tiny.csv"


@pytest.mark.parametrize("kernel", ["gemm", "attn"])
def test_the_cost_model_finds_the_optimum_in_few_trials_cold_and_warm(kernel):
    assert recorded(kernel, "--kernel", kernel, "--trials", 32, "--seeds", 1)["regret"] <= 1.01
    assert recorded(kernel, "--kernel", kernel, "--trials", 16, "--seeds", 1, "--warm")["regret"] <= 1.01


@pytest.mark.service
def test_with_no_cost_model_it_still_beats_tpe():
    guided, tpe = (recorded("attn", "--trials", 16, "--seeds", 3, "--sampler", name) for name in ("guided", "tpe"))
    assert guided["regret"] < tpe["regret"]


def test_an_invalid_config_costs_a_trial_and_untried_rows_stay_unseen(tiny, monkeypatch):
    seen = []
    recheck = RecordedBenchmarker.recheck
    monkeypatch.setattr(
        RecordedBenchmarker, "recheck", lambda self, config, *_: seen.append(config) or recheck(self, config)
    )
    found = tuner_json("replay", tiny, "--trials", 1, "--seeds", 12)
    first = [config["A"] for config in seen if config["A"] == 4]
    assert first and found["trials"] == 1
    assert 1 < found["regret"] < found["p90"] == 2
    assert tuner_json("replay", tiny, "--trials", 3)["regret"] == 1


def test_an_intel_target_needs_no_toolchain(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_XPU_TOOLCHAIN", str(tmp_path))
    (tmp_path / "x.csv").write_text("shape,status,us,BLOCK_M\n4096x4096x4096,ok,9,8\n4096x4096x4096,ok,1,128\n")
    options = "--kernel", "gemm", "--target", "xpu:pvc", "--trials", 1, "--seeds", 2
    assert tuner_json("replay", tmp_path / "x.csv", *options)["regret"] == 1


@pytest.mark.parametrize(
    "saved",
    [
        TINY.encode("utf-16"),
        TINY.encode("utf-8-sig"),
        TINY.replace(",", ";").replace("\n", "\r\n\r\n").encode(),
        TINY.encode("utf-16-le"),
        TINY.encode("utf-32"),
        TINY.replace("ok", "ok\u200b").encode(),
        TINY.replace(",x", ",x\xa0").encode("cp1252"),
        ("Sweep, March\n\n" + TINY).encode(),
        ("sep=;\n" + TINY.replace(",", ";")).encode(),
        TINY.replace("\n", ",1.5\n").replace("1.5\n", "Compile S\n", 1).encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tiny, saved):
    clean = landscape.read(tiny)
    tiny.write_bytes(saved)
    assert landscape.read(tiny) == clean


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no column shape"),
        ("shape,status,us\nn=1,ok,1\n", "a column for each knob"),
        (TINY.partition("\n")[0], "no rows"),
        (TINY + "n=1,ok,-1,8,x\n", "line 7: us is '-1'"),
        (TINY + "n=1,ok,nan,8,x\n", "line 7: us is 'nan'"),
        (TINY + "n=1,fine,1,8,x\n", "line 7: status"),
        ("A title\n" + TINY + "n=1,fine,1,8,x\n", "line 8: status"),
        (TINY + "n=1,ok,1\n", "line 7: it has 3 cells"),
        (TINY + "n=1,ok,9,1,x\n", "line 7: an earlier line"),
        (TINY + "n=1,ok,9,8,\n", "line 7: it fills other knobs"),
        (TINY + "n=3,invalid,,1,x\n", "no ok row"),
    ],
)
def test_bad_files(tiny, text, words):
    tiny.write_text(text)
    result = tuner("replay", tiny)
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


def test_a_packed_file_is_named_as_such(tiny):
    tiny.write_bytes(gzip.compress(TINY.encode()))
    result = tuner("replay", tiny)
    assert (result.exit_code, result.stderr.endswith("unpack it, or save it as CSV\n")) == (2, True)


def test_a_dump_replays(tmp_path):
    db, out = tmp_path / "t.db", tmp_path / "out.csv"
    configs = [{"A": 1, "R": None, "S": "x"}, {"A": 2, "R": 128, "S": "y"}, {"A": 4, "R": None, "S": "x"}]
    store_winner(db, {"m": 1, "n": 2}, {"A": 9}, template="older")
    study = store_winner(db, {"m": 1, "n": 2}, configs[0], default=configs[1], kernel_metadata={"regs": 40})
    with Store(str(db)) as store:
        store.record(study, configs[2], Outcome("wrong", "run"))
    assert tuner("db", "dump", "--db", db, "--out", out).exit_code == 0
    assert landscape.read(out) == {"m=1,n=2": list(zip(configs, (9, 18, None), strict=True))}
    assert [row["regs"] for row in csv.DictReader(out.open())] == ["40", "40", ""]
    assert tuner_json("replay", out, "--seeds", 1)["regret"] == 1

    store_winner(db, {"m": 1}, {"A": 1}, device="Card B")
    assert "choose one with --device" in tuner("db", "dump", "--db", db, "--out", out).stderr
    assert "1 trial(s)" in tuner("db", "dump", "--db", db, "--out", out, "--device", "card b").stdout
