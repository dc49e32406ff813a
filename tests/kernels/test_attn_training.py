"""Attention's backward pass among torch's other features, and the configs that it runs."""

import functools
import itertools
import sys

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.kernels.backward_support import assert_gradients_match, attend_batch, attend_packed, forced_config
from tests.kernels.support import wide
from tests.support import python, store_winner, tuner
from tuner.backends.triton_hooks import intercepted
from tuner.benchmark.accuracy import AccuracyCheck
from tuner.workloads import shapes
from tuner_kernels import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    segment_attention,
    use_table,
)
from tuner_kernels.attention.inputs import ScoreOptions
from tuner_kernels.attention_backward.templates import attn_bwd, attn_varlen_bwd
from tuner_kernels.backends import hardware_of
from tuner_kernels.runtime import dispatch, plans


def offsets(q):
    return torch.arange(2, device=q.device) * q.shape[0]


def tagged(q, k, v, sinks, **options):
    tags, cu = torch.arange(q.shape[0], device=q.device) // 4, offsets(q)
    return segment_attention(q, k, v, tags, tags, cu, cu, q.shape[0], mask="lower", **options) + sinks[:, None].to(q)


def packed(q, k, v, sinks, **options):
    cu = offsets(q)
    return flash_attn_varlen_func(q, k, v, cu, cu, q.shape[0], q.shape[0], causal=True, sinks=sinks, **options)


def dense(q, k, v, sinks, **options):
    return flash_attn_func(q[None], k[None], v[None], causal=True, sinks=sinks, **options)[0]


every_op = pytest.mark.parametrize("op", [dense, packed, tagged])


def leaves(device, tokens=12, dtype=torch.float32, h=1, d=16):
    sizes = (tokens, h, d), (tokens, 1, d), (tokens, 1, d), (h,)
    return [torch.randn(size, device=device, dtype=dtype, requires_grad=True) for size in sizes]


def gradients(function, inputs):
    copies = [x.detach().requires_grad_() for x in inputs]
    function(*copies).float().square().sum().backward()
    return [x.grad for x in copies]


def default_config(template, text, device):
    return template.default_for(shapes.parse(template, text), hardware_of(device))


def launches(call):
    """Each kernel's name and arguments."""
    seen = []
    with intercepted(lambda kernel, kwargs, run: seen.append((kernel.__name__, kwargs)) or run()):
        call()
    return seen


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("op", "backend"),
    [
        (packed, "aot_eager"),
        pytest.param(tagged, "aot_eager", marks=pytest.mark.service),
        pytest.param(dense, "inductor", marks=pytest.mark.service),
    ],
)
def test_a_step_compiles_whole(device, op, backend, fresh_compiler):
    compiled = torch.compile(op, fullgraph=True, backend=backend)
    # The second length recompiles with symbolic sizes.
    for tokens in (12,) if op is packed else (12, 20):
        inputs = leaves(device, tokens)
        torch.testing.assert_close(gradients(compiled, inputs), gradients(op, inputs))


@pytest.mark.service
def test_one_tensor_as_q_k_and_v_and_a_gradient_of_the_lse_compile(device, fresh_compiler):
    def step(x):
        out, lse = flash_attn_func(x[None], x[None], x[None], return_attn_probs=True)
        return checkpoint(lambda y: flash_attn_func(y, y, y), out, use_reentrant=False) * lse.mT[..., None]

    inputs = leaves(device)[:1]
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled, inputs), gradients(step, inputs))


@every_op
def test_autocast_computes_in_its_dtype_and_returns_gradients_in_the_inputs_own(device, op):
    inputs = leaves(device)
    with torch.autocast(device.type, torch.float16):
        found = gradients(op, inputs)
    expected = gradients(op, [*(x.half() for x in inputs[:3]), inputs[3]])
    assert {x.dtype for x in found} == {torch.float32}
    torch.testing.assert_close([x.half() for x in found[:3]], expected[:3], rtol=2e-2, atol=2e-2)
    assert all(torch.equal(x, x.half().float()) for x in found[:3])


def keep_attention(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op.namespace == "tuner" else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("op", [dense, packed])
@pytest.mark.parametrize(
    ("options", "forward_passes"),
    [
        ({"use_reentrant": True}, 2),
        ({"use_reentrant": False}, 2),
        ({"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(keep_attention)}, 1),
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_checkpointing_gives_the_same_gradients(device, op, options, forward_passes):
    inputs, found = leaves(device), []
    seen = launches(lambda: found.extend(gradients(functools.partial(checkpoint, op, **options), inputs)))
    assert sum(name.endswith("_attention_kernel") for name, _ in seen) == forward_passes
    assert all(map(torch.equal, found, gradients(op, inputs)))


@every_op
@pytest.mark.parametrize("asked_of", [None, "op", "torch"])
def test_a_deterministic_call_never_runs_atomics(device, op, asked_of):
    inputs = leaves(device)
    loss = op(*inputs, deterministic=asked_of == "op").sum()
    torch.use_deterministic_algorithms(asked_of == "torch")
    try:
        with forced_config(default_config(attn_bwd, "h=1,s=12,d=16,dtype=fp32", device) | {"ATOMIC": 1}):
            seen = dict(launches(loss.backward))
    finally:
        torch.use_deterministic_algorithms(False)
    assert seen["attention_dkdv_kernel"]["ATOMIC"] == seen["attention_dq_kernel"]["ZERO_DQ"] == (asked_of is None)


@pytest.mark.gpu
@every_op
def test_deterministic_gradients_are_the_same_bits_on_every_run(gpu, op):
    inputs = leaves(gpu, 4096, torch.bfloat16, h=8, d=128)
    loss = op(*inputs, deterministic=True).float().square().sum()
    with forced_config(default_config(attn_bwd, "h=8,hkv=1,s=4096,d=128", gpu) | {"ATOMIC": 1, "SPLITS": 2}):
        first, *others = (torch.autograd.grad(loss, inputs, retain_graph=True) for _ in range(20))
    assert all(all(map(torch.equal, each, first)) for each in others)


@pytest.mark.parametrize(
    ("template", "text", "op"),
    [(attn_bwd, "s=12,causal=1", dense), (attn_varlen_bwd, "lengths=12,mask=tags-lower", tagged)],
    ids=["dense", "tagged"],
)
def test_the_backward_pass_runs_its_own_row_and_ignores_the_forward_override(device, tmp_path, template, text, op):
    shape = shapes.parse(template, f"{text},h=1,d=16,dtype=fp32")
    row = template.default_for(shape, hardware_of(device)) | {"PEEL": 0, "BLOCK_N": 32, "DQ_BLOCK_M": 32}
    rules, name = shapes.key_rules(template), hardware_of(device).name
    store_winner(tmp_path / "t.db", shape, row, rules=rules, kernel=template.name, device=name)
    tuner("export", "--db", tmp_path / "t.db", "--out", tmp_path / "t.json", "--device", "none")
    use_table(tmp_path / "t.json")
    seen = launches(lambda: op(*leaves(device), config={"BLOCK_N": 16}).sum().backward())
    tiles = [kwargs["BLOCK_N"] for name, kwargs in seen if name.endswith(("_attention_kernel", "dkdv_kernel"))]
    assert tiles == [16, 32]


def test_a_deterministic_call_runs_the_default_in_place_of_a_row_with_atomics(device, tmp_path):
    shape, hardware = shapes.parse(attn_bwd, "s=12,causal=1,h=1,d=16,dtype=fp32"), hardware_of(device)
    default, rules = attn_bwd.default_for(shape, hardware), shapes.key_rules(attn_bwd)
    row = default | {"ATOMIC": 1, "PEEL": 1 - default["PEEL"]}
    store_winner(tmp_path / "t.db", shape, row, rules=rules, kernel="attn-bwd", device=hardware.name)
    tuner("export", "--db", tmp_path / "t.db", "--out", tmp_path / "t.json", "--device", "none")
    use_table(tmp_path / "t.json")
    for deterministic, expected in ((False, row), (True, default)):
        seen = dict(launches(dense(*leaves(device), deterministic=deterministic).sum().backward))
        assert all(seen["attention_dkdv_kernel"][knob] == expected[knob] for knob in ("ATOMIC", "PEEL"))


@every_op
def test_a_repeated_backward_pass_runs_from_a_plan(device, op, monkeypatch):
    inputs, runs, run = leaves(device, h=2), [], dispatch.run
    expected = gradients(op, inputs)
    monkeypatch.setattr(plans, "enabled", True)
    gradients(op, inputs), gradients(op, inputs)
    monkeypatch.setattr(dispatch, "run", lambda *args: runs.append(args) or run(*args))
    assert all(map(torch.equal, gradients(op, inputs), expected))
    assert runs == []


@pytest.mark.parametrize(("b", "sq", "sk"), [(0, 3, 3), (1, 0, 3), (1, 3, 0)])
def test_empty_inputs_have_zero_gradients_and_sinks_alone_make_the_lse(device, b, sq, sk):
    q, k, v = (torch.randn(b, length, 2, 16, device=device, requires_grad=True) for length in (sq, sk, sk))
    sinks = torch.randn(2, device=device, requires_grad=True)
    out, lse = flash_attn_func(q, k, v, sinks=sinks, return_attn_probs=True)
    (out.sum() + lse.sum()).backward()
    assert all(torch.equal(x.grad, torch.zeros_like(x)) for x in (q, k, v))
    assert sinks.grad.tolist() == [b * sq] * 2


def test_sinks_alone_can_be_trained(device):
    q, k, v, sinks = leaves(device)
    q, k, v = (x.detach() for x in (q, k, v))
    exact = gradients(
        lambda x: attend_batch(*wide(q[None], k[None], v[None]), ScoreOptions(0.25, right=0), x)[0], wide(sinks)
    )
    assert_gradients_match(gradients(functools.partial(dense, q, k, v), [sinks]), exact, torch.float32)


def fp8(x):
    return x.detach().to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda q, k, v, s: dense(q, k, v, s, out=torch.empty_like(q[None])), "with out has no backward pass"),
        (lambda q, k, v, s: packed(q, fp8(k), fp8(v), s), "with fp8 inputs has no backward pass"),
        (lambda q, k, v, s: packed(q, k[None], v[None], s, block_table=offsets(q)[None, :1]), "page_table has no"),
        (lambda q, k, v, s: flash_attn_with_kvcache(q[None], k[None], v[None]), "no backward pass"),
        (lambda q, k, v, s: dense(q, k, v, None, alibi_slopes=s), "alibi_slopes requires a gradient.*detach it"),
        (lambda q, k, v, s: dense(q, k, v, s, softmax_scale=s[0]), "softmax_scale and softcap get no gradient"),
        (lambda q, k, v, s: dense(q, k, v, s, dropout_p=0.1), "dropout_p is not supported"),
    ],
)
def test_what_has_no_backward_pass_says_so(device, call, words):
    with pytest.raises(NotImplementedError, match=words):
        call(*leaves(device, dtype=torch.float16))


def test_a_second_derivative_raises_and_a_first_with_create_graph_does_not(device):
    inputs = leaves(device)
    first = torch.autograd.grad(dense(*inputs).sum(), inputs, create_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(dense(*inputs).sum(), inputs)))
    with pytest.raises(NotImplementedError, match="no double backward"):
        (first[0].square().sum() + inputs[0].sum()).backward()


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (attn_bwd, "b=2,h=4,hkv=2,s=72,d=64,causal=1"),
        (attn_bwd, "h=4,hkv=2,sq=40,sk=72,d=64,window=9"),
        pytest.param(attn_varlen_bwd, "lengths=200/9/70,h=2,d=64,mask=causal", marks=pytest.mark.gpu),
    ],
    ids=["causal", "window", "packed"],
)
def test_the_peers_and_the_reference_compute_the_true_gradients(device, template, text):
    if template is attn_varlen_bwd and device.type != "cuda":
        pytest.skip("torch's packed attention has a backward pass only on NVIDIA")
    inputs = template.inputs(shapes.parse(template, f"{text},dtype=fp16"), device)
    q, k, v, outputs, packing, _, options = inputs
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    if packing:
        sequences = [[slice(*ends)] * 2 for ends in itertools.pairwise(packing.cu_q.tolist())]
    out, _ = attend_packed(*exact, sequences, options) if packing else attend_batch(*exact, options)
    exact, peers = torch.autograd.grad(out, exact, outputs.dout.double()), template.peers(*inputs)
    outputs.out.copy_(out.detach())
    assert_gradients_match(template.reference(*inputs), exact, torch.float16)
    for name in peers if device.type == "cuda" else ["SDPA"]:
        for _ in range(2):
            assert_gradients_match(peers[name](), exact, torch.float16)


@pytest.mark.parametrize("text", ["h=2,s=1,d=64", "h=2,sq=9,sk=1,d=64,dtype=fp32"])
def test_the_tuners_check_is_tight_where_each_query_sees_one_key(device, text):
    check = AccuracyCheck(attn_bwd, shapes.parse(attn_bwd, text), device, seed=0, float64=True)
    dq, dk, dv = attn_bwd.launch(default_config(attn_bwd, text, device), *check.inputs)
    assert check.mismatch((dq, dk, dv)) is None
    assert check.mismatch((dq * 1.1, dk, dv)) and check.mismatch((dq, dk * 1.1, dv))


@pytest.mark.service
def test_it_builds_for_hopper_without_spills_or_serialised_mmas_and_runs_from_a_plan(tmp_path):
    code = f"from tests.kernels import backward_build; backward_build.main({str(tmp_path)!r})"
    assert python(code, TRITON_INTERPRET="0", PYTHONPATH=":".join(sys.path)) == "ok\n"
