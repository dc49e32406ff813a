"""The attention function that each layer of a transformers model calls."""

from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention.decode import flash_attn_with_kvcache
from tuner_kernels.attention.dense import flash_attn_func
from tuner_kernels.attention.shapes import uses_decode_op
from tuner_kernels.attention.varlen import flash_attn_varlen_func
from tuner_kernels.integrations.transformers_compiled import dense_or_masked
from tuner_kernels.integrations.transformers_mask import USE_EAGER, Mask, with_varlen_offsets
from tuner_kernels.runtime import autocast
from tuner_kernels.runtime.dispatch import needs_gradient

# Models forward their caller's keyword arguments to each layer, so only those that change the result are refused.
_UNSUPPORTED = {
    "block_indices": "selecting keys by index",
    "head_mask": "a head mask",
    "indices": "selecting keys by index",
    "position_bias": "a bias on the scores",
}
_BEYOND_SDPA = frozenset((*_UNSUPPORTED, "s_aux", "sinks", "softcap"))


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Run one layer's attention, for AttentionInterface. Takes [b, heads, s, d]; returns [b, sq, h, dv] and None."""
    _check_supported(dropout, others)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    q, k, v = autocast.cast(autocast.dtype_for(q), q, k, v)
    if q.shape[0] == 1:  # learned queries are shared by the batch
        q = q.expand(k.shape[0], -1, -1, -1)
    (b, sq, _, _), sk = q.shape, k.shape[1]
    mask = _mask_for(module, attention_mask, (b, sq, sk), others)
    sinks = others.get("sinks") if others.get("s_aux") is None else others["s_aux"]
    # The decode op has no backward pass.
    if (trains := needs_gradient(q, k, v, sinks)) and mask.cu_q is None:
        mask = with_varlen_offsets(mask)
    options: dict[str, Any] = {"softmax_scale": scaling, "window_size": mask.window, "softcap": softcap, "sinks": sinks}

    def to_device(x: Any) -> Any:
        # A model's layers may be spread over several devices.
        return x.to(q.device) if isinstance(x, Tensor) else x

    if trains and mask.is_dense is not None and mask.cu_q is not None:
        offsets = tuple(to_device(x) for x in (mask.cu_q, mask.cu_k, mask.used_q, mask.used_k))
        out = dense_or_masked(q, k, v, mask.is_dense, offsets, mask.window, scaling, softcap, sinks)
    elif mask.cu_q is not None:
        out = flash_attn_varlen_func(
            q.flatten(0, 1),
            k.flatten(0, 1),
            v.flatten(0, 1),
            to_device(mask.cu_q),
            to_device(mask.cu_k),
            mask.max_seqlen or sq,
            mask.max_seqlen or sk,
            seqused_q=to_device(mask.used_q),
            seqused_k=to_device(mask.used_k),
            **options,
        ).unflatten(0, (b, sq))
    elif uses_decode_op(sq, sk) and not trains:
        out = flash_attn_with_kvcache(
            q, k, v, cache_seqlens=to_device(mask.end), cache_leftpad=to_device(mask.first), **options
        )
    else:
        out = flash_attn_func(q, k[:, : mask.end], v[:, : mask.end], **options)
    return out, None


def changes_scores(others: dict[str, Any]) -> bool:
    """Return whether a layer's keyword arguments ask for more than plain, masked attention."""
    return not _BEYOND_SDPA.isdisjoint(others) and any(others.get(name) is not None for name in _BEYOND_SDPA)


def _check_supported(dropout: float, others: dict[str, Any]) -> None:
    if dropout:
        raise NotImplementedError(f"attention dropout is not supported: set it to 0, call model.eval(), or {USE_EAGER}")
    if others.get("output_attentions"):
        raise NotImplementedError(f"output_attentions is not supported, as the weights are never stored: {USE_EAGER}")
    for name, what in _UNSUPPORTED.items():
        if others.get(name) is not None:
            raise NotImplementedError(f"{what} ({name}) is not supported: {USE_EAGER}")


def _mask_for(
    module: torch.nn.Module, mask: Mask | Tensor | None, sizes: tuple[int, int, int], others: dict[str, Any]
) -> Mask:
    """Return the mask for this layer's (b, sq, sk): the model's own, or a plain one if the model made none."""
    b, sq, sk = sizes
    offsets = others.get("cu_seq_lens_q")
    if mask is None:
        if offsets is not None or others.get("sliding_window") is not None:
            raise NotImplementedError(f"this model packs or windows its attention without a mask: {USE_EAGER}")
        causal = getattr(module, "is_causal", True) if others.get("is_causal") is None else others["is_causal"]
        # As in transformers' sdpa, a single query sees every key, and a causal mask over several aligns top-left.
        if not causal or sq == 1:
            return Mask(sizes, (-1, -1), sk)
        mask = Mask((b, sq, max(sq, sk)), (-1, 0), sq)
    if not isinstance(mask, Mask):
        raise NotImplementedError(f"a custom attention mask is not supported: pass [batch, tokens], or {USE_EAGER}")
    if offsets is not None and len(offsets) > b + 1 and not mask.max_seqlen:
        raise NotImplementedError("packed sequences need position_ids, no attention_mask and use_cache=False")
    if mask.sizes == sizes:
        return mask
    # Models reuse a mask that hides nothing for attention of other sizes.
    if mask.window == (-1, -1) and mask.cu_q is None and isinstance(mask.end, int) and mask.end == mask.sizes[2]:
        return Mask(sizes, mask.window, sk)
    raise NotImplementedError(f"the mask has batch, queries and keys {mask.sizes}, and this layer {sizes}: {USE_EAGER}")
