"""A user's program that calls every public name of tuner_kernels, in Triton's interpreter.

Usage: TRITON_INTERPRET=1 python program.py TABLE
It checks each result against torch, and prints which config its own kernel got and the lookup counts.
"""

import json
import sys

import torch
import torch.nn.functional as F
import transformers
import triton
import triton.language as tl

from tuner_kernels import (
    Hardware,
    Key,
    Template,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    fused_gemm,
    pinned,
    register_with_transformers,
    segment_attention,
    sparse_attention,
    stats,
    use_table,
)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def attention(q, k, v, causal):
    q, k, v = (each.transpose(-2, -3) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(-2, -3)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


torch.manual_seed(0)
torch.set_grad_enabled(False)
use_table(sys.argv[1], aliases={"Some GPU": "Another GPU"})

# The table has the first shape, one near the second, and nothing near the third.
for m in (32, 48, 512):
    a, weight, bias = torch.randn(m, 64), torch.randn(48, 64), torch.randn(48)
    close(fused_gemm(a, weight.T, bias=bias, act="relu"), F.relu(F.linear(a, weight, bias)))
close(fused_gemm(a, weight.T, config={"BLOCK_M": 64}), F.linear(a, weight))

q, k, v = torch.randn(3, 1, 32, 2, 16)
causal = attention(q, k, v, True)
close(flash_attn_func(q, k, v, causal=True), causal)

packed, offsets = (q[0], k[0], v[0]), ints(0, 20, 32)
parts = zip(*(each.split([20, 12]) for each in packed), strict=True)
by_sequence = torch.cat([attention(*part, True) for part in parts])
close(flash_attn_varlen_func(*packed, offsets, offsets, 20, 20, causal=True), by_sequence)
tags = torch.zeros(32, dtype=torch.int32)
close(segment_attention(*packed, tags, tags, offsets, offsets, 20, mask="tags-lower"), by_sequence)

close(flash_attn_with_kvcache(q[:, -1:], k, v, cache_seqlens=ints(32)), causal[:, -1:])

# Two blocks, with every block on or under the diagonal present.
key_cache, value_cache = torch.zeros(2, 1, 2, 32, 16)
layout = ints(0, 1, 3)[None], ints(0, 0, 1)[None]
flat = (each.flatten(2) for each in (q, k, v))
out = sparse_attention(*flat, key_cache, value_cache, *layout, ints(32), total_sequence_length=32, sparse_block_size=16)
close(out, causal.flatten(2))

register_with_transformers(name="ours")
sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval()
tokens = torch.arange(20)[None]
expected = model(tokens).logits
model.set_attn_implementation("ours")
close(model(tokens).logits, expected)


@pinned("scale", key={"n": "n", "factor": "factor"}, default=triton.Config({"BLOCK": 16}))
@triton.jit
def scale_kernel(x_ptr, out_ptr, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, factor * tl.load(x_ptr + i, i < n), i < n)


def launch(config, x):
    out, blocks = torch.empty_like(x), []

    def grid(meta):
        blocks.append(meta["BLOCK"])
        return (triton.cdiv(x.numel(), meta["BLOCK"]),)

    scale_kernel[grid](x, out, x.numel(), 2.0, **config)
    return out, blocks[-1]


hardware = Hardware("xpu", "Some GPU", "pvc", 64, 131072, 32, descriptors=True, grf_modes=("128", "256"))
template = Template(
    name="scale",
    shape={"n": Key(int, minimum=1, exact=False), "dtype": Key(str, default="fp32", choices=("fp32",))},
    space={"BLOCK": [64, 128]},
    default=lambda shape, hardware: {"BLOCK": 2 * hardware.cores},
    inputs=lambda shape, device: (torch.randn(shape["n"], device=device),),
    launch=launch,
    reference=lambda x: 2 * x,
)
(x,) = template.inputs({"n": 1000}, "cpu")
out, block = template.launch(template.default({"n": 1000}, hardware), x)
assert block == 128
out, block = template.launch({}, x)
close(out, template.reference(x))

print(json.dumps({"BLOCK": block, "stats": stats()}))
