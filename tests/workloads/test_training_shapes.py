"""`--model --train`: the shapes of a training step."""

import json
from collections import Counter

import pytest
import torch

import tuner_kernels
from tests.support import tuner, tuner_json
from tests.workloads.test_meta_model import GPT2, GQA
from tuner import api
from tuner.errors import BadInput
from tuner.workloads import shapes
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import lookup

LLAMA = GQA | {"model_type": "llama", "dtype": "float16"}
GPT_OSS = LLAMA | {"model_type": "gpt_oss", "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2}


def listed(config, tp=1, tokens=(24,), context=12, train=True):
    """Return each (kernel, shape)'s count, and the notes."""
    from tuner.workloads.meta_model import passes

    found, notes = passes.trace(config, tp, tokens, context, train=train)
    return Counter({key(kernel, shape): count for kernel, shape, count in found}), " ".join(notes)


def key(kernel, shape):
    full = (
        shapes.parse(TEMPLATES[kernel], shape) if isinstance(shape, str) else shapes.complete(TEMPLATES[kernel], shape)
    )
    return kernel, tuple(sorted(full.items()))


@pytest.mark.service
@pytest.mark.parametrize(
    ("fields", "kernels", "note"),
    [
        (LLAMA, {"gemm", "attn", "attn-bwd"}, ""),
        (GPT2 | {"dtype": "float16", "n_layer": 1}, {"gemm"}, "set attn_pdrop to 0"),
        (GQA | {"model_type": "rwkv", "dtype": "float32"}, {"gemm"}, "only GEMM shapes"),
        (GPT_OSS | {"dtype": "float32"}, {"gemm", "attn", "attn-bwd"}, "experts to torch in training"),
    ],
)
def test_a_real_training_step_calls_exactly_the_listed_shapes(device, fields, kernels, note):
    import transformers

    (counts, notes), config = listed(fields), transformers.AutoConfig.for_model(**fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype).to(device)
    ids = torch.randint(1, 99, (2, 12), device=device)
    tuner_kernels.accelerate(model.train(), force=True)(ids, labels=ids).loss.backward()
    assert counts == {key(choice.kernel, choice.shape): choice.calls for choice in lookup.choices.values()}
    assert {kernel for kernel, _ in counts} == kernels and note in notes


@pytest.mark.service
def test_a_ranks_backward_shapes_follow_its_forward_ones_and_are_not_quantised():
    counts, notes = listed(LLAMA | {"quantization_config": {"quant_method": "fp8"}}, tp=2)
    # The down projection's input, 96 wide, is split.
    wanted = [("gemm", "24x64x48"), ("gemm", "24x48x64,layout=nn"), ("gemm", "64x48x24,layout=tn")]
    wanted += [(kernel, "2x2x12x16,hkv=1,causal=1") for kernel in ("attn", "attn-bwd")]
    assert [counts[key(kernel, f"{shape},dtype=fp16")] for kernel, shape in wanted] == [2] * 5
    assert "quantised layers have no backward pass" in notes


@pytest.mark.service
def test_gpt_oss_has_attention_shapes_for_both_kinds_of_layer():
    found = {(kernel, dict(shape).get("window")) for kernel, shape in listed(GPT_OSS, train=False)[0]}
    assert {("attn", 0), ("attn", 5), ("attn-decode", 0)} <= found


@pytest.mark.service
def test_the_command_runs_its_default_token_counts_as_sequences_of_the_context(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    found = tuner_json("shapes", "--model", tmp_path, "--train", "--context", 3000, "--kernel", "attn-bwd")
    assert [(row["shape"]["b"], row["shape"]["sq"]) for row in found] == [(1, 3000), (2, 3000)]


@pytest.mark.service
@pytest.mark.parametrize(
    ("tokens", "context", "batches", "note"),
    [
        ((), None, [(1, 1024), (1, 2048), (2, 2048), (4, 2048)], None),
        ((), 512, [(2, 512), (4, 512), (8, 512), (16, 512)], None),
        ((), 16384, [(1, 16384)], None),
        (
            (50, 60),
            20,
            [(2, 20), (3, 20)],
            "--tokens 50 is not a multiple of the sequence length, 20, so it is read as 40",
        ),
        ((8,), 20, [(1, 20)], "read as 20"),
        ((50, 5000), None, [(1, 50), (2, 2048)], "read as 4096"),
    ],
)
def test_every_step_has_whole_sequences_of_the_context(tokens, context, batches, note):
    counts, notes = listed(LLAMA | {"max_position_embeddings": 2048, "num_hidden_layers": 1}, 1, tokens, context)
    assert [(dict(shape)["b"], dict(shape)["sq"]) for kernel, shape in counts if kernel == "attn-bwd"] == batches
    assert note in notes if note else not notes


def test_train_needs_a_model(tmp_path):
    result = tuner("shapes", "--kernel", "gemm", "--shape", "8x8x8", "--train")
    assert result.exit_code == 2 and "--train is for a model's shapes" in result.stderr
    with pytest.raises(BadInput, match="--train is for a model's shapes"):
        api.search("gemm", "8x8x8", train=True, device="cpu", db=tmp_path / "t.db")
