"""The peers that are particular to Intel GPUs."""

import pytest
import torch
from torch.nn.attention import SDPBackend

from tuner_kernels.attention.baselines import sdpa_backends
from tuner_kernels.gemm.reference import ACTIVATIONS, fused_epilogue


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
