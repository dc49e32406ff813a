import pytest
import torch
import torch.nn.functional as F

import tuner_kernels as tk
from tests.kernels.support import assert_matches

BF16 = torch.bfloat16


def sdpa(q, k, v, **options):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


def assert_like(ours, theirs):
    assert ours.dtype == theirs.dtype
    assert_matches(ours, theirs.double(), BF16)


@pytest.mark.parametrize("residual_dtype", [None, BF16, torch.float16, torch.float32])
def test_gemm_gives_what_linear_gives(device, residual_dtype):
    x, weight, bias = (torch.randn(size, device=device) for size in ((5, 32), (16, 32), (16,)))
    residual = residual_dtype and torch.randn(5, 16, device=device).to(residual_dtype)
    with torch.autocast(device.type, BF16):
        expected = F.linear(x.to(BF16), weight, bias)
        ours = tk.fused_gemm(x.to(BF16), weight.T, bias=bias, residual=residual)
    assert_like(ours, expected if residual is None else expected + residual)
    with pytest.raises(TypeError, match="must match"):
        tk.fused_gemm(x.to(BF16), weight.T)


def test_int8_operands_are_not_cast(device):
    a = torch.randint(-100, 100, (4, 32), dtype=torch.int8, device=device)
    with torch.autocast(device.type, BF16):
        ours = tk.fused_gemm(a, a.T, out_dtype=torch.int32)
    assert torch.equal(ours.cpu(), a.cpu().int() @ a.cpu().int().T)


def test_attention_gives_what_sdpa_gives(device):
    q, k, v = torch.randn(3, 1, 6, 1, 16, device=device)
    v, offsets = v.to(BF16), torch.tensor([0, 6], dtype=torch.int32, device=device)
    with torch.autocast(device.type, BF16):
        expected = sdpa(q, k, v)
        assert_like(tk.flash_attn_func(q, k, v), expected)
        assert_like(tk.flash_attn_with_kvcache(q, k, v), expected)
        assert_like(tk.flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 6, 6), expected[0])


def test_a_cache_is_appended_to_in_its_own_dtype(device):
    q, k, v = torch.randn(3, 1, 1, 1, 16, device=device).to(BF16)
    k_cache, v_cache = torch.randn(2, 1, 8, 1, 16, device=device)
    with torch.autocast(device.type, BF16):
        ours = tk.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=7)
        assert_like(ours, sdpa(q, k_cache, v_cache))
    assert torch.equal(k_cache[:, 7:], k.float())


@pytest.mark.service
def test_a_compiled_op_follows_autocast(device):
    x, weight = torch.randn(2, 16, 16, device=device)
    compiled = torch.compile(lambda x: tk.fused_gemm(x, weight), backend="aot_eager", fullgraph=True)
    assert compiled(x).dtype == torch.float32
    with torch.autocast(device.type, BF16):
        assert_like(compiled(x), x @ weight)
