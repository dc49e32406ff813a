"""`tuner export --format vllm`, from stored results. test_real_vllm.py has vLLM's own loader read the files."""

import json
import os
from pathlib import Path

import pytest

from tests.support import store_winner, tuner
from tuner import api
from tuner.workloads.vllm_batch_sizes import BATCH_SIZES
from tuner_kernels.integrations.vllm import installed

LAYER = {"h": 2048, "i": 768, "experts": 128, "top_k": 8, "dtype": "bf16", "scales": "none"}
FILE = Path("out/E=128,N=768,device_name=Card_A.json")


def store(tokens, block=64, layer=None, **options):
    shape = {"tokens": tokens} | LAYER | (layer or {})
    store_winner("tuner.db", shape, {"BLOCK_SIZE_M": block}, kernel="vllm-moe", **options)


def export(*options, out="out"):
    return tuner("export", "--format", "vllm", "--out", out, "--device", "none", *options)


def contents():
    return {path: path.read_bytes() for path in Path("out").iterdir()}


@pytest.fixture
def untuned(monkeypatch):
    """Makes vLLM's own configs easy to tell from tuned ones."""
    monkeypatch.setattr(installed, "chosen_config", lambda shape, backend, name: {backend: shape["tokens"]})


def test_batch_sizes_that_are_not_tuned_keep_vllms_own_config(untuned):
    store(16, 32), store(20, 64), store(8192, 128)
    store_winner("tuner.db", {"m": 1}, {"B": 1})
    assert f"{FILE.name}: 3 tuned batch size(s), and vLLM's own configs for 17" in export().stdout
    tuned = {16: {"BLOCK_SIZE_M": 32}, 20: {"BLOCK_SIZE_M": 64}, 8192: {"BLOCK_SIZE_M": 128}}
    expected = {tokens: {"cuda": tokens} for tokens in BATCH_SIZES} | tuned
    assert json.loads(FILE.read_text()) == {str(tokens): config for tokens, config in expected.items()}
    assert sorted(os.listdir("out")) == [FILE.name, "tuner.json"]


@pytest.mark.service
def test_only_a_file_with_untuned_batch_sizes_needs_vllm(no_vllm):
    for tokens in BATCH_SIZES[1:]:
        store(tokens)
    refused = export()
    assert (refused.exit_code, os.path.exists("out")) == (1, False)
    assert "tokens=1 is not tuned on Card A" in refused.stderr
    store(1)
    assert api.export("out", format="vllm", device="none").rows == len(json.loads(FILE.read_text())) == 18


def test_each_device_and_kind_of_scales_has_its_file(untuned):
    store(1, device="Intel(R) Arc(TM) Pro B70 Graphics")
    store(1, layer={"dtype": "fp8", "scales": "block"}, device="NVIDIA H200 NVL")
    store(1, layer={"dtype": "fp8", "scales": "row"}, device="../A/B")
    assert export().exit_code == 0
    assert {path.name: json.loads(path.read_text())["2"] for path in Path("out").glob("E=*")} == {
        "E=128,N=768,device_name=Intel(R)_Arc(TM)_Pro_B70_Graphics.json": {"xpu": 2},
        "E=128,N=768,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json": {"cuda": 2},
        "E=128,N=768,device_name=.._A_B,dtype=fp8_w8a8.json": {"cuda": 2},
    }


def test_of_two_layers_with_one_file_name_the_last_searched_is_written(untuned):
    store(1, 16), store(2, 32, {"h": 4096})
    assert "Left out h=2048" in export().stderr
    configs = json.loads(FILE.read_text())
    assert (configs["1"], configs["2"]) == ({"cuda": 1}, {"BLOCK_SIZE_M": 32})


def test_a_config_that_failed_on_a_nearby_batch_size_is_left_out(untuned):
    store(1, kernel_metadata={"near": [], "near_fault": "wrong on tokens=3"})
    assert (export().exit_code, os.path.exists("out")) == (1, False)
    store(2)
    assert "wrong on tokens=3" in export().stderr
    assert json.loads(FILE.read_text())["1"] == {"cuda": 1}


def test_its_own_file_is_replaced_even_after_a_formatter_saved_it(untuned):
    store(1, 16)
    export()
    for path in Path("out").iterdir():
        text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    store(2, 32)
    assert export().exit_code == 0
    assert json.loads(FILE.read_text())["2"] == {"BLOCK_SIZE_M": 32}


@pytest.mark.parametrize(("name", "exported_before"), [(FILE.name, False), (FILE.name, True), ("tuner.json", True)])
def test_another_file_is_never_replaced_and_then_nothing_is_written(untuned, name, exported_before):
    store(1)
    export() if exported_before else os.mkdir("out")
    store(1, device="A card")
    for text in ('{"1": {"BLOCK_SIZE_M": 8}}', "null", "[" * 5000):
        Path("out", name).write_text(text)
        before, refused = contents(), export()
        assert (refused.exit_code, f"{name} exists" in refused.stderr, contents()) == (2, True, before)


def test_an_export_that_stopped_before_its_list_of_files_can_run_again(untuned):
    store(1)
    export()
    whole = contents()
    os.remove("out/tuner.json")
    assert (export().exit_code, contents()) == (0, whole)


def test_files_from_another_database_stay_replaceable(untuned):
    store(1)
    export()
    store_winner("b.db", {"tokens": 1} | LAYER, {"BLOCK_SIZE_M": 16}, kernel="vllm-moe", device="Card B")
    export("--db", "b.db")
    store(2)
    assert (export().exit_code, len(contents())) == (0, 3)


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("tuner.db", [], "is not a folder"),
        ("tuner.db/inside", [], "is not a folder"),
        ("x" * 300, [], "choose another --out"),
        ("out", ["--kernel", "gemm"], "drop --kernel"),
        ("out", ["--format", "table"], "must end in .py or .json"),
    ],
)
def test_bad_options_get_one_line(untuned, out, options, message):
    store(1)
    refused = export(*options, out=out)
    (line,) = refused.stderr.splitlines()
    assert (refused.exit_code, message in line) == (2, True)
