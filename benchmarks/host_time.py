"""Times each op's host time beside torch's own op, in interleaved rounds of an eager loop. It needs a GPU.

python benchmarks/host_time.py
"""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tuner_kernels as tk
from tuner_kernels.attention.shapes import to_csr
from tuner_kernels.runtime import plans

Call = Callable[[], Any]

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
# A round is short enough for the driver's queue to hold its launches, so the host never waits for the device.
ROUNDS, CALLS = 15, 100


def cases(device: torch.device) -> Iterator[tuple[str, Call, Call]]:
    """Yield each case's name, our call and torch's. Each side gets its own layout, so neither pays for views."""

    def normal(*sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=torch.bfloat16, device=device)

    def ints(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    def qkv(sq: int, sk: int) -> tuple[list[Tensor], list[Tensor]]:
        theirs = [normal(1, HEADS, sq, HEAD_SIZE), *(normal(1, KV_HEADS, sk, HEAD_SIZE) for _ in "kv")]
        return [x.transpose(1, 2) for x in theirs], theirs

    def sdpa(tensors: list[Tensor], causal: bool = False) -> Call:
        q, k, v = tensors
        return lambda: F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    weight = normal(4096, 4096)
    b = weight.T
    for m in (16, 256):
        x = normal(1, m, 4096)
        yield f"GEMM, {m} x 4096 x 4096", lambda x=x: tk.fused_gemm(x, b), lambda x=x: F.linear(x, weight)  # type: ignore[misc]

    (q, k, v), theirs = qkv(128, 128)
    yield "Attention, 128 tokens", lambda: tk.flash_attn_func(q, k, v, causal=True), sdpa(theirs, True)
    packed = q[0], k[0], v[0], ints(0, 128), ints(0, 128), 128, 128
    yield "Varlen, 128 tokens", lambda: tk.flash_attn_varlen_func(*packed, causal=True), sdpa(theirs, True)

    (q, k, v), theirs = qkv(1, 4096)
    attend, lengths = sdpa(theirs), ints(4095)
    yield "Decode, 4,096 keys", lambda: tk.flash_attn_with_kvcache(q, k, v), attend

    new, slot = normal(1, 1, KV_HEADS, HEAD_SIZE), lengths.long()
    their_new = new.transpose(1, 2)

    def append_and_attend() -> Tensor:
        theirs[1].index_copy_(2, slot, their_new)
        theirs[2].index_copy_(2, slot, their_new)
        return attend()

    appending = q, k, v, new, new
    yield "Decode with append", lambda: tk.flash_attn_with_kvcache(*appending, cache_seqlens=lengths), append_and_attend

    offsets, columns = (x.to(device) for x in to_csr(torch.ones(1, 64, 64, dtype=torch.bool).tril()))
    sparse = q.flatten(2), new.flatten(2), new.flatten(2), theirs[1], theirs[2], offsets, columns, ints(4096)
    yield (
        "Sparse decode with append",
        lambda: tk.sparse_attention(*sparse, total_sequence_length=4096, sparse_block_size=64),
        append_and_attend,
    )

    # As in transformers' DynamicCache, the strides grow too. No length comes twice for us. torch gets the same few
    # again and again, since cuDNN builds a plan for each new one, which would take minutes.
    steps = 2 * (ROUNDS + 1) * CALLS
    memory = normal(KV_HEADS * (4096 + steps) * HEAD_SIZE)
    caches = [memory[: KV_HEADS * sk * HEAD_SIZE].view(1, KV_HEADS, sk, HEAD_SIZE) for sk in range(4096, 4096 + steps)]
    our_caches, their_caches = itertools.cycle([x.transpose(1, 2) for x in caches]), itertools.cycle(caches[:8])
    yield (
        "Decode, a key more each call",
        lambda: tk.flash_attn_with_kvcache(q, (cache := next(our_caches)), cache),
        lambda: F.scaled_dot_product_attention(theirs[0], (cache := next(their_caches)), cache, enable_gqa=True),
    )


def microseconds(call: Call, planned: bool = True) -> float:
    """Return the mean host time of a call over one round."""
    enabled, plans.enabled = plans.enabled, plans.enabled and planned
    torch.accelerator.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    elapsed = time.perf_counter() - start
    plans.enabled = enabled
    return elapsed / CALLS * 1e6


@torch.no_grad()
def main(device: torch.device) -> None:
    """Print each case's median times."""
    print("| Call | Ours, µs | Without plans, µs | torch, µs | Ours over torch |\n|---|---|---|---|---|")
    for name, ours, theirs in cases(device):
        rounds = [(microseconds(ours), microseconds(ours, False), microseconds(theirs)) for _ in range(ROUNDS + 1)]
        planned, ordinary, peer = map(statistics.median, zip(*rounds[1:], strict=True))
        print(f"| {name} | {planned:.1f} | {ordinary:.1f} | {peer:.1f} | {planned / peer:.2f}x |")


if __name__ == "__main__":
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        raise SystemExit("This benchmark needs a GPU.")
    print(torch.get_device_module(accelerator).get_device_name())
    main(accelerator)
