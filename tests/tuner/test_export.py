import json
import os
import runpy
from types import SimpleNamespace

import pytest
import torch

from tests.support import store_winner, tuner
from tuner import templates
from tuner.workloads import shapes
from tuner_kernels.runtime.table_file import read


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported():
    result = tuner("export", "--out", "table.py")
    assert result.exit_code == 0, result.stderr
    return SimpleNamespace(**runpy.run_path("table.py"))


def test_rows_spell_out_what_was_measured_and_keep_host_knobs_apart():
    facts = {"options": {"num_warps": 8, "num_stages": 2}, "host": ["SPLITS"]}
    store_winner("tuner.db", {"m": 1}, {"B": 64, "SPLITS": 4, "maxnreg": 128}, default={"B": 1}, kernel_metadata=facts)
    (row,) = (table := exported()).ROWS
    assert row["config"].all_kwargs() == {"B": 64, "num_warps": 8, "num_stages": 2, "num_ctas": 1, "maxnreg": 128}
    assert (row["host"], row["us"], row["gain"], row["device"]) == ({"SPLITS": 4}, 10.0, 2.0, "Card A")
    assert table.SETUPS[0].items() >= {"triton": "3.6.0", "driver": "580.1", "template": "abc123"}.items()


def test_lookup_fills_in_keys_as_the_command_line_does():
    attn = templates.load("attn")
    shape = shapes.parse(attn, "h=8,s=512,d=64,dtype=fp16")
    store_winner("tuner.db", shape, {"B": 64}, rules=shapes.key_rules(attn), kernel="attn")
    lookup = exported().lookup
    assert lookup("attn", "Card A", **shape).kwargs == {"B": 64}
    assert lookup("attn", "Card A", h=8, s=512, d=64, dtype=torch.float16).kwargs == {"B": 64}
    assert lookup("attn", "Card A", h=8, s=512, d=64) is None
    assert lookup("attn", "Card A", **shape, other=1) is None
    assert lookup("attn", "Card", **shape) is None


def test_configs_are_distinct_and_by_device():
    for m, block in enumerate([64, 64, 32]):
        store_winner("tuner.db", {"m": m}, {"B": block})
    assert [config.kwargs for config in exported().configs("gemm")] == [{"B": 64}, {"B": 32}]
    store_winner("tuner.db", {"m": 1}, {"B": 16}, device="Card B")
    table = exported()
    assert [config.kwargs for config in table.configs("gemm", "Card B")] == [{"B": 16}]
    with pytest.raises(ValueError, match="several devices"):
        table.configs("gemm")
    with pytest.raises(KeyError, match="Card A"):
        table.configs("gemm", "Card C")


def test_the_same_results_give_the_same_bytes(tmp_path):
    for name, sizes in (("a", [1000, 64, 200]), ("b", [200, 1000, 64])):
        for m in sizes:
            store_winner(f"{name}.db", {"m": m}, {"B": m})
        tuner("export", "--db", f"{name}.db", "--out", f"{name}.py")
    assert (tmp_path / "a.py").read_bytes() == (tmp_path / "b.py").read_bytes()
    assert [row.shape["m"] for row in read(tmp_path / "a.py").rows] == [64, 200, 1000]


def test_stored_text_stays_text_in_both_formats(tmp_path):
    text = '\'"""\n\\\rraise SystemExit # é'
    store_winner("tuner.db", {text: text}, {text: text}, kernel=text, device=text, driver=text)
    assert exported().lookup(text, text, **{text: text}).kwargs == {text: text}
    tuner("export", "--out", "table.json")
    assert read(tmp_path / "table.json").rows == read(tmp_path / "table.py").rows


def test_a_table_that_is_too_large_to_load_gets_a_warning(monkeypatch):
    from tuner.tables import export
    from tuner_kernels.runtime import table_file

    assert export.MAX_ROWS == table_file.MAX_ROWS
    monkeypatch.setattr(export, "MAX_ROWS", 1)
    for m in (1, 2):
        store_winner("tuner.db", {"m": m}, {"B": m})
        assert ("can load at most 1:" in tuner("export", "--out", "table.json").stderr) == (m == 2)


def test_interpreter_rows_need_the_flag(tmp_path):
    store_winner("tuner.db", {"m": 1}, {"B": 1}, device="cpu", timing="interpreter")
    refused = tuner("export", "--out", "table.json")
    assert (refused.exit_code, "--allow-interpreter" in refused.stderr) == (2, True)
    store_winner("tuner.db", {"m": 1}, {"B": 2})
    assert [row["device"] for row in exported().ROWS] == ["Card A"]
    assert "say nothing about a GPU" in tuner("export", "--out", "table.json", "--allow-interpreter").stdout
    assert len(json.loads((tmp_path / "table.json").read_text())["rows"]) == 2


def test_a_failed_write_keeps_the_old_table(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    store_winner("tuner.db", {"m": 1}, {"B": 1})
    tuner("export", "--out", "table.py")
    old = (tmp_path / "table.py").read_text()
    store_winner("tuner.db", {"m": 2}, {"B": 2})
    monkeypatch.setattr(os, "fsync", disk_full)
    assert "No space left" in tuner("export", "--out", "table.py").stderr
    assert (tmp_path / "table.py").read_text() == old
    assert sorted(os.listdir()) == ["table.py", "tuner.db"]


def test_of_several_samples_with_one_key_the_last_searched_is_exported():
    rules = {"defaults": {"cv": 0}, "same_as": {}, "sample": ["cv"]}
    for cv in (2, 1):
        store_winner("tuner.db", {"m": 1, "cv": cv}, {"B": cv}, rules=rules)
    table = exported()
    assert [row["shape"] for row in table.ROWS] == [{"m": 1}]
    assert table.lookup("gemm", "Card A", m=1).kwargs == {"B": 1}
