"""Tiny random transformers models train on our ops as they do on torch's."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.kernels.test_accelerate_training import use_rows
from tests.kernels.test_transformers import assert_same, batch, build, packed_positions, pair, transformers
from tuner_kernels import accelerate, register_with_transformers
from tuner_kernels.integrations import transformers_compiled
from tuner_kernels.runtime import lookup, plans

pytestmark = pytest.mark.service

DENSE, VARLEN = {"attn": 1, "attn-bwd": 1}, {"attn-varlen": 1, "attn-varlen-bwd": 1}


@pytest.fixture(autouse=True)
def registered():
    register_with_transformers()


def called():
    return {choice.kernel for choice in lookup.choices.values()}


def gradients(model, ids, **inputs):
    """Return the loss on the tokens that follow a real one, and each parameter's gradient."""
    real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
    model.zero_grad()
    loss = model(ids, labels=ids.where(real & real.roll(1, 1), -100), **inputs).loss
    loss.backward()
    return loss.detach(), {name: x.grad for name, x in model.named_parameters()}


def test_a_small_llama_trains_for_20_steps_as_with_sdpa(device):
    stock, ours = (build("llama", device, name, initializer_range=0.1).train() for name in ("sdpa", "tuner"))
    accelerate(ours, force=True)
    texts, losses = batch(device)[0][:, None, :12], []
    for model in (ours, stock):
        optimiser = torch.optim.AdamW(model.parameters(), 1e-2)
        losses.append([])
        for step in range(20):
            losses[-1].append(gradients(model, texts[step % 2])[0].item())
            optimiser.step()
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert losses[0][-1] < losses[0][1] / 4
    assert called() == {"attn", "attn-bwd", "gemm"}


@pytest.mark.parametrize(
    ("name", "padding", "kernel"),
    [
        ("llama", "left", "attn-varlen"),
        ("llama", "right", "attn"),
        ("mistral", "packed", "attn-varlen"),
        ("gemma2", "none", "attn"),
        ("modernbert", "right", "attn-varlen"),
    ],
)
def test_padded_packed_windowed_and_capped_batches(device, name, padding, kernel):
    ids, mask = batch(device, "none" if padding == "packed" else padding)
    inputs = {"attention_mask": mask}
    if padding == "packed":
        inputs = {"position_ids": packed_positions(device), "use_cache": False}
    assert_same(*(gradients(model, ids, **inputs) for model in pair(name, device)))
    assert called() == {kernel, f"{kernel}-bwd"}


@pytest.mark.parametrize(("padding", "kernel"), [(None, "attn"), ("left", "attn-varlen")])
def test_a_few_tokens_after_a_cache_have_gradients(device, padding, kernel):
    (ids, mask), found = batch(device, padding or "none"), []
    for model in pair("llama", device):
        cache = transformers.DynamicCache(config=model.config)
        cache.update(*(prefix := torch.linspace(-1, 1, 1088, device=device).requires_grad_()).view(2, 2, 1, 17, 16), 0)
        logits = model(ids[:, 17:], attention_mask=mask if padding else None, cache=cache).logits
        found.append(torch.autograd.grad(logits.square().mean(), [prefix, *model.parameters()]))
    assert_same(*found)
    assert called() == {kernel, f"{kernel}-bwd"}


def test_checkpointing_and_autocast_with_tied_embeddings(device):
    stock = build("llama", device, "sdpa", initializer_range=0.1, tie_word_embeddings=True).train()
    ours, ids, found = accelerate(copy.deepcopy(stock), force=True), batch(device)[0][:1], []
    for model in (ours, stock):
        model.activation_checkpointing_enable()
        with torch.autocast(device.type, torch.float16):
            loss = model(ids, labels=ids).loss
        found.append(torch.autograd.grad(loss, list(model.parameters())))
    for actual, expected in zip(*found, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-2 * expected.abs().max())
    assert {choice.shape["dtype"] for choice in lookup.choices.values()} == {"fp16"}
    calls = {choice.kernel: choice.calls for choice in lookup.choices.values()}
    assert (calls["attn"], calls["attn-bwd"]) == (2, 1)


def test_attention_dropout_stays_with_torch(device):
    stock, found = build("llama", device, "sdpa", attention_dropout=0.5).train(), []
    for model in (accelerate(copy.deepcopy(stock), force=True), stock):
        torch.manual_seed(1)
        found.append(gradients(model, batch(device)[0][:1]))
    assert_same(*found)
    assert called() == {"gemm"}


@pytest.mark.parametrize(("forward", "backward", "wins"), [(0.9, 1.4, True), (1.2, 0.7, False), (1.2, None, False)])
def test_attention_is_ours_if_its_forward_and_backward_win_in_sum(
    device, tmp_path, monkeypatch, forward, backward, wins
):
    monkeypatch.setattr(plans, "enabled", True)
    shape, stock = "2x2x20x16,hkv=1,causal=1", build("llama", device, "sdpa").train()
    use_rows(tmp_path, device, ("attn", shape, forward), ("attn-bwd", shape, backward))
    assert_same(*(gradients(model, batch(device)[0]) for model in (accelerate(copy.deepcopy(stock)), stock)))
    assert called() == ({"attn", "attn-bwd"} if wins else set())


def compiled(model, device):
    torch.compiler.reset()
    # Inductor takes a minute to build C++ for the CPU.
    model.compile(fullgraph=True, backend="aot_eager" if device.type == "cpu" else "inductor")
    return model


def calls_of_a_step(ours, stock, ids, **inputs):
    """Compare a step's gradients, with a loss on padding too, and return how often each of our kernels ran."""
    lookup.clear_choices()
    losses = (model(ids, labels=ids, use_cache=False, **inputs).loss for model in (ours, stock))
    assert_same(*map(torch.autograd.grad, losses, ([*model.parameters()] for model in (ours, stock))))
    assert not transformers_compiled._graphs
    return {choice.kernel: choice.calls for choice in lookup.choices.values()}


def test_a_compiled_step_is_one_graph_that_uses_the_dense_rows_unless_it_is_padded(device, tmp_path):
    shape, stock = "2x2x20x16,hkv=1,causal=1,window=5", build("mistral", device, "sdpa").train()
    use_rows(tmp_path, device, ("attn", shape, 1.2), ("attn-bwd", shape, 1.2))
    ours = compiled(accelerate(copy.deepcopy(stock)), device)
    for padding in ("none", "left", "right", "hole"):
        ids, mask = batch(device, padding)
        assert calls_of_a_step(ours, stock, ids, attention_mask=mask) == (DENSE if padding == "none" else {})


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_compiled_step_is_one_graph_that_runs_the_dense_kernels_unless_it_is_packed(device, accelerated):
    ours, stock = (model.train() for model in pair("llama", device))
    ours = compiled(accelerate(copy.deepcopy(stock), force=True) if accelerated else ours, device)
    ids, packed = batch(device)[0][:1], packed_positions(device)[:1]
    whole = torch.arange(ids.shape[1], device=device)[None]
    for positions, wanted in ((whole, DENSE), (packed, {} if accelerated else VARLEN)):
        calls = calls_of_a_step(ours, stock, ids, position_ids=positions)
        assert bool(calls.pop("gemm", 0)) == accelerated and calls == wanted


def test_an_exported_model_does_not_choose_its_kernel_on_the_host(device):
    ours, (ids, mask) = build("llama", device, "tuner"), batch(device, "left")
    program = str(torch.export.export(ours, (ids,), {"attention_mask": mask, "use_cache": False}, strict=True))
    assert "torch.ops.tuner.attn_varlen" in program and "torch.ops.tuner_transformers" not in program


def test_the_compiled_op_runs_again_if_the_memory_that_its_graph_reads_is_reused(device):
    q, k, v = (torch.randn(1, 6, 2, 16, device=device, requires_grad=True) for _ in range(3))
    mask, found = torch.ones(6, 6, dtype=torch.bool, device=device).triu(), []
    for reused in (False, True):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.clone() if x.dim() == 4 else x, lambda x: x):
            out = transformers_compiled.dense_or_masked(buffer := q * 2, k, v, torch.tensor(False), mask, (-1, 0), None)
        buffer.data.add_(reused)
        found.append(torch.autograd.grad(out.square().sum(), (q, k, v)))
    assert_same(*found)


def test_a_second_derivative_works_with_torchs_math_attention(device):
    stock, found = build("llama", device, "sdpa", initializer_range=0.1).train(), []
    ours, ids = accelerate(copy.deepcopy(stock), force=True), batch(device)[0][:1, :6]
    for model in (ours, stock):
        weight = model.model.layers[0].self_attn.q_proj.weight
        with sdpa_kernel(SDPBackend.MATH):
            (first,) = torch.autograd.grad(model(ids, labels=ids).loss, weight, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), weight))
    assert_same(*found)
    assert called() == {"gemm"}
