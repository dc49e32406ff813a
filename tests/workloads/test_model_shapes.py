"""`--model` as a command: finding the config, the child process, and its limits."""

import json
import socket
import sys
from types import SimpleNamespace

import pytest

from tests.support import ROOT, tuner, tuner_json
from tuner.errors import BadInput
from tuner.workloads import hf_model

LLAMA = ROOT / "examples/llama-3-8b.json"
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 99}
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}


@pytest.fixture
def model(tmp_path):
    def run(config, *options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tuner("shapes", "--model", tmp_path, "--tokens", 8, "--json", *options)

    return run


def counts(rows, kernel, *keys):
    return {tuple(row["shape"][key] for key in keys): row["count"] for row in rows if row["kernel"] == kernel}


def refusal(result):
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 2
    return line


@pytest.mark.service
def test_llama():
    found = tuner_json("shapes", "--model", LLAMA)
    layer = (6144, 4096, "none"), (4096, 4096, "none"), (14336, 4096, "swiglu"), (4096, 14336, "none")
    batches, prompts = (1, 16, 32, 64, 128, 256), (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
    heads = {(m, 128256, 4096, "none"): 1 for m in batches}
    layers = {(m, *shape): 32 for m in (1, *prompts) for shape in layer}
    assert counts(found, "gemm", "m", "n", "k", "act") == layers | heads
    prefills = *((1, s) for s in prompts), (16, 16), (16, 256)
    assert counts(found, "attn", "b", "sq", "h", "hkv", "d") == {(*each, 32, 8, 128): 32 for each in prefills}
    lengths = dict.fromkeys(batches, (4096, 1024, 256, 16)) | {128: (2048, 512, 128, 16), 256: (1024, 256, 16)}
    assert counts(found, "attn-decode", "b", "sk") == {(b, sk): 32 for b in batches for sk in lengths[b]}


@pytest.mark.service
def test_a_config_cannot_run_code_or_reach_the_hub(model, tmp_path, monkeypatch):
    (tmp_path / "remote.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
    remote = {"auto_map": {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "some/repo--remote.Model"}}
    # transformers asks the Hub whether a backbone's name is a repository.
    backbone = {"model_type": "dpt", "backbone": "some/repo", "attn_implementation": "some/kernel"}
    with socket.create_server(("127.0.0.1", 0)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.getsockname()[1]}")
        text = SMALL | remote | {"model_type": "new"}
        result = model(remote | backbone | {"text_config": text}, "--kernel", "gemm", "--tp", 2)
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert not (tmp_path / "ran").exists()
    assert "like Llama" in result.stderr
    rows = json.loads(result.stdout)
    assert {row["kernel"] for row in rows} == {"gemm"}
    assert (96, "fp8", "tensor") in counts(rows, "gemm", "n", "dtype", "scales")


@pytest.mark.service
def test_a_model_that_needs_too_much_memory_or_time_is_refused(model, monkeypatch):
    # transformers makes a name for each label.
    assert "2 GiB" in refusal(model(SMALL | {"model_type": "llama", "num_labels": 10**10}))
    monkeypatch.setattr(hf_model, "_SECONDS", -1)
    assert "took over 1 s" in refusal(model(SMALL))


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (SMALL, ("--tokens", "4,096"), "such as 1,16,256,4096"),
        (SMALL | {"is_encoder_decoder": True}, (), "encoder-decoder"),
        (SMALL | {"num_hidden_layers": 10**9}, (), "at most 1000"),
        (SMALL | {"vision_config": {"depth": 1e9}}, (), "at most 1000"),
        ([], (), "not a model's config.json"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_built(model, config, options, words):
    assert words in refusal(model(config, *options))


def test_a_kernel_that_the_model_does_not_call(model, monkeypatch):
    monkeypatch.setattr(hf_model, "read", lambda *_: ([("gemm", {"m": 1, "n": 1, "k": 1}, 1)], []))
    assert len(json.loads(model(SMALL, "--kernel", "attn", "--kernel", "gemm").stdout)) == 1
    assert "has shapes only for gemm" in refusal(model(SMALL, "--kernel", "attn-sparse"))


def test_the_hub(monkeypatch, tmp_path):
    class EntryNotFoundError(Exception):
        pass

    repos = {"meta/llama": {"config.json": SMALL}, "meta/fp8": {"config.json": SMALL, "hf_quant_config.json": MODELOPT}}

    def hf_hub_download(repo_id, filename):
        if repo_id not in repos:
            # huggingface_hub/errors.py derives RepositoryNotFoundError from this.
            raise OSError("404 Client Error")
        if filename not in repos[repo_id]:
            raise EntryNotFoundError
        (tmp_path / repo_id).mkdir(parents=True, exist_ok=True)
        (path := tmp_path / repo_id / filename).write_text(json.dumps(repos[repo_id][filename]))
        return str(path)

    errors = SimpleNamespace(EntryNotFoundError=EntryNotFoundError)
    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=hf_hub_download, errors=errors))
    assert hf_model.load_config("meta/llama") == SMALL
    assert hf_model.load_config("meta/fp8") == SMALL | {"quantization_config": MODELOPT}
    with pytest.raises(BadInput, match="the Hub did not give"):
        hf_model.load_config("meta/lama")
    assert "cannot read meta/config.json" in tuner("shapes", "--model", "meta/config.json").stderr
