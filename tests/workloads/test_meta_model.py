"""The shapes that come from a model on the meta device. These run in this process, to import transformers only once."""

import contextlib
import itertools

import pytest
import torch

import tuner_kernels
from tests.workloads.test_model_shapes import MODELOPT, SMALL
from tuner.errors import BadInput
from tuner.workloads import shapes
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import lookup
from tuner_kernels.runtime.row_index import RowIndex
from tuner_kernels.runtime.table_file import Row

pytestmark = pytest.mark.service

GQA = SMALL | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
EXPERTS = {"n_routed_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "n_shared_experts": 2}
LATENT = {"kv_lora_rank": 20, "q_lora_rank": 40, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
LINEAR |= {"layer_types": ["linear_attention", "full_attention"]}
GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "n_inner": None, "vocab_size": 99}
FAMILIES = {
    "llama": GQA | {"model_type": "llama"},
    "phi3": GQA | {"model_type": "phi3"},
    "mistral": GQA | {"model_type": "mistral", "sliding_window": 18},
    "gemma3": GQA | {"model_type": "gemma3_text", "sliding_window": 18, "sliding_window_pattern": 2},
    "gpt2": GPT2,
    "qwen3_5": GQA | LINEAR | {"model_type": "qwen3_5_text"},
}


class Traced:
    def __init__(self, config, tp=1, tokens=(24,), context=16, ep=1):
        from tuner.workloads.meta_model import passes

        found, notes = passes.trace(config, tp, tokens, context, ep)
        self.rows = [(kernel, shapes.complete(TEMPLATES[kernel], shape), count) for kernel, shape, count in found]
        self.notes = " ".join(notes)

    def counts(self, kernel, *keys):
        return {tuple(shape[key] for key in keys): count for name, shape, count in self.rows if name == kernel}


@pytest.mark.parametrize(
    "config",
    [
        GQA | {"model_type": "jamba", "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
        GQA | {"model_type": "rwkv"},
    ],
)
def test_a_recurrent_layer_runs_on_a_few_tokens_and_gives_the_shapes_of_all(config, monkeypatch):
    from tuner.workloads.meta_model import recorder, recurrence

    ops, dispatch = [], recorder.Recorder.__torch_dispatch__
    monkeypatch.setattr(recorder.Recorder, "__torch_dispatch__", lambda *args: ops.append(0) or dispatch(*args))

    def trace(tokens):
        ops.clear()
        return Traced(config, tokens=(tokens,)), len(ops)

    (short, _), (_, fewer), (_, more) = trace(12), trace(300), trace(900)
    assert fewer == more and "like Llama" not in short.notes
    monkeypatch.setattr(recurrence, "_TOKENS", 99)
    assert trace(12)[0].rows == short.rows


@pytest.mark.parametrize("family", FAMILIES)
def test_the_shapes_serve_the_real_model_and_it_calls_every_gemm(family, device, monkeypatch):
    import transformers

    fields = FAMILIES[family] | {"dtype": "float16"}
    listed = Traced(fields, tokens=(1, 2, 16, 32), context=512).rows
    config = transformers.AutoConfig.for_model(**fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval().to(device)
    tuner_kernels.accelerate(model, force=True)
    called = []
    for cache, batch, prompt in (("dynamic", 1, 32), ("dynamic", 2, 5), ("static", 1, 20), ("static", 1, 6)):
        ids = torch.randint(1, 99, (batch, prompt), device=device)
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "cache_implementation": cache, "disable_compile": True}
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        called += [(choice.kernel, choice.shape) for choice in lookup.choices.values()]

    assert {kernel for kernel, _ in called} == {"gemm", "attn", "attn-decode"}
    for kernel, shape in called:
        template = TEMPLATES[kernel]
        rows = [{key: each[key] for key in shape} for name, each, _ in listed if name == kernel]
        index = RowIndex(
            [(each, Row(kernel, "", each, {}, {}, {}, None, None, None)) for each in rows],
            lambda row, sizes=template.sizes: sizes,
        )
        assert index.exact(shape) or next(index.nearest(shape), None), (kernel, shape)
    gemms = [shape for kernel, shape, _ in listed if kernel == "gemm" and shape["m"] in (1, 2)]
    gemms += [shape for kernel, shape, _ in listed if kernel == "gemm" and shape["m"] == 32 and shape["n"] != 99]
    assert [shape for shape in gemms if ("gemm", shape) not in called] == []


def test_attention_with_a_softcap_gives_shapes():
    found = Traced(GQA | {"model_type": "gemma2", "sliding_window": 18, "attn_logit_softcapping": 50.0}, context=64)
    assert found.counts("attn", "window", "softcap") == {(18, 50.0): 1, (0, 50.0): 1}
    assert found.counts("attn-decode", "softcap").keys() == {(50.0,)}


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_skipping_repeated_layers_changes_nothing(family, monkeypatch):
    config = FAMILIES[family] | {"num_hidden_layers": 6}
    config |= {"layer_types": config["layer_types"] * 3} if "layer_types" in config else {}
    quick = Traced(config, context=64).rows
    monkeypatch.setattr("tuner.workloads.meta_model.layers.skip_repeats", lambda *_: None)
    assert Traced(config, context=64).rows == quick


@pytest.mark.parametrize(("tp", "h", "hkv"), [(2, 4, 1), (4, 2, 1)])
def test_tensor_parallel(tp, h, hkv):
    found = Traced(GQA | {"num_attention_heads": 8, "head_dim": 8}, tp, tokens=(1,))
    assert found.counts("attn-decode", "h", "hkv", "sk") == {(h, hkv, 16): 2}
    columns = {((h + 2 * hkv) * 8, 64), (96 // tp, 64), (-(-99 // tp), 64)}
    assert found.counts("gemm", "n", "k").keys() == columns | {(64, h * 8), (64, 96 // tp)}


def test_tensor_parallel_where_the_head_size_is_no_field():
    found = Traced(GPT2, 2)
    assert found.counts("attn", "h", "d") == {(2, 16): 2}
    assert found.counts("gemm", "n", "k").keys() == {(96, 64), (64, 32), (128, 64), (64, 128), (50, 64)}


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({}, {(16,): 4}),
        ({"use_sliding_window": False}, {(0,): 4}),
        ({"use_sliding_window": True, "max_window_layers": 3}, {(0,): 3, (16,): 1}),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 2}, {(0,): 2, (16,): 2}),
        ({"layer_types": ["sliding_attention", *["full_attention"] * 3]} | EXPERTS, {(0,): 3, (16,): 1}),
    ],
)
def test_windows(fields, windows):
    assert Traced(SMALL | {"sliding_window": 16} | fields).counts("attn", "window") == windows


def test_a_nested_config_with_biases():
    text = SMALL | {"model_type": "qwen2", "head_dim": 32, "num_key_value_heads": None}
    found = Traced({"torch_dtype": "float16", "hidden_size": 8, "text_config": text})
    assert found.counts("gemm", "n", "k", "bias").keys() >= {(384, 64, 1), (64, 128, 0)}
    assert found.counts("gemm", "dtype").keys() == {("fp16",)}


def test_experts_and_latent_attention():
    config = SMALL | EXPERTS | LATENT | {"first_k_dense_replace": 1}
    found = Traced(config, tokens=(8,))
    products = {(8, 96, 64): 1, (8, 48, 64): 3, (8, 96, 40): 4}
    assert found.counts("gemm", "m", "n", "k").items() >= products.items()
    assert found.counts("moe", "tokens", "h", "i", "experts", "top_k", "act") == {(8, 64, 24, 32, 2, "swiglu"): 3}
    assert found.counts("attn", "d", "dv") == {(24, 12): 4}
    assert max(Traced(config, tokens=(8,), context=4096).counts("gemm", "m")) <= (16384,)
    assert Traced(config, 2).counts("gemm", "n", "k").keys() >= {(48, 40), (56, 20), (64, 24)}


MIXTURE = GQA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}


@pytest.mark.parametrize(("tp", "ep", "expected"), [(2, 1, (48, 8, 1)), (1, 4, (96, 2, 4)), (4, 2, (48, 4, 2))])
def test_ep_divides_the_experts_and_the_other_ranks_their_width(tp, ep, expected):
    assert Traced(MIXTURE, tp, ep=ep).counts("moe", "i", "experts", "ep") == {expected: 2}


@pytest.mark.parametrize(
    ("config", "tp", "ep", "message"),
    [
        (MIXTURE, 1, 3, "choose a --ep that divides"),
        (MIXTURE, 2, 3, "a multiple of the other"),
        (GQA, 1, 2, "drop --ep"),
    ],
)
def test_an_ep_that_does_not_fit_is_refused(config, tp, ep, message):
    with pytest.raises(BadInput, match=message):
        Traced(config, tp, ep=ep)


def test_experts_with_biases_and_a_clamped_gate_are_grouped_gemms():
    found = Traced(MIXTURE | {"model_type": "gpt_oss"}, 2).counts("grouped-gemm", "m", "n", "k", "experts", "layout")
    assert found == {(48, 96, 64, 8, "nn"): 2, (48, 64, 48, 8, "nn"): 2}


@pytest.mark.parametrize("family", ["jetmoe", "llama4_text"])
def test_experts_that_are_left_to_torch_give_a_note(family):
    found = Traced(MIXTURE | {"model_type": family})
    assert found.counts("gemm") and not found.counts("moe") and "experts to torch" in found.notes


def test_a_block_scaled_model_has_fp8_experts_and_a_gemm_for_each_linear():
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    found = Traced(MIXTURE | {"quantization_config": scheme}, 2)
    assert found.counts("moe", "i", "dtype", "scales", "out") == {(48, "fp8", "block", "bf16"): 2}
    by_block = {
        sizes[:2]: count for sizes, count in found.counts("gemm", "n", "k", "scales").items() if "block" in sizes
    }
    assert by_block == {(32, 64): 2, (16, 64): 4, (64, 32): 2}


def test_fp4_experts_in_an_fp8_model_keep_the_models_dtype_with_a_note():
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"}
    found = Traced(MIXTURE | {"quantization_config": scheme})
    assert found.counts("moe", "dtype") == {("bf16",): 2} and "no kernel takes fp4 experts" in found.notes
    assert ("block",) in found.counts("gemm", "scales")


def test_gemma_4_has_larger_global_heads_and_an_mlp_beside_its_experts():
    experts = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 24}
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "global_head_dim": 32}
    found = Traced(GQA | experts | kinds | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0})
    assert found.counts("gemm", "n", "k").keys() >= {(64, 4 * 16), (64, 4 * 32)}
    assert found.counts("gemm", "m", "n", "k").items() >= {(24, 64, 96): 2}.items()
    assert found.counts("moe", "i", "act") == {(24, "geglu_tanh"): 2}


def test_linear_attention_layers_have_their_projections():
    found = Traced(GQA | LINEAR | {"model_type": "qwen3_next", "num_experts": 0})
    assert found.counts("gemm", "n", "k").items() >= {(64, 48): 1, (128 + 12, 64): 1}.items()
    assert found.counts("attn", "h") == {(4,): 1}


def test_deepseek_v4_has_only_its_own_projections():
    found = Traced({"model_type": "deepseek_v4", "num_hidden_layers": 4}).counts("gemm", "n", "k")
    assert found.keys() >= {(64 * 512, 1024), (4096, 8 * 1024)}
    assert (4096, 64 * 512) not in found


def test_encoders_of_text_and_images():
    bert = Traced(SMALL | {"model_type": "bert"})
    assert (bert.counts("attn", "causal"), bert.counts("attn-decode")) == ({(0,): 4}, {})
    vit = Traced(SMALL | {"model_type": "vit", "image_size": 64, "patch_size": 16}, tokens=(1, 16, 64))
    assert vit.counts("attn", "b", "sq", "causal") == {(1, 17, 0): 4, (4, 17, 0): 4}
    assert (68, 96, "gelu") in vit.counts("gemm", "m", "n", "act")


def test_a_config_that_transformers_cannot_run_is_read_like_llama():
    llama = Traced(SMALL)
    unknown = Traced(SMALL | {"model_type": "new"})
    # Mistral's default of 8 KV heads does not fit 4 heads.
    broken = Traced(SMALL | {"model_type": "mistral"})
    assert unknown.rows == broken.rows == llama.rows
    assert (llama.notes, "built like Llama" in unknown.notes, "cannot run it" in broken.notes) == ("", True, True)
    renamed = {name: value for name, value in SMALL.items() if name != "hidden_size"} | {"n_embd": 64}
    assert Traced(renamed | {"model_type": "llama"}).rows == llama.rows


EIGHT_BITS = {"weights": {"num_bits": 8, "type": "float"}, "input_activations": {"num_bits": 8, "type": "float"}}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}


@pytest.mark.parametrize(
    ("scheme", "dtype", "scales"),
    [
        ({"quant_method": "fbgemm_fp8"}, "fp8", "row"),
        ({"config_groups": {"a": {"weights": INT8, "input_activations": INT8 | {"strategy": "token"}}}}, "int8", "row"),
        ({"quant_algo": "FP8", "config_groups": {"group_0": EIGHT_BITS}}, "fp8", "tensor"),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "fp8", "row"),
        (MODELOPT, "fp8", "tensor"),
        ({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, "bf16", "none"),
    ],
)
def test_quantisation(scheme, dtype, scales):
    found = Traced(SMALL | {"quantization_config": scheme})
    wanted = {(192, dtype, scales, "bf16"), (99, "bf16", "none", "bf16")}
    assert found.counts("gemm", "n", "dtype", "scales", "out").keys() >= wanted
    assert found.notes.startswith("`accelerate` leaves these quantised layers alone") == (dtype != "bf16")
    assert "no kernel" not in found.notes


def test_layers_that_stay_unquantised():
    scheme = {"quant_algo": "FP8", "ignore": ["model.layers.1*", "re:.*layers.2.mlp"]}
    found = Traced(SMALL | {"quantization_config": scheme}).counts("gemm", "n", "dtype")
    assert found.items() >= {(192, "fp8"): 3, (192, "bf16"): 1, (96, "fp8"): 2, (96, "bf16"): 2}.items()
    assert "awq quantisation" in Traced(SMALL | {"quantization_config": {"quant_method": "awq"}}).notes
    assert "NVFP4 quantisation" in Traced(SMALL | {"quantization_config": {"quant_algo": "NVFP4"}}).notes


@pytest.mark.parametrize(
    ("config", "tp", "words"),
    [
        (SMALL, 3, "choose a --tp that divides it"),
        (SMALL | {"hidden_size": 0}, 1, "hidden_size is 0"),
        (SMALL | {"dtype": "float64"}, 1, "unknown dtype"),
        (SMALL | {"vocab_size": 10**30}, 1, "cannot run this model"),
        ({"model_type": "t5"}, 1, "encoder-decoder"),
        ({}, 1, "lacks hidden_size"),
    ],
)
def test_bad_input(config, tp, words):
    with pytest.raises(BadInput, match=words):
        Traced(config, tp)


def test_too_many_modules_are_refused(monkeypatch):
    monkeypatch.setattr("tuner.workloads.meta_model.build._MAX_MODULES", 20)
    with pytest.raises(BadInput, match="over 20 modules"):
        Traced(SMALL)


def test_a_model_with_any_value_in_any_field_is_read_or_refused():
    config = SMALL | {"model_type": "llama", "num_hidden_layers": 1}
    more = ("quantization_config", "per_layer_config", "layer_types", "num_experts", "sliding_window", "dtype")
    more += ("head_dim", "architectures", "is_causal", "text_config", "hidden_act", "max_position_embeddings")
    groups = ([1], {"a": {"weights": {"num_bits": 8, "strategy": []}, "input_activations": {"num_bits": 8}}})
    values = [10**400, float("inf"), "x", [1], {"0": 1}, *({"config_groups": each} for each in groups)]
    # `hf_model.read` refuses a huge number of layers.
    cases = [each for each in itertools.product((*config, *more), values) if each != ("num_hidden_layers", 10**400)]
    read = 0
    for name, value in cases:
        with contextlib.suppress(BadInput):
            read += bool(Traced(config | {name: value}, tokens=(1,), context=1).rows)
    assert 0 < read < len(cases)
