"""gpt-oss, whose attention has sinks, on our attention and after `accelerate`, against its eager attention."""

import copy
import pickle

import pytest
import torch

from tests.kernels.test_accelerate_training import use_rows
from tests.kernels.test_transformers import SIZES, assert_same, batch, transformers
from tests.kernels.test_transformers_training import called, gradients
from tuner_kernels import accelerate, register_with_transformers, undo_accelerate
from tuner_kernels.runtime import plans

pytestmark = pytest.mark.service

# One layer has a sliding window, and the other sees every key.
GPT_OSS = SIZES | {"num_hidden_layers": 2, "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2}


def build(device, implementation=None):
    register_with_transformers()
    torch.manual_seed(0)
    config = transformers.GptOssConfig(**GPT_OSS, attn_implementation=implementation)
    model = transformers.GptOssForCausalLM(config).to(device).eval()
    for layer in model.model.layers:
        # These are as large as the scores, so that a missing sink shows.
        layer.self_attn.sinks.data.copy_(torch.tensor([4.0, -1.0]))
    return model


def attention_alone(model):
    """Accelerate with `force`, and give the other layers back to torch, since the interpreter is slow."""
    undo_accelerate(accelerate(model, force=True).model.layers)
    undo_accelerate(model.lm_head)
    return model


@pytest.fixture(params=["tuner", "accelerated"])
def models(request, device):
    return build(device, "tuner") if request.param == "tuner" else attention_alone(build(device)), build(device)


@pytest.mark.parametrize(
    ("padding", "cache", "prefill"), [("none", "dynamic", "attn"), ("left", "static", "attn-varlen")]
)
def test_it_generates_the_same_logits(device, models, padding, cache, prefill):
    ids, mask = batch(device, padding)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    assert_same(
        *(each.generate(ids, attention_mask=mask, cache_implementation=cache, **options).logits for each in models)
    )
    assert called() == {prefill, "attn-decode"}


@pytest.mark.parametrize(("padding", "kernel"), [("none", "attn"), ("left", "attn-varlen")])
def test_it_has_the_same_gradients_also_of_its_sinks(device, models, padding, kernel):
    ids, mask = batch(device, padding)
    ours, stock = (gradients(model.train(), ids, attention_mask=mask) for model in models)
    assert_same(ours, stock)
    assert stock[1]["model.layers.0.self_attn.sinks"].abs().max() > 1e-3
    assert called() == {kernel, f"{kernel}-bwd"}


def test_what_our_attention_cannot_serve_is_eager(device):
    (ids, mask), stock = batch(device, "hole"), build(device)
    ours = pickle.loads(pickle.dumps(attention_alone(copy.deepcopy(stock))))
    with torch.no_grad():
        assert_same(*(model(ids, attention_mask=mask).logits for model in (ours, stock)))
        assert_same(*(model(ids, output_attentions=True).attentions for model in (ours, stock)))
    assert called() == set()
    assert undo_accelerate(ours).config._attn_implementation == "eager"


def test_output_attentions_in_the_config_is_set_before_accelerate(device):
    ours, ids = accelerate(build(device)), batch(device)[0]
    with pytest.raises(ValueError, match="tuner_eager"):
        ours.config.output_attentions = True
    undo_accelerate(ours).config.output_attentions = True
    assert_same(accelerate(ours)(ids).attentions, build(device)(ids, output_attentions=True).attentions)


@pytest.mark.parametrize(("ratio", "wins"), [(0.7, True), (0.4, False)])
def test_a_row_need_only_be_half_as_fast_as_sdpa(device, tmp_path, monkeypatch, ratio, wins):
    monkeypatch.setattr(plans, "enabled", True)
    use_rows(tmp_path, device, ("attn", "2x2x20x16,hkv=1,causal=1", ratio))
    with torch.no_grad():
        assert_same(*(model(batch(device)[0]).logits for model in (accelerate(build(device)), build(device))))
    assert called() == ({"attn"} if wins else set())
