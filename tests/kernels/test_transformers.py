"""Tiny random models on our attention, against the same weights on transformers' own."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tuner_kernels.integrations.transformers import register_with_transformers
from tuner_kernels.runtime import dispatch

transformers = pytest.importorskip("transformers", minversion="5.27")

SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    # Large weights make sharp attention, in which one wrong key shows.
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
MODELS = {
    "llama": ("LlamaForCausalLM", {}),
    "mistral": ("MistralForCausalLM", {"sliding_window": 5}),
    "gemma2": (
        "Gemma2ForCausalLM",
        {"num_hidden_layers": 2, "sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    ),
    "bert": ("BertForMaskedLM", {}),
    "modernbert": (
        "ModernBertForMaskedLM",
        {"local_attention": 6, "layer_types": ["sliding_attention"], "cls_token_id": 1, "sep_token_id": 2},
    ),
    "bloom": ("BloomForCausalLM", {}),
}
TOKENS = 20
PADDING = {"none": slice(0), "left": slice(7), "right": slice(13, None), "hole": slice(4, 6)}


@pytest.fixture(autouse=True)
def registered():
    register_with_transformers()
    with torch.no_grad():
        yield


@pytest.fixture
def launched(monkeypatch):
    monkeypatch.setattr("tuner_kernels.runtime.plans.enabled", False)  # a plan launches without `run`
    names, run = [], dispatch.run
    monkeypatch.setattr(dispatch, "run", lambda template, *args: names.append(template.name) or run(template, *args))
    return names


def build(name, device, implementation="tuner", **settings):
    kind, own = MODELS[name]
    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    return kind(kind.config_class(**SIZES | own | settings, attn_implementation=implementation)).to(device).eval()


def pair(name, device):
    return build(name, device), build(name, device, "eager" if name == "gemma2" else "sdpa")


def batch(device, padding="none"):
    ids = torch.randint(1, 32, (2, TOKENS), generator=torch.Generator().manual_seed(0)).to(device)
    mask = torch.ones_like(ids)
    mask[1, PADDING[padding]] = 0
    return ids, mask


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-4, atol=2e-4)


def cache_for(model, kind):
    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=TOKENS + 4)
    return transformers.DynamicCache(config=model.config)


@pytest.mark.parametrize(
    ("name", "padding", "op"),
    [
        ("llama", "none", "attn"),
        ("llama", "left", "attn-varlen"),
        ("llama", "right", "attn"),
        ("gemma2", "left", "attn-varlen"),
        ("bert", "right", "attn-varlen"),
        ("modernbert", "right", "attn-varlen"),
    ],
)
def test_prefill(name, padding, op, device, launched):
    ids, mask = batch(device, padding)
    ours, theirs = (model(ids, attention_mask=mask).logits for model in pair(name, device))
    assert_same(ours[mask.bool()], theirs[mask.bool()])
    assert ours.isfinite().all()
    assert set(launched) == {op}


@pytest.mark.parametrize(("name", "cache"), [("llama", "dynamic"), ("llama", "static"), ("mistral", "dynamic")])
def test_generation(name, cache, device, launched):
    ids, mask = batch(device, "left")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    ours, theirs = (
        model.generate(ids, attention_mask=mask, cache_implementation=cache, **options).logits
        for model in pair(name, device)
    )
    assert_same(ours, theirs)
    assert launched == ["attn-varlen", "attn-decode", "attn-decode"]


@pytest.mark.parametrize(
    ("name", "cache", "padding"),
    [("llama", "static", None), ("llama", "dynamic", "left"), ("mistral", "static", "left")],
)
def test_prefill_in_chunks(name, cache, padding, device):
    ids, mask = batch(device, padding or "none")
    model, peer = pair(name, device)
    past = cache_for(model, cache)
    chunks = [
        model(ids[:, start:end], attention_mask=mask[:, :end] if padding else None, cache=past).logits
        for start, end in ((0, 3), (3, TOKENS))
    ]
    assert_same(torch.cat(chunks, 1)[mask.bool()], peer(ids, attention_mask=mask).logits[mask.bool()])


def packed_positions(device):
    return torch.tensor([[*range(8), 0, *range(11)], [*range(TOKENS)]], device=device)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_packed_sequences(name, device, launched, monkeypatch):
    monkeypatch.setattr("tuner_kernels.integrations.transformers_mask._MAX_PAIRS_AT_ONCE", 300)
    inputs = {"input_ids": batch(device)[0], "position_ids": packed_positions(device), "use_cache": False}
    assert_same(*(model(**inputs).logits for model in pair(name, device)))
    assert launched == ["attn-varlen"]


def test_a_decode_step_reads_nothing_from_the_device(device):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert torch.Tag.data_dependent_output not in op.tags, op
            return op(*args, **kwargs or {})

    (ids, mask), model = batch(device, "left"), build("llama", device)
    past = cache_for(model, "static")
    past.update(*torch.randn(2, 2, 1, TOKENS - 1, 16, device=device), 0)
    with Watch(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "tolist", None)
        model(ids[:, -1:], attention_mask=mask, cache=past)


def test_a_model_traces_whole(device):
    ids, (model, peer) = batch(device)[0], pair("mistral", device)
    traced = torch.compile(model, fullgraph=True, backend="eager")
    inputs = {"position_ids": packed_positions(device)[:1, 5:11], "use_cache": False}
    assert_same(traced(ids[:1, :6], **inputs).logits, peer(ids[:1, :6], **inputs).logits)


def test_autocast(device):
    with torch.autocast(device.type, torch.float16):
        ours, theirs = (model(batch(device)[0][:1]).logits for model in pair("llama", device))
    torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("causal", [False, True])
def test_a_layer_with_no_mask_does_as_sdpa_does(causal, device):
    q, k, v = (torch.randn(1, 1, s, 16, device=device) for s in (3, 7, 7))
    functions = transformers.AttentionInterface()
    assert_same(*(functions[name](None, q, k, v, None, is_causal=causal)[0] for name in ("tuner", "sdpa")))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"attention_mask": batch("cpu", "hole")[1]}, "holes"),
        ({"attention_mask": torch.ones(2, 1, TOKENS, TOKENS, dtype=torch.bool)}, "custom attention mask"),
        ({"output_attentions": True}, "output_attentions"),
        ({"position_bias": torch.zeros(1)}, "bias"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 20, 40])}, "position_ids"),
    ],
)
def test_what_cannot_be_computed_is_refused(inputs, message):
    with pytest.raises(NotImplementedError, match=message):
        build("llama", "cpu")(batch("cpu")[0], **inputs)


def test_dropout_is_refused():
    ids, model = batch("cpu")[0], build("llama", "cpu", attention_dropout=0.1)
    with pytest.raises(NotImplementedError, match="dropout"):
        model.train()(ids)


def test_a_hole_fails_a_decode_step_too():
    (ids, mask), model = batch("cpu", "hole"), build("llama", "cpu")
    past = cache_for(model, "dynamic")
    past.update(*torch.zeros(2, 2, 1, TOKENS - 1, 16), 0)
    with pytest.raises(RuntimeError, match="pad on the left"):
        model(ids[:, -1:], attention_mask=mask, cache=past)


@pytest.mark.parametrize(
    "overlay",
    [
        {"or_mask_function": lambda b, h, i, j: (i == 3) & (j == 9)},
        {"block_sequence_ids": torch.tensor([[-1] * 16 + [0] * 4])},
    ],
)
def test_a_pattern_laid_over_the_mask_is_refused(overlay):
    config = build("llama", "cpu").config
    with pytest.raises(NotImplementedError, match="pattern"):
        transformers.masking_utils.create_causal_mask(config, torch.empty(1, TOKENS, 0), None, None, **overlay)


def test_a_model_with_attention_of_its_own_does_not_lose_its_mask():
    with pytest.raises((NotImplementedError, AttributeError), match="as a tensor"):
        build("bloom", "cpu")(batch("cpu")[0])


def test_registering_says_what_is_wrong(monkeypatch):
    with pytest.raises(ValueError, match="meaning of its own"):
        register_with_transformers("my_flash")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install"):
        register_with_transformers()
