"""Runs a transformers model's attention on our kernels where they are faster, and on its own code elsewhere.

Its own is `sdpa`, or `eager` if it has attention sinks, which SDPA lacks. The model gets the very masks that it would
have, so any call can go to torch. A mask that our kernels can express also carries that form, or the means to work it
out, as an attribute.
"""

import contextlib
import functools
import inspect
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils.import_utils import is_tracing

from tuner_kernels.acceleration.decisions import Fallback, decode_may_win, use_attention
from tuner_kernels.acceleration.fused_steps import unmasked_attention
from tuner_kernels.attention.shapes import uses_decode_op
from tuner_kernels.integrations.transformers_attention import attention_forward, changes_scores
from tuner_kernels.integrations.transformers_compiled import dense_or_masked, read_flag
from tuner_kernels.integrations.transformers_mask import Mask, create_mask, is_compiled_training
from tuner_kernels.runtime.dispatch import needs_gradient

# By the model's own implementation and `force`. transformers treats a name with "sdpa" in it as a kind of sdpa.
_NAMES = {(own, force): f"tuner_{own}{'_forced' * force}" for own in ("sdpa", "eager") for force in (False, True)}
_OWN = {name: own for (own, _), name in _NAMES.items()}
# Past this, transformers repeats the KV heads itself.
_MAX_GQA_HEAD_SIZE = 256
# Each model's source file defines this.
_EAGER_FUNCTION = "eager_attention_forward"


class _Registration:
    """Registers the functions when it is made or unpickled, so that a pickled model runs in another process."""

    def __init__(self) -> None:
        for (own, force), name in _NAMES.items():
            attend = _attention if own == "sdpa" else _attention_with_sinks
            AttentionInterface.register(name, functools.partial(attend, tuner_force=True) if force else attend)
            AttentionMaskInterface.register(name, functools.partial(_create_mask, own, force))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Registration, ()


class _Conversion:
    """Converts a mask to the ops' terms when the first layer needs it, so that a pass on torch's kernels never pays."""

    def __init__(self, arguments: dict[str, Any], window: tuple[int, int]) -> None:
        self.arguments, self.window = arguments, window

    @functools.cached_property
    def mask(self) -> Mask | None:
        """Return the converted mask, or None if it has holes or an unknown pattern. It syncs once to find out."""
        with contextlib.suppress(NotImplementedError):
            return create_mask(**self.arguments, always_sync=True)
        return None


def enable(model: nn.Module, force: bool) -> None:
    """Switch each part of a model that uses `sdpa`, or `eager` with sinks, through transformers' interface."""
    parts: list[Any] = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    own = {id(part.config): _OWN.get(name := part.config._attn_implementation, name) for part in parts}
    # Parts can share a config, so one that cannot switch keeps the others from it.
    kept = {id(part.config) for part in parts if not _can_switch(part.__class__, own[id(part.config)])}
    for part in parts:
        if id(part.config) not in kept and not part.config.output_attentions:
            part._tuner_registration = _Registration()
            # The public setter would also set every nested config, whichever implementation it has.
            part.config._attn_implementation_internal = _NAMES[own[id(part.config)], force]


def disable(model: nn.Module) -> None:
    """Switch the parts that `enable` switched back to their own attention."""
    part: Any
    for part in model.modules():
        if part.__dict__.pop("_tuner_registration", None) and part.config._attn_implementation in _OWN:
            part.config._attn_implementation_internal = _OWN[part.config._attn_implementation]


@functools.cache
def _can_switch(model_class: Any, own: str | None) -> bool:
    """Return whether a model's code takes its attention from the interface, and has no branch for its own kind."""
    classes = [
        each for each in model_class.__mro__ if issubclass(each, PreTrainedModel) and each is not PreTrainedModel
    ]
    source = ""
    for name in {each.__module__ for each in classes}:
        with contextlib.suppress(KeyError, OSError, TypeError):
            source += inspect.getsource(sys.modules[name])
    # A model that supports FlashAttention passes every option to the interface, so its eager function hides nothing.
    has_sinks = "s_aux=" in source and model_class._supports_flash_attn and not model_class._supports_sdpa
    one_function = {*re.findall(r"def (\w*eager\w*)\(", source)} == {_EAGER_FUNCTION}
    if not (own == "sdpa" or (own == "eager" and has_sinks and one_function)):
        return False
    compares = re.search(rf"_attn_implementation\s*(==|!=|in|not in)[^\n]*[\"']{own}[\"']", source)
    return "ALL_ATTENTION_FUNCTIONS" in source and not compares


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    tuner_force: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    out = None
    if not dropout and query.dim() == value.dim() == 4 and not changes_scores(others):
        if attention_mask is not None:
            out = _masked_attention(module, query, key, value, attention_mask, scaling, tuner_force, "sdpa with a mask")
        else:
            (_, h, sq, d), (_, hkv, sk, dv), causal = query.shape, value.shape, others.get("is_causal")
            causal = bool(sq > 1 and (getattr(module, "is_causal", True) if causal is None else causal))
            out = unmasked_attention(query, key, value, causal, scaling, tuner_force)
            if out is None and d == dv <= _MAX_GQA_HEAD_SIZE and (sq == sk or not causal):
                # transformers would make this same call. Skipping its checks pays for ours.
                out = scaled_dot_product_attention(
                    query, key, value, is_causal=causal, scale=scaling, enable_gqa=h != hkv
                )
                out = out.transpose(1, 2).contiguous()
    if out is not None:
        return out, None
    return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **others)


def _attention_with_sinks(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    tuner_force: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    needs_scores = others.get("dropout") or others.get("output_attentions") or changes_scores(others | {"s_aux": None})
    if attention_mask is not None and query.dim() == value.dim() == 4 and not needs_scores:
        scale, sinks = others.get("scaling"), others.get("s_aux")
        out = _masked_attention(module, query, key, value, attention_mask, scale, tuner_force, "unfused", sinks)
        if out is not None:
            return out, None
    modules = (sys.modules[each.__module__] for each in type(module).__mro__)
    eager = next(getattr(each, _EAGER_FUNCTION) for each in modules if hasattr(each, _EAGER_FUNCTION))
    return eager(module, query, key, value, attention_mask, **others)


def _masked_attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor: Tensor,
    scale: float | None,
    force: bool,
    fallback: Fallback,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """Return the attention from our kernel, or None if torch should compute it."""
    source = getattr(tensor, "tuner_mask", None)
    if not is_dynamo_compiling():
        # A model may have changed the mask in place.
        if getattr(tensor, "tuner_version", None) is None or tensor.tuner_version != tensor._version:  # type: ignore[attr-defined]
            return None
        source = source or getattr(tensor, "tuner_conversion", None)
    sizes = q.shape[0], q.shape[2], k.shape[2]
    if source is None or not use_attention(q, k, v, source.window, uses_decode_op(*sizes[1:]), force, fallback, sinks):
        return None
    mask = source if isinstance(source, Mask) else source.mask
    # A padded prefill runs the varlen op, of which the dense op's row says nothing.
    if mask is None or mask.sizes != sizes or (mask.cu_q is not None and not force):
        return None
    if mask.is_dense is not None:
        if is_dynamo_compiling() and needs_gradient(q, k, v):
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return dense_or_masked(q, k, v, mask.is_dense, tensor, mask.window, scale)
        if is_dynamo_compiling() or not mask.is_dense:
            return None
    return attention_forward(module, q, k, v, mask, scaling=scale, s_aux=sinks)[0]


def _create_mask(own: str, force: bool, **arguments: Any) -> Tensor | None:
    b, sq, sk = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    offset, function = arguments.get("q_offset", 0), arguments.get("mask_function", masking_utils.causal_mask_function)
    static_decode = isinstance(offset, Tensor) and uses_decode_op(sq, sk)
    make = masking_utils.sdpa_mask if own == "sdpa" else masking_utils.eager_mask
    size, causal = arguments.get("local_size"), "allow_is_bidirectional_skip" not in arguments
    window = ((size or 0) - 1, 0) if causal else (size or -1, size or -1)
    tensor: Any
    if is_dynamo_compiling():
        tensor = make(**arguments)
        # Values cannot be read here, so a mask's form must be certain, or else be checked when the graph runs.
        plain = function is masking_utils.causal_mask_function and arguments.get("attention_mask") is None
        if tensor is not None and static_decode and plain:
            end = (offset + sq - arguments.get("kv_offset", 0)).clamp(max=sk).to(torch.int32)
            tensor.tuner_mask = Mask((b, sq, sk), (-1, 0), end.expand(b).contiguous())
        elif tensor is not None and plain and not isinstance(offset, Tensor) and offset + sq == sk:
            tensor.tuner_mask = Mask((b, sq, sk), (-1, 0), sk)
        elif tensor is not None and own == "sdpa" and is_compiled_training(sq, sk):
            tensor.tuner_mask = Mask((b, sq, sk), window, sk, is_dense=read_flag(_is_window(tensor, window)))
            tensor.tuner_version = 0  # after a graph break, the layers may run eagerly
        return tensor

    # A tensor from inference mode has no version counter.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
        tensor = make(**arguments)
    if tensor is None or tensor.is_inference() or is_tracing():
        return tensor
    tensor.tuner_version = tensor._version
    if not static_decode:
        # The first layer advances a static cache's offset in place.
        arguments["q_offset"] = offset.clone() if isinstance(offset, Tensor) else offset
        tensor.tuner_conversion = _Conversion(arguments, window)
    # `generate` makes this mask outside the compiled model, which could not convert it.
    elif force or _decode_may_win(own, arguments, window, tensor.device):
        tensor.tuner_mask = _Conversion(arguments, window).mask
    return tensor


def _is_window(tensor: Tensor, window: tuple[int, int]) -> Tensor:
    """Return whether a square boolean mask hides just the keys that are outside the window."""
    (left, right), positions = window, torch.arange(tensor.shape[-1], device=tensor.device)
    ahead, everything = positions - positions[:, None], len(positions)
    seen = (ahead >= -(left if left >= 0 else everything)) & (ahead <= (right if right >= 0 else everything))
    return ~(seen ^ tensor).any()


def _decode_may_win(own: str, arguments: dict[str, Any], window: tuple[int, int], device: torch.device) -> bool:
    config = arguments.get("config")
    if not (h := getattr(config, "num_attention_heads", None)):
        return False
    d = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // h
    hkv = getattr(config, "num_key_value_heads", None) or h
    sizes = arguments["batch_size"], h, arguments["q_length"], d, hkv, arguments["kv_length"], d
    return decode_may_win(sizes, window, device, arguments["dtype"], "sdpa with a mask" if own == "sdpa" else "unfused")
