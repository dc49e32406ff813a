import json
import sys
from types import SimpleNamespace

import pytest

from tests.support import ROOT, tuner, tuner_json

LLAMA = ROOT / "examples/llama-3-8b.json"
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 99}


@pytest.fixture
def model(tmp_path):
    def run(config, *options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tuner("shapes", "--model", tmp_path, "--tokens", 8, "--json", *options)

    return run


def counts(found, kernel, *keys):
    rows = found if isinstance(found, list) else json.loads(found.stdout)
    return {tuple(row["shape"][key] for key in keys): row["count"] for row in rows if row["kernel"] == kernel}


def test_llama():
    found = tuner_json("shapes", "--model", LLAMA)
    layer = (6144, 4096, "none"), (4096, 4096, "none"), (14336, 4096, "swiglu"), (4096, 14336, "none")
    each = dict.fromkeys(layer, 32) | {(128256, 4096, "none"): 1}
    tokens = 16, 32, 64, 128, 256, 512, 1024, 2048, 4096
    assert counts(found, "gemm", "m", "n", "k", "act") == {
        (m, *shape): count for m in (1, *tokens) for shape, count in each.items()
    }
    assert counts(found, "attn", "sq", "h", "hkv", "d", "causal") == {(s, 32, 8, 128, 1): 32 for s in tokens}
    caches = (1, 4096), (16, 4096), (32, 4096), (64, 4096), (128, 2048), (256, 1024)
    assert counts(found, "attn-decode", "b", "sk") == dict.fromkeys(caches, 32)


@pytest.mark.parametrize(("tp", "h", "hkv"), [(4, 8, 2), (16, 2, 1)])
def test_tensor_parallel(tp, h, hkv):
    found = tuner_json("shapes", "--model", LLAMA, "--tp", tp, "--tokens", 1, "--context", 512)
    assert counts(found, "attn-decode", "h", "hkv", "sk") == {(h, hkv, 512): 32}
    widths = (h + 2 * hkv) * 128, 14336 // tp, 128256 // tp
    assert counts(found, "gemm", "n", "k").keys() == {(n, 4096) for n in widths} | {(4096, h * 128), (4096, widths[1])}


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({}, {(16,): 4}),
        ({"use_sliding_window": False}, {(0,): 4}),
        ({"use_sliding_window": True, "max_window_layers": 3}, {(0,): 3, (16,): 1}),
        ({"model_type": "gemma2"}, {(0,): 2, (16,): 2}),
        ({"layer_types": ["sliding_attention", "linear_attention", *["full_attention"] * 2]}, {(0,): 2, (16,): 1}),
    ],
)
def test_windows(model, fields, windows):
    assert counts(model(SMALL | {"sliding_window": 16} | fields), "attn", "window") == windows


def test_a_nested_config_with_biases(model):
    text = SMALL | {"model_type": "qwen2", "head_dim": 32, "num_key_value_heads": None}
    found = model({"torch_dtype": "float16", "hidden_size": 8, "text_config": text}, "--kernel", "gemm")
    assert counts(found, "gemm", "n", "k", "bias").keys() >= {(384, 64, 1), (64, 128, 0)}
    assert (counts(found, "gemm", "dtype").keys(), counts(found, "attn")) == ({("fp16",)}, {})


def test_experts_and_latent_attention(model):
    experts = {"n_routed_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "n_shared_experts": 2}
    latent = {"kv_lora_rank": 20, "q_lora_rank": 40, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
    found = model(SMALL | experts | latent | {"first_k_dense_replace": 1})
    products = {(8, 96, 64): 1, (8, 32, 64): 3, (1, 24, 64): 3 * 16, (8, 48, 64): 3, (8, 68, 64): 4, (8, 112, 20): 4}
    assert counts(found, "gemm", "m", "n", "k").items() >= products.items()
    assert counts(found, "attn", "d", "dv") == {(24, 12): 4}


def test_other_families(model):
    gpt2 = model({"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "n_inner": None, "vocab_size": 99})
    assert (256, "gelu", "nn", 1) in counts(gpt2, "gemm", "n", "act", "layout", "bias")
    gemma = model(SMALL | {"model_type": "gemma2", "attn_logit_softcapping": 50.0})
    assert (192, "none") in counts(gemma, "gemm", "n", "act")
    assert counts(gemma, "attn", "d", "softcap") == {(256, 50.0): 4}
    bert = model(SMALL | {"model_type": "bert"})
    assert (counts(bert, "attn", "causal"), counts(bert, "attn-decode")) == ({(0,): 4}, {})
    assert "as if it were built like Llama" in model(SMALL | {"model_type": "new"}).stderr


def test_quantisation(model):
    found = model(SMALL | {"quantization_config": {"quant_method": "fbgemm_fp8"}})
    assert counts(found, "gemm", "n", "dtype", "scales").keys() >= {(192, "fp8", "row"), (99, "bf16", "none")}
    assert "awq quantisation" in model(SMALL | {"quantization_config": {"quant_method": "awq"}}).stderr


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (SMALL, ("--tp", 3), "choose a --tp that divides it"),
        (SMALL, ("--tokens", "4,096"), "such as 1,16,256,4096"),
        (SMALL, ("--kernel", "attn-sparse"), "only for attn, attn-decode, gemm"),
        (SMALL | {"hidden_size": 0}, (), "hidden_size is 0"),
        (SMALL | {"dtype": "float64"}, (), "unknown dtype"),
        (SMALL | {"is_encoder_decoder": True}, (), "encoder-decoder"),
        ({}, (), "lacks hidden_size"),
        ([], (), "not a model's config.json"),
    ],
)
def test_bad_input(model, config, options, words):
    result = model(config, *options)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 2
    assert words in line


def test_the_hub(monkeypatch):
    def hf_hub_download(repo_id, filename):
        if (repo_id, filename) != ("meta/llama", "config.json"):
            # huggingface_hub/errors.py derives RepositoryNotFoundError from this.
            raise OSError("404 Client Error")
        return str(LLAMA)

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=hf_hub_download))
    assert tuner_json("shapes", "--model", "meta/llama") == tuner_json("shapes", "--model", LLAMA)
    assert "the Hub did not give" in tuner("shapes", "--model", "meta/lama").stderr
    assert "cannot read meta/config.json" in tuner("shapes", "--model", "meta/config.json").stderr
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "triton-tuner[transformers]" in tuner("shapes", "--model", "meta/llama").stderr
