"""The reference that checks the backward pass's accuracy, and the baselines that its speed is compared against."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import baselines
from tuner_kernels.attention.inputs import KVCache, Packing, ScoreOptions, Tags
from tuner_kernels.attention.reference import Mask, sequence_extents, tag_mask, window_mask
from tuner_kernels.attention_backward.inputs import Outputs

_MAX_SCORES_AT_ONCE = 2**26


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    outputs: Outputs,
    packing: Packing | None,
    tags: Tags | None,
    options: ScoreOptions,
    rows: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v. Given `rows`, sorted indices of queries and of keys, return only those.

    As in any flash attention, sums are in fp32 or wider, and P and dS are rounded to the inputs' dtype. It has no
    ALiBi and no `dlse`, which no shape key asks for.
    """
    dtype = torch.promote_types(q.dtype, torch.float32)
    dq, dk, dv = (torch.zeros_like(x, dtype=dtype) for x in (q, k, v))
    delta = (outputs.dout.to(dtype) * outputs.out.to(dtype)).sum(-1)
    for at_q, at_k, offset, mask in _sequences(q, k, packing, tags, options):
        queries = q[at_q], outputs.dout[at_q], outputs.lse.mT[at_q], delta[at_q]
        block = functools.partial(_block, queries, k[at_k], v[at_k], offset, mask, options)
        i, j = torch.arange(len(q[at_q]), device=q.device), torch.arange(len(k[at_k]), device=q.device)
        if rows is None:
            dq[at_q], dk[at_k], dv[at_k] = block(i, j)
        else:
            some_i, some_j = i[torch.isin(i + at_q[-1].start, rows[0])], j[torch.isin(j + at_k[-1].start, rows[1])]
            dq[at_q][some_i] = block(some_i, j)[0]
            _, dk[at_k][some_j], dv[at_k][some_j] = block(i, some_j)
    found = dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)
    return found if rows is None else select_rows(rows, found)


def select_rows(rows: tuple[Tensor, Tensor], found: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return these queries' rows of dq, and these keys' rows of dk and dv."""
    dq, dk, dv = found
    return dq.index_select(-3, rows[0]), dk.index_select(-3, rows[1]), dv.index_select(-3, rows[1])


def _sequences(
    q: Tensor, k: Tensor, packing: Packing | None, tags: Tags | None, options: ScoreOptions
) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...], int, Mask]]:
    """Yield each sequence's index into q and into k, its first query's position, and its mask."""
    if packing is None:
        sq, sk = q.shape[1], k.shape[1]
        yield from (((b, slice(0, sq)), (b, slice(0, sk)), sk - sq, window_mask(options)) for b in range(len(q)))
        return
    extents = sequence_extents(packing.cu_q, packing.used_q), sequence_extents(packing.cu_k, packing.used_k)
    for (q_start, sq), (k_start, sk) in zip(*extents, strict=True):
        at_q, at_k = (slice(q_start, q_start + sq),), (slice(k_start, k_start + sk),)
        if tags is None:
            yield at_q, at_k, sk - sq, window_mask(options)
        else:
            yield at_q, at_k, 0, tag_mask(tags.q[at_q], tags.k[at_k], tags.upper)


def _block(
    queries: tuple[Tensor, Tensor, Tensor, Tensor],
    k: Tensor,
    v: Tensor,
    offset: int,
    mask: Mask,
    options: ScoreOptions,
    i: Tensor,
    j: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the share of one sequence's gradients that comes from the pairs of queries i and keys j."""
    (_, h, _), hkv, input_dtype, dtype = queries[0].shape, k.shape[1], k.dtype, queries[3].dtype
    k, v = k[j].to(dtype), v[j].to(dtype)
    dq, dk, dv = [], torch.zeros_like(k), torch.zeros_like(v)
    for part in i.split(max(_MAX_SCORES_AT_ONCE // max(len(j) * h, 1), 1)):
        q, dout, lse, delta = (x[part].to(dtype).unflatten(1, (hkv, h // hkv)) for x in queries)
        s = torch.einsum("ihgd,jhd->ihgj", q, k) * options.scale
        ds = torch.einsum("ihgd,jhd->ihgj", dout, v) - delta[..., None]
        if options.softcap:
            capped = torch.tanh(s / options.softcap)
            s, ds = options.softcap * capped, ds * (1 - capped**2)
        p = (s - lse[..., None]).exp().where(mask(part[:, None] + offset, j[None, :])[:, None, None], 0)
        p, ds = p.to(input_dtype).to(dtype), (p * ds).to(input_dtype).to(dtype) * options.scale
        dq.append(torch.einsum("ihgj,jhd->ihgd", ds, k).flatten(1, 2))
        dk += torch.einsum("ihgj,ihgd->jhd", ds, q)
        dv += torch.einsum("ihgj,ihgd->jhd", p, dout)
    return torch.cat(dq), dk, dv


def peers(
    q: Tensor, k: Tensor, v: Tensor, outputs: Outputs, packing: Packing | None, tags: Tags | None, options: ScoreOptions
) -> dict[str, Callable[[], tuple[Tensor, ...]]]:
    """Return the backward pass of each of the forward pass's baselines. Its first call also runs the forward pass."""
    leaves = q, k, v = [x.detach().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        if packing is None:
            forwards = baselines.dense(q, k, v, options)
        else:
            forwards = baselines.varlen(q, KVCache(k, v), packing, tags, options)

    def backward(out: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        # On the caller's thread, where a profiler's span sees its kernels.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(out(), leaves, outputs.dout, retain_graph=True)

    return {name: functools.partial(backward, functools.cache(forward)) for name, forward in forwards.items()}
