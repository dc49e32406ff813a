"""The gradients of `fused_gemm`."""

import random
import sys
import weakref

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.kernels.support import LIMITS, scattered, seeds
from tests.kernels.test_gemm import exact, sample
from tests.support import python
from tuner.benchmark.accuracy import nan_filled_allocations
from tuner.workloads import shapes
from tuner_kernels import fused_gemm
from tuner_kernels.common.dtypes import DTYPES
from tuner_kernels.gemm.backward import backward_shapes
from tuner_kernels.gemm.reference import ACTIVATIONS
from tuner_kernels.gemm.templates import gemm
from tuner_kernels.runtime import lookup, plans


def leaves(device, *sizes, dtype=torch.float32):
    return [torch.randn(size, device=device, dtype=dtype, requires_grad=True) for size in sizes]


def random_tensors(rng, act, device):
    """Operands of any rank, layout and dtype, and some of the optional tensors."""
    dtype, (m, n, k) = rng.choice(list(DTYPES.values())), (rng.choice([1, 7, 16, 33, 80]) for _ in range(3))
    out_dtype, width = rng.choice([dtype, dtype, *DTYPES.values()]), n * (2 if act == "swiglu" else 1)
    lead = rng.choice([(), (), (2,), (2, 2)])
    batch = rng.choice([(), lead])
    rows = () if not lead and rng.random() < 0.2 else (*lead, m)

    def normal(dtype, *sizes, std=1.0):
        return scattered(rng, (std * torch.randn(sizes, device=device)).to(dtype))

    def matrix(*sizes, std=1.0):
        if len(sizes) > 1 and rng.random() < 0.5:
            return normal(dtype, *sizes[:-2], sizes[-1], sizes[-2], std=std).mT
        return normal(dtype, *sizes, std=std)

    def scale(*choices):
        return torch.empty(rng.choice([(), *choices]), device=device).uniform_(0.5, 1.5)

    tensors = {"a": matrix(*rows, k, std=0.5), "b": matrix(*batch, k, width, std=k**-0.5)}
    if batch and rng.random() < 0.3:
        tensors["b"] = matrix(k, width, std=k**-0.5).expand(*batch, k, width)
    if rng.random() < 0.6:
        tensors["bias"] = normal(rng.choice([dtype, torch.float32]), width)
    if rng.random() < 0.5:
        tensors["residual"] = normal(out_dtype, *rows, n)
    if rng.random() < 0.2:
        tensors |= {"scale_a": scale((*rows, 1)), "scale_b": scale((*batch, 1, width) if rows else (), (width,))}
    return tensors, out_dtype


@pytest.mark.parametrize("seed", seeds(72))
def test_random_calls_have_the_gradients_of_float64(device, seed):
    rng, act = random.Random(seed), list(ACTIVATIONS)[seed % len(ACTIVATIONS)]
    (tensors, out_dtype), pre = random_tensors(rng, act, device), rng.choice(["none", "none", "exp"])
    trained = [name for name in tensors if rng.random() < 0.8] or ["b"]
    ours = {name: x.detach().requires_grad_(name in trained) for name, x in tensors.items()}
    wide = {name: x.double().requires_grad_(name in trained) for name, x in tensors.items()}
    expected = exact(**wide, act=act, pre=pre)
    upstream = scattered(rng, torch.randn(expected.shape, device=device).to(out_dtype))
    if act == "relu":
        # Rounding decides which side of the kink such an element is on.
        before = exact(**wide | {"residual": None}, pre=pre)
        upstream = upstream * (before.abs() > 0.05)

    with nan_filled_allocations():
        out = fused_gemm(**ours, act=act, pre=pre, out_dtype=out_dtype)
        out.backward(upstream)

    expected.backward(upstream.double())
    roughest = max(tensors["a"].dtype, out_dtype, key=LIMITS.get)
    assert out.dtype == out_dtype
    for actual, wanted in ((out, expected), *((ours[name].grad, wide[name].grad) for name in trained)):
        assert actual.shape == wanted.shape
        # A lone value's terms may cancel, so its error is measured against their usual sum.
        size = wanted.abs().max().clamp_min(out.numel() ** 0.5 if wanted.numel() == 1 else 0)
        assert (actual - wanted).abs().max() <= LIMITS[roughest] * size


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_the_backward_gemms_have_the_listed_shapes_and_their_operands_layouts(device, layout, monkeypatch):
    monkeypatch.setattr(plans, "enabled", True)
    shape = shapes.complete(gemm, {"m": 5, "n": 16, "k": 24, "layout": layout, "bias": 1, "dtype": "fp16"})
    a, b, options = sample(shape, device)
    a, b = (x[0].requires_grad_() for x in (a, b))
    # The second step makes launch plans, and the third runs from them. A sum's gradient has strides of 0.
    steps = [torch.autograd.grad(fused_gemm(a, b, **options).sum(), (a, b)) for _ in range(3)]
    assert [choice.shape for choice in lookup.choices.values()] == [shape, *backward_shapes(shape)]
    assert [grad.stride() for grad in steps[0]] == [a.stride(), b.stride()]
    torch.testing.assert_close(steps[0], steps[2], atol=0, rtol=0)
    assert [len(each) for each in plans.cache.values()].count(1) >= 3


def test_a_frozen_weight_keeps_no_input_and_gets_no_gemm(device):
    (x,), weight = leaves(device, (5, 16)), torch.randn(8, 16, device=device)
    out = fused_gemm(hidden := x * 2, weight.T)
    kept = weakref.ref(hidden)
    del hidden
    assert kept() is None
    out.sum().backward()
    assert [choice.shape["layout"] for choice in lookup.choices.values()] == ["nt", "nn"]


@pytest.mark.parametrize("rows", [(5,), (2, 3), ()])
def test_the_output_can_be_changed_in_place(device, rows):
    x, w = leaves(device, (*rows, 16), (8, 16))
    grads = [torch.autograd.grad(y.relu_().sum(), (x, w)) for y in (fused_gemm(x, w.T), functional.linear(x, w))]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 16), (5, 0, 16), (5, 8, 0)])
def test_empty_operands(device, m, n, k):
    a, b, bias = inputs = leaves(device, (2, m, k), (k, n), (n,))
    outs = fused_gemm(a, b, bias=bias), a @ b + bias
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in outs))


def test_a_gradient_penalty_can_be_differentiated(device):
    x, w = leaves(device, (5, 16), (8, 16))

    def penalised(y):
        (grad,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), (x, w))

    expected = penalised(functional.silu(x @ w.T))
    torch.testing.assert_close(penalised(fused_gemm(x, w.T, act="silu")), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "name"), [("fp8", "a"), ("fp8", "scale_b"), ("int8", "bias")])
def test_a_quantised_gemm_refuses_gradients(device, dtype, name):
    a, b, options = sample({"m": 4, "n": 16, "k": 32, "bias": 1, "scales": "row", "dtype": dtype}, device)
    (options | {"a": a})[name].requires_grad_()
    with pytest.raises(NotImplementedError, match=f"{name} requires a gradient, and a GEMM in .*8.* has no backward"):
        fused_gemm(a, b, **options)


def block(x, up, down, bias):
    # The residual is the input itself, and one weight is both operands.
    hidden = fused_gemm(x, up.T, bias=bias, act="swiglu", residual=x)
    return fused_gemm(hidden, fused_gemm(down, down), residual=hidden, config={"GROUP_M": 2})


def torch_block(x, up, down, bias):
    hidden = ACTIVATIONS["swiglu"](functional.linear(x, up, bias)) + x
    return hidden @ (down @ down) + hidden


def assert_block_matches(function, device, autocast=False, rows=(2, 3)):
    inputs, found = leaves(device, (*rows, 16), (32, 16), (16, 16), (32,)), []
    for each in (function, torch_block):
        with torch.autocast(device.type, torch.float16, enabled=autocast):
            out = each(*inputs)
        out.square().mean().backward()
        found.append([out.detach(), *(x.grad for x in inputs)])
        for x in inputs:
            x.grad = None
    for actual, expected in zip(*found, strict=True):
        assert actual.dtype == expected.dtype
        torch.testing.assert_close(actual, expected, rtol=0, atol=(4e-3 if autocast else 1e-5) * expected.abs().max())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_and_autocast(device, reentrant, autocast):
    assert_block_matches(lambda *inputs: checkpoint(block, *inputs, use_reentrant=reentrant), device, autocast)


@pytest.mark.service
@pytest.mark.parametrize(("autocast", "checkpointed"), [(False, False), (True, True)])
def test_it_compiles_into_one_graph(device, autocast, checkpointed):
    torch.compiler.reset()
    function = (lambda *inputs: checkpoint(block, *inputs, use_reentrant=False)) if checkpointed else block
    # Inductor takes a minute to build C++ for the CPU.
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager" if device.type == "cpu" else "inductor")
    # The second shape makes the sizes dynamic, and the third has no views between the input and the GEMM.
    for rows in ((2, 3), (2, 5), (4,)):
        assert_block_matches(compiled, device, autocast, rows)


@pytest.mark.service
def test_a_compiled_frozen_weight_gets_no_gemm(device):
    (x,), weight = leaves(device, (2, 3, 16)), torch.randn(8, 16, device=device)
    torch.compiler.reset()
    torch.compile(fused_gemm, fullgraph=True, backend="aot_eager")(x, weight.T).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).expand_as(x))
    assert [choice.shape["layout"] for choice in lookup.choices.values()] == ["nt", "nn"]


@pytest.mark.gpu
def test_it_can_be_the_first_kernel_on_autograds_thread(gpu):
    """That thread may have no CUDA context yet. Loading a kernel would give it one, so this one is loaded before."""
    code = f"""
import torch, tuner_kernels
x, w, grad = (torch.ones(2048, 2048, dtype=torch.bfloat16, device="{gpu}") for _ in range(3))
tuner_kernels.fused_gemm(grad, w)
print(torch.autograd.grad(tuner_kernels.fused_gemm(x.requires_grad_(), w.T), x, grad)[0].unique().item())
"""
    assert python(code, PYTHONPATH=":".join(sys.path)) == "2048.0\n"
