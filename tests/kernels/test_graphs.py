"""Every op under torch.compile with symbolic sizes, and in a captured graph."""

import contextlib

import pytest
import torch
import triton.testing

from tuner_kernels import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    fused_gemm,
    segment_attention,
    sparse_attention,
)

H, D, BLOCK = 2, 32, 32


class Data:
    """Random tensors for a problem of n tokens. The seed changes their values and lengths, and not their sizes."""

    def __init__(self, n, seed, device):
        self.n, self.cut, self.device = n, 2 + seed, device
        torch.manual_seed(seed)

    def normal(self, *sizes):
        return torch.randn(sizes, device=self.device, dtype=torch.float16)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def qkv(self, *outer):
        return self.normal(*outer, H, D), self.normal(*outer, 1, D), self.normal(*outer, 1, D)


def dense(q, k, v):
    return flash_attn_func(q, k, v, causal=True, softcap=5.0, return_attn_probs=True)


def varlen(q, k, v, cu):
    return flash_attn_varlen_func(q, k, v, cu, cu, len(q), len(k), window_size=(4, 0), return_attn_probs=True)


def segment(q, k, v, cu, tags):
    return segment_attention(q, k, v, tags, tags, cu, cu, len(q), mask="tags-lower", return_lse=True)


def decode(q, k, v, k_cache, v_cache, lengths, cos, sin):
    options = {"rotary_cos": cos, "rotary_sin": sin, "num_splits": 2, "return_softmax_lse": True}
    return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, causal=True, **options)


def sparse(qkv, k_cache, v_cache, rows, columns, lengths):
    sizes = {"total_sequence_length": qkv.shape[1], "sparse_block_size": BLOCK}
    return sparse_attention(qkv, None, None, k_cache, v_cache, rows, columns, lengths, **sizes)


def gemm(a, weight, bias, residual):
    return fused_gemm(a, weight.T, bias=bias, act="silu", residual=residual)


INPUTS = {
    dense: lambda x: x.qkv(1, x.n),
    varlen: lambda x: (*x.qkv(x.n), x.ints([0, x.cut, x.n])),
    segment: lambda x: (*x.qkv(x.n), x.ints([0, x.cut, x.n]), x.ints([i // x.cut for i in range(x.n)])),
    decode: lambda x: (
        *x.qkv(1, 1),
        *x.qkv(1, x.n)[1:],
        x.ints([x.n - x.cut]),
        x.normal(x.n, D // 2),
        x.normal(x.n, D // 2),
    ),
    sparse: lambda x: (
        x.normal(1, x.n, (H + 2) * D),
        x.normal(1, 1, 2 * BLOCK, D),
        x.normal(1, 1, 2 * BLOCK, D),
        x.ints([[0, 1, 3]]),
        x.ints([[0, 0, 1]]),
        x.ints([x.n - x.cut]),
    ),
    gemm: lambda x: (x.normal(x.n, 64), x.normal(48, 64), x.normal(48), x.normal(x.n, 48)),
}
every_op = pytest.mark.parametrize("op", INPUTS, ids=lambda op: op.__name__)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@every_op
def test_one_trace_serves_every_length(op, device):
    traced = torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager")
    for n, stance in ((7, "default"), (11, "fail_on_recompile")):
        ours, theirs = (INPUTS[op](Data(n, 0, device)) for _ in range(2))
        with torch.compiler.set_stance(stance):
            assert_identical(traced(*ours), op(*theirs))
        assert_identical(ours, theirs)  # the caches are among them


@contextlib.contextmanager
def never_waiting(gpu):
    """Capture itself fails on most waits. This names the call that made one."""

    def refuse(*_, **__):
        raise AssertionError("an op synchronised or benchmarked")

    backend = torch.get_device_module(gpu)
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        for owner in (backend, backend.Stream, backend.Event, torch.accelerator):
            patch.setattr(owner, "synchronize", refuse)
        patch.setattr(triton.testing, "do_bench", refuse)
        if gpu.type == "cuda":
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
        yield


@pytest.mark.gpu
@every_op
def test_a_graph_captures_an_unseen_shape_and_replays_on_new_data(op, gpu):
    # Another shape starts the driver and Triton, as a server's warm-up would.
    op(*INPUTS[op](Data(16, 0, gpu)))
    backend, held = torch.get_device_module(gpu), INPUTS[op](Data(53, 0, gpu))
    graph = backend.CUDAGraph() if gpu.type == "cuda" else backend.XPUGraph()
    # Entering a capture synchronises, so the ban comes second.
    with backend.graph(graph), never_waiting(gpu):
        captured = op(*held)
    for seed in (1, 2):
        fresh = INPUTS[op](Data(53, seed, gpu))
        for old, new in zip(held, fresh, strict=True):
            old.copy_(new)
        graph.replay()
        assert_identical(captured, op(*fresh))
        assert_identical(held, fresh)
