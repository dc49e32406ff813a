"""The `mixed` benchmark suite: one call on a paged batch of prefills and decodes, against a call for each part.

It times the public ops with the configs that the tables give them, so its template has nothing to tune.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner_kernels import Key, Template, flash_attn_varlen_func, flash_attn_with_kvcache
from tuner_kernels.attention import reference, shapes
from tuner_kernels.attention.inputs import KVCache, Packing, ScoreOptions
from tuner_kernels.attention.templates import indices, normal, packed_sample, paged_cache
from tuner_kernels.template import Config, Shape

SHAPES = [
    "prefills=2,sq=2048,decodes=62,sk=4096",
    "prefills=1,sq=512,past=3584,decodes=7,sk=32768",
    "prefills=8,sq=256,decodes=248,sk=1024",
]


def _lengths(shape: Shape) -> tuple[list[int], list[int]]:
    """Return each sequence's number of queries, and of keys. Decodes come first, as vLLM orders them."""
    decodes, prefills = shape["decodes"], shape["prefills"]
    return [1] * decodes + [shape["sq"]] * prefills, [shape["sk"]] * decodes + [shape["past"] + shape["sq"]] * prefills


def _inputs(shape: Shape, device: torch.device) -> tuple[Any, ...]:
    queries, keys = _lengths(shape)
    packing = Packing(indices([0, *itertools.accumulate(queries)], device), None, None, indices(keys, device))
    return normal(shape, device, sum(queries), "h", "d"), paged_cache(shape, device, keys), packing, shape


def _one_call(config: Config, q: Tensor, cache: KVCache, packing: Packing, shape: Shape) -> Tensor:
    longest = map(max, _lengths(shape))
    keys: dict[str, Any] = {"seqused_k": packing.used_k, "page_table": cache.pages, "causal": True}
    return flash_attn_varlen_func(q, cache.k, cache.v, packing.cu_q, None, next(longest), next(longest), **keys)


def _two_calls(q: Tensor, cache: KVCache, packing: Packing, shape: Shape) -> dict[str, Callable[[], Any]]:
    """Return the peer: the decodes as a dense batch, and then the prefills alone, into one output."""
    assert cache.pages is not None and packing.used_k is not None
    decodes, out = shape["decodes"], torch.empty_like(q)
    lengths, pages = (x.split([decodes, shape["prefills"]]) for x in (packing.used_k, cache.pages))
    cu = packing.cu_q[decodes:] - decodes
    decode: dict[str, Any] = {"cache_seqlens": lengths[0], "page_table": pages[0], "max_seqlen_k": shape["sk"]}
    prefill: dict[str, Any] = {"seqused_k": lengths[1], "page_table": pages[1], "causal": True}
    decode |= {"q": q[:decodes, None], "out": out[:decodes, None]}
    prefill |= {"q": q[decodes:], "out": out[decodes:]}
    prefill |= {"max_seqlen_q": shape["sq"], "max_seqlen_k": _lengths(shape)[1][-1]}

    def two_calls() -> Tensor:
        flash_attn_with_kvcache(k_cache=cache.k, v_cache=cache.v, **decode)
        flash_attn_varlen_func(k=cache.k, v=cache.v, cu_seqlens_q=cu, **prefill)
        return out

    return {"tuner, two calls": two_calls}


def _reference(q: Tensor, cache: KVCache, packing: Packing, shape: Shape, rows: Tensor | None = None) -> Tensor:
    return reference.varlen(q, cache, packing, None, ScoreOptions(shape["d"] ** -0.5, right=0), rows)[0]


def _flops(shape: Shape) -> int:
    unwindowed = shape | {"window": 0, "softcap": 0.0}
    return sum(shapes.sequence_flops(unwindowed, sq, sk, causal=True) for sq, sk in zip(*_lengths(shape), strict=True))


TEMPLATE = Template(
    name="mixed",
    shape={
        **dict.fromkeys(("prefills", "sq", "decodes", "sk"), int),
        "past": Key(int, 0, minimum=0),  # a prefill's cached tokens
        **{name: Key(int, size) for name, size in {"h": 32, "hkv": 8, "d": 128, "page": 16}.items()},
        "dv": Key(int, same_as="d"),
        **shapes.DTYPE_KEY,
    },
    space={"calls": [1]},
    default={"calls": 1},
    inputs=_inputs,
    launch=_one_call,
    reference=_reference,
    sample=packed_sample,
    flops=_flops,
    bytes=lambda shape: shapes.token_bytes(shape, *map(sum, _lengths(shape))),
    peers=_two_calls,
)
