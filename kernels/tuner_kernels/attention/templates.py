"""The four attention templates: their shape keys, and the random inputs that a search measures and checks them on."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import baselines, configs, launch, reference, shapes
from tuner_kernels.attention.cache import append
from tuner_kernels.attention.inputs import (
    KVCache,
    Layouts,
    PackedQueries,
    Packing,
    Positions,
    Rotary,
    ScoreOptions,
    Tags,
)
from tuner_kernels.common.dtypes import DTYPES, OPERANDS, itemsize
from tuner_kernels.common.operands import cdiv
from tuner_kernels.template import Config, Key, Shape, sampled_rows
from tuner_kernels.version import BuiltinTemplate


def normal(shape: Shape, device: torch.device, *sizes: str | int) -> Tensor:
    """Return a standard normal tensor in the queries' dtype. Each size is a number, or the name of a shape key."""
    numbers = [shape[size] if isinstance(size, str) else size for size in sizes]
    return torch.randn(numbers, dtype=DTYPES[shapes.query_dtype(shape)], device=device)


def _keys_and_values(shape: Shape, device: torch.device, *sizes: str | int) -> tuple[Tensor, Tensor]:
    """Return random keys and values with these leading sizes, in the cache's dtype."""
    k, v = (normal(shape, device, *sizes, "hkv", size).to(OPERANDS[shape["dtype"]]) for size in ("d", "dv"))
    return k, v


def _with_descales(options: ScoreOptions, shape: Shape, device: torch.device, seqs: int) -> ScoreOptions:
    """Return the options, with random descales if the cache is fp8."""
    if shape["dtype"] != "fp8":
        return options
    # Servers expand one scale for each layer, and its strides of zero are part of the compiled kernel.
    k, v = (torch.empty((), device=device).uniform_(0.5, 1.5).expand(seqs, shape["hkv"]) for _ in range(2))
    return options._replace(k_descale=k, v_descale=v)


def indices(values: object, device: torch.device) -> Tensor:
    """Return the values as an int32 tensor on the device."""
    return torch.as_tensor(values, dtype=torch.int32).to(device)


def from_host(make: Callable[[], Tensor], sizes: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `make()` on the device. The meta device gets only its sizes, so a huge shape costs no memory there."""
    return torch.empty(sizes, dtype=dtype, device=device) if device.type == "meta" else make().to(device, dtype)


def paged_cache(shape: Shape, device: torch.device, lengths: list[int]) -> KVCache:
    """Return a random paged cache. Each sequence's pages are scattered, as in a server that has run for a while."""
    counts = [cdiv(length, shape["page"]) for length in lengths]

    def scattered() -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(torch.randperm(sum(counts)).split(counts)), batch_first=True)

    table = from_host(scattered, (len(counts), max(counts)), torch.int32, device)
    return KVCache(*_keys_and_values(shape, device, sum(counts), "page"), table)


def _resized(shape: Shape, name: str, length: int) -> Shape:
    """Change one length. In a prompt, the queries and the keys change together."""
    prompt = name != "b" and shape["sq"] == shape["sk"]
    return shape | ({"sq": length, "sk": length} if prompt else {name: length})


# `attn`: a batch of sequences of one length.


def _dense_inputs(shape: Shape, device: torch.device) -> tuple[Any, ...]:
    q = normal(shape, device, "b", "sq", "h", "d")
    k, v = (normal(shape, device, "b", "sk", "hkv", size) for size in ("d", "dv"))
    return q, k, v, shapes.score_options_of(shape, shape["causal"])


def _dense_sample(q: Tensor, *others: Any) -> tuple[tuple[Any, ...], Any]:
    rows = sampled_rows(q.shape[1], q.device)
    return (q, *others, rows), lambda out: out[:, rows]


attn = BuiltinTemplate(
    name="attn",
    version=1,
    revisions={"xpu": 1, "hip": 1},
    shape={
        "b": Key(int, 1),
        **shapes.HEAD_KEYS,
        "sq": Key(int, same_as="s"),
        "sk": Key(int, same_as="s"),
        **shapes.HEAD_SIZE_KEYS,
        "causal": Key(int, 0, choices=(0, 1)),
        **shapes.SCORE_KEYS,
        **shapes.DTYPE_KEY,
    },
    short_form=("b", "h", "s", "d"),
    length_keys=("b", "sq", "sk"),
    resized=_resized,
    example={"h": 2, "hkv": 1, "s": 96, "d": 32, "causal": 1},
    check_shape=shapes.check_heads,
    **configs.DENSE.template_fields(),
    inputs=_dense_inputs,
    launch=launch.dense,
    reference=lambda *inputs: reference.dense(*inputs)[0],
    sample=_dense_sample,
    flops=lambda s: s["b"] * shapes.sequence_flops(s, s["sq"], s["sk"], s["causal"]),
    bytes=lambda s: s["b"] * (s["sq"] * s["h"] + s["sk"] * s["hkv"]) * (s["d"] + s["dv"]) * itemsize(s["dtype"]),
    peers=baselines.dense,
)


# `attn-varlen`: packed sequences, under a window or a tag mask.


def _check_varlen(shape: Shape) -> None:
    shapes.check_heads(shape)
    if shape["mask"].startswith("tags") and (shape["window"] or shape["softcap"] or shape["page"]):
        raise ValueError(f"mask={shape['mask']} takes no window, softcap or page: drop them")
    if shape["dtype"] == "fp8" and not shape.get("page"):
        raise ValueError("dtype=fp8 is for a paged cache: give a page size. Other fp8 inputs run as bf16")


def _varlen_inputs(shape: Shape, device: torch.device) -> tuple[Any, ...]:
    lengths = shapes.lengths_of(shape)
    cu = indices([0, *itertools.accumulate(lengths)], device)
    if shape["page"]:
        cache = paged_cache(shape, device, lengths)
    else:
        cache = KVCache(normal(shape, device, "tokens", "hkv", "d"), normal(shape, device, "tokens", "hkv", "dv"))
    tags = None
    if shape["mask"].startswith("tags"):
        values = from_host(
            lambda: torch.cat([_segment_tags(length, shape["groups"]) for length in lengths]),
            (shape["tokens"],),
            torch.int64,
            device,
        )
        tags = Tags(values, values, upper=shape["mask"] == "tags-upper")
    options = _with_descales(shapes.score_options_of(shape, shape["mask"] == "causal"), shape, device, len(lengths))
    return normal(shape, device, "tokens", "h", "d"), cache, Packing(cu, None, cu, None), tags, options


def _segment_tags(length: int, groups: int) -> Tensor:
    """Return equal runs of the tags 0 to `groups`. With no groups it is a 1 and then zeros, as in Intel's benchmark."""
    positions = torch.arange(length)
    return positions * (groups + 1) // max(length, 1) if groups else (positions == 0).long()


def _varlen_resized(shape: Shape, name: str, length: int) -> Shape:
    """Change one length, and keep `max` possible, as the op does."""
    shape = shape | {name: length}
    return shape | {"max": min(max(shape["max"], cdiv(shape["tokens"], shape["seqs"])), shape["tokens"])}


def _varlen_variants(
    config: Config, q: Tensor, cache: KVCache, packing: Packing, tags: Tags | None, options: ScoreOptions
) -> None:
    """Attend as the op does. A paged batch has key lengths in place of offsets, and may have decodes to skip."""
    if cache.page_size:
        packing = packing._replace(cu_k=None, used_k=packing.cu_q.diff())
        launch.varlen(config, q, cache, packing, tags, options, decoded=1)
    launch.zero_unused_rows(launch.varlen(config, q, cache, packing, tags, options), None, packing.cu_q, None)


def packed_sample(q: Tensor, *others: Any) -> tuple[tuple[Any, ...], Any]:
    """Choose the packed queries that the accuracy check compares, as a template's `sample`."""
    rows = sampled_rows(len(q), q.device)
    return (q, *others, rows), lambda out: out[rows]


attn_varlen = BuiltinTemplate(
    name="attn-varlen",
    version=1,
    revisions={"xpu": 1, "hip": 1},
    shape={
        "tokens": int,
        "seqs": int,
        "max": int,
        **shapes.HEAD_KEYS,
        **shapes.HEAD_SIZE_KEYS,
        "mask": Key(str, "none", choices=("none", "causal", "tags-upper", "tags-lower")),
        **shapes.SCORE_KEYS,
        **shapes.PAGE_KEY,
        **shapes.CACHE_DTYPE_KEY,
        "cv": Key(float, 0.0, minimum=0, sample=True),
        "groups": Key(int, 0, minimum=0, sample=True),
        "lengths": Key(str, sample=True),
    },
    derive=shapes.derive_lengths,
    length_keys=("tokens", "seqs", "max"),
    resized=_varlen_resized,
    example={"lengths": "70/0/33", "h": 2, "hkv": 1, "d": 32, "mask": "causal"},
    check_shape=_check_varlen,
    **configs.VARLEN.template_fields(),
    inputs=_varlen_inputs,
    launch=launch.varlen,
    launch_variants=_varlen_variants,
    reference=lambda *inputs: reference.varlen(*inputs)[0],
    sample=packed_sample,
    flops=lambda s: sum(shapes.sequence_flops(s, n, n, s["mask"] != "none") for n in shapes.lengths_of(s)),
    bytes=lambda s: shapes.token_bytes(s, s["tokens"], s["tokens"]),
    peers=baselines.varlen,
)


# `attn-decode`: a few new queries over a KV cache.


def _cached_tokens(shape: Shape) -> int:
    return max(round(shape["fill"] * shape["sk"]), 1)


def _check_decode(shape: Shape) -> None:
    shapes.check_heads(shape)
    shapes.check_at_most("b", shape["b"], shapes.MAX_SEQUENCES)
    if not 0 < shape["fill"] <= 1:
        raise ValueError(f"fill={shape['fill']} is not a share of the cache: give a number above 0, up to 1")
    if shape["page"] and shape["sk"] % shape["page"]:
        raise ValueError(f"sk={shape['sk']} is a paged cache's capacity: make it a multiple of page={shape['page']}")


def _decode_inputs(shape: Shape, device: torch.device) -> tuple[Any, ...]:
    if shape["page"]:
        cache = paged_cache(shape, device, [shape["sk"]] * shape["b"])
    else:
        cache = KVCache(*_keys_and_values(shape, device, "b", "sk"))
    lengths = Positions(indices([_cached_tokens(shape)] * shape["b"], device))
    q = normal(shape, device, "b", "sq", "h", "d")
    return (
        q,
        cache,
        lengths,
        None,
        _with_descales(shapes.score_options_of(shape, causal=True), shape, device, shape["b"]),
    )


def _decode_variants(
    config: Config, q: Tensor, cache: KVCache, lengths: Positions, leftpad: None, options: ScoreOptions
) -> None:
    """Append and attend with lengths on the device and on the host. Also with left padding, or with packed queries."""
    k, v = (q.new_empty(*q.shape[:2], *x.shape[2:]) for x in (cache.k, cache.v))
    for each in (lengths, Positions(None)):
        append(
            cache,
            k,
            v,
            each,
            ends=None,
            rotary=None,
            rotary_start=each,
            descales=(options.k_descale, options.v_descale),
        )
        launch.decode(config, q, cache, each, leftpad, options)
        if len(q) > 1 and not cache.page_size:
            launch.decode(config, q, cache, each, lengths.table, options)
    if cache.page_size:
        cu, queries = indices(range(len(q) + 1), q.device), q.flatten(0, 1)
        beside_prefills = PackedQueries(cu, None, shapes.decode_tile_tokens(q, cache), skip_longer=True)
        for packed in (PackedQueries(cu, None, q.shape[1]), beside_prefills):
            out = launch.decode(config, queries, cache, lengths, None, options, packed=packed)
        launch.zero_unused_rows(out, None, cu, None)


def _decode_bytes(s: Shape) -> int:
    keys = min(_cached_tokens(s), s["window"] + s["sq"] - 1) if s["window"] else _cached_tokens(s)
    return s["b"] * shapes.token_bytes(s, s["sq"], keys)


attn_decode = BuiltinTemplate(
    name="attn-decode",
    version=1,
    revisions={"xpu": 1, "hip": 1},
    shape={
        "b": Key(int, 1),
        **shapes.HEAD_KEYS,
        "sq": Key(int, 1),
        "sk": int,
        **shapes.HEAD_SIZE_KEYS,
        **shapes.PAGE_KEY,
        **shapes.SCORE_KEYS,
        **shapes.CACHE_DTYPE_KEY,
        "fill": Key(float, 1.0, sample=True),
    },
    short_form=("b", "h", "sk", "d"),
    length_keys=("b", "sk"),
    example={"b": 1, "h": 4, "hkv": 1, "sk": 192, "d": 32},
    check_shape=_check_decode,
    **configs.DECODE.template_fields(),
    host_knobs=("PACK", "SPLITS"),
    inputs=_decode_inputs,
    launch=launch.decode,
    launch_variants=_decode_variants,
    reference=lambda *inputs: reference.decode(*inputs)[0],
    flops=lambda s: s["b"] * shapes.sequence_flops(s, s["sq"], _cached_tokens(s), causal=True),
    bytes=_decode_bytes,
    peers=baselines.decode,
)


# `attn-sparse`: block-sparse causal attention, with its append to the cache.


def _check_sparse(shape: Shape) -> None:
    shapes.check_heads(shape)
    shapes.check_at_most("b", shape["b"], shapes.MAX_SEQUENCES)
    shapes.check_sparse_block(shape["block"])
    if not shape["sq"] <= shape["sk"] <= shape["blocks"] * shape["block"]:
        raise ValueError(f"sk={shape['sk']} counts the new tokens too: keep it from sq up to blocks x block")
    if shape["h"] % shape["layouts"] or (shape["rotary"] and shape["d"] % 2):
        raise ValueError("h must be a multiple of layouts, and with rotary d must be even: change one of them")


def _sparse_inputs(shape: Shape, device: torch.device) -> tuple[Any, ...]:
    q, k, v = (normal(shape, device, "b", "sq", heads, "d") for heads in ("h", "hkv", "hkv"))
    cache = KVCache(*(normal(shape, device, "b", "hkv", "sk", "d").transpose(1, 2) for _ in range(2)))
    layouts, rotary = _pattern_layouts(shape, device), _random_rotary(shape, device) if shape["rotary"] else None
    lengths, prompt = indices([shape["sk"]] * shape["b"], device), shape["sq"] == shape["sk"]
    return q, k, v, cache, layouts, lengths, prompt, rotary, shape["d"] ** -0.5


def _pattern_layouts(shape: Shape, device: torch.device) -> Layouts:
    csr, listed = functools.cache(lambda: shapes.to_csr(shapes.pattern_masks(shape))), shapes.pattern_counts(shape)
    offsets = from_host(lambda: csr()[0], (shape["layouts"], shape["blocks"] + 1), torch.int32, device)
    columns = from_host(lambda: csr()[1], (shape["layouts"], int(listed.sum(1).max())), torch.int32, device)
    return Layouts(offsets, columns, shape["block"])


def _random_rotary(shape: Shape, device: torch.device) -> Rotary:
    sizes, dtype = (shape["sk"], shape["d"] // 2), DTYPES[shape["dtype"]]
    angles = functools.cache(lambda: 2 * torch.pi * torch.rand(sizes))
    cos = from_host(lambda: angles().cos(), sizes, dtype, device)
    return Rotary(cos, from_host(lambda: angles().sin(), sizes, dtype, device), interleaved=False)


def _sparse_sample(q: Tensor, *others: Any) -> tuple[tuple[Any, ...], Any]:
    rows = sampled_rows(q.shape[1], q.device)
    return (q, *others, rows), lambda result: (result[0][:, rows], *result[1:])


def _sparse_flops(s: Shape) -> float:
    block, visible = s["block"], 0
    for row, listed in enumerate(shapes.pattern_counts(s).sum(0).tolist()):
        first, end = max(s["sk"] - s["sq"] - row * block, 0), min(s["sk"] - row * block, block)
        if first < end:
            # In the diagonal block, a query sees only the keys up to its own.
            diagonal = (end - first) * (first + end + 1) // 2
            visible += (end - first) * (listed - s["layouts"]) * block + s["layouts"] * diagonal
    return 4 * s["b"] * s["h"] * s["d"] * visible / s["layouts"]


def _sparse_bytes(s: Shape) -> float:
    """Count the queries, the outputs, the append, and each cached block that any head of its KV group lists."""
    past, block = s["sk"] - s["sq"], s["block"]
    # The first new row lists every cached block that a later one does.
    listed = shapes.pattern_rows(s, torch.tensor([past // block]))[:, 0, : cdiv(past, block)]
    blocks = listed[torch.arange(s["h"]) % s["layouts"]].unflatten(0, (s["hkv"], -1)).any(1).count_nonzero().item()
    return 2 * s["b"] * (s["sq"] * (s["h"] + 2 * s["hkv"]) + blocks * block) * s["d"] * itemsize(s["dtype"])


attn_sparse = BuiltinTemplate(
    name="attn-sparse",
    version=1,
    revisions={"xpu": 1, "hip": 1},
    shape={
        "b": Key(int, 1),
        **shapes.HEAD_KEYS,
        "sq": Key(int, same_as="s"),
        "sk": Key(int, same_as="s"),
        "d": Key(int, exact=True),
        "block": Key(int, 64, exact=True),
        "density": Key(float, minimum=0),
        "rotary": Key(int, 0, choices=(0, 1)),
        **shapes.DTYPE_KEY,
        **{name: Key(int, sample=True) for name in ("blocks", "layouts", "local", "stride")},
    },
    derive=shapes.derive_pattern,
    length_keys=("b", "sq", "sk"),
    resized=_resized,
    example={"h": 2, "hkv": 1, "s": 96, "d": 32, "block": 32, "local": 1, "stride": 2, "rotary": 1},
    check_shape=_check_sparse,
    **configs.SPARSE.template_fields(),
    host_knobs=("SPLITS",),
    inputs=_sparse_inputs,
    launch=launch.sparse,
    reference=reference.sparse,
    sample=_sparse_sample,
    flops=_sparse_flops,
    bytes=_sparse_bytes,
    peers=baselines.sparse,
)

TEMPLATES = (attn, attn_varlen, attn_decode, attn_sparse)
