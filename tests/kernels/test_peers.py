"""The peers that stand for what a model would run, and those that are particular to Intel GPUs."""

import pytest
import torch
from torch.nn.attention import SDPBackend

from tests.kernels.support import assert_matches, wide
from tuner.workloads import mixed_suite, shapes
from tuner_kernels.attention.baselines import sdpa_backends
from tuner_kernels.attention.templates import attn, attn_decode
from tuner_kernels.backends import hardware_of
from tuner_kernels.gemm.reference import ACTIVATIONS, fused_epilogue
from tuner_kernels.gemm.templates import gemm


@pytest.mark.parametrize(
    ("template", "shape", "peer"),
    [
        (attn, "h=4,hkv=2,s=9,d=8,causal=1", "SDPA"),
        (attn, "h=4,hkv=2,s=9,d=8,causal=1,window=3", "SDPA"),
        (attn, "h=2,s=9,d=8,window=3", "SDPA"),
        (attn_decode, "h=4,hkv=2,sq=2,sk=9,d=8", "SDPA"),
        (attn_decode, "h=4,hkv=2,sk=9,d=8,window=9", "SDPA"),
        (gemm, "m=3,n=5,k=8,bias=1,act=swiglu", "torch/unfused"),
    ],
)
def test_a_models_own_code_is_a_peer_and_computes_the_same(template, shape, peer):
    inputs = template.inputs(shapes.parse(template, f"{shape},dtype=fp32"), torch.device("cpu"))
    expected = template.reference(*inputs)
    torch.testing.assert_close(template.peers(*inputs)[peer]().reshape(expected.shape), expected)


@pytest.mark.parametrize(
    ("template", "shape", "peer"),
    [
        (attn_decode, "b=2,h=4,hkv=2,sk=32,d=16,page=16,dtype=fp8", "tuner, bf16 cache"),
        (mixed_suite.TEMPLATE, "prefills=2,sq=20,past=5,decodes=2,sk=30,h=2,hkv=1,d=16", "tuner, two calls"),
    ],
)
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_our_own_ops_as_a_peer_compute_what_the_template_does(device, template, shape, peer):
    shape = shapes.parse(template, shape)
    inputs = template.inputs(shape, device)
    exact = template.reference(*wide(*inputs))
    assert_matches(template.peers(*inputs)[peer](), exact)
    assert_matches(template.launch(template.default_for(shape, hardware_of(device)), *inputs), exact)


def test_attention_on_xpu_is_compared_with_torchs_default_backend():
    backends = sdpa_backends(torch.device("xpu"))
    assert backends["oneDNN"] == SDPBackend.OVERRIDEABLE
    assert not backends.keys() & sdpa_backends(torch.device("cuda")).keys()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("act", ["relu", "gelu_tanh"])
def test_onednns_fused_gemm_computes_the_same(act):
    """torch registers this op for XPU and for the CPU, where it runs here."""
    torch.manual_seed(0)
    x, w, bias = torch.randn(64, 8), torch.randn(48, 8).T, torch.randn(48)
    peers = fused_epilogue(torch.device("xpu"), x, w, bias, act)
    assert list(peers) == ["oneDNN"]
    # Tight enough to tell the tanh form of GELU from the erf form.
    torch.testing.assert_close(peers["oneDNN"](), ACTIVATIONS[act](x @ w + bias), rtol=0, atol=2e-5)
