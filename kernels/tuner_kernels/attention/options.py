"""The options that callers of FlashAttention pass: those that are used, the hints, and those that are refused."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention.arguments import is_fp8
from tuner_kernels.attention.inputs import ScoreOptions
from tuner_kernels.runtime.dispatch import check_device_and_grad

# Features of FlashAttention, and of vLLM's and SGLang's forks, that the ops lack. Each one's default is accepted.
_UNSUPPORTED: dict[str, Any] = {
    "dropout_p": 0.0,
    # Absorbed multi-head latent attention.
    **dict.fromkeys(("qv", "q_v")),
    "only_qv": False,
    # Context parallelism.
    "cp_world_size": 1,
    "cp_rank": 0,
    "cp_tot_seqused_k": None,
    # FlashAttention-4.
    **dict.fromkeys(("aux_tensor_leading_dims", "aux_tensors", "block_sparse_tensors", "dynamic_causal", "mask_mod")),
    **dict.fromkeys(("gather_kv_indices", "gather_kv_valid_length", "output_scale", "score_mod", "sfq", "sfk", "sfv")),
    **dict.fromkeys(("rel_bias", "rel_bias_prep_cache")),
    "rel_bias_presheared": False,
    # SGLang's kernel for Intel GPUs.
    "bidirectional_block_ids": None,
    # Only `flash_attn_with_kvcache` has these.
    **dict.fromkeys(("cu_seqlens_k_new", "cu_seqlens_q", "max_seqlen_q")),
}
# These choose a schedule or an implementation, and change no result.
_HINTS = ("deterministic", "fa_version", "is_mix_batch", "scheduler_metadata", "ver")
_ORDER = "Positional options are in FlashAttention-3's order, with no dropout_p"


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int | None = None,
    num_heads_kv: int | None = None,
    headdim: int | None = None,
    cache_seqlens: Tensor | None = None,
    *others: Any,
    **other_keywords: Any,
) -> Tensor:
    """Return an empty int32 tensor to pass as `scheduler_metadata`. The ops need no schedule to be made ahead.

    It takes the arguments of FlashAttention-3's function, and of vLLM's and SGLang's.
    """
    return torch.empty(0, dtype=torch.int32, device=None if cache_seqlens is None else cache_seqlens.device)


def check_others(options: dict[str, Any], qv: Tensor | None) -> None:
    """Raise for a keyword argument that is unknown, or that asks for a feature that the ops lack."""
    if isinstance(qv, bool):
        raise TypeError(f"qv is {qv}. {_ORDER}")
    for name, value in (*options.items(), ("qv", qv)):
        if name in _HINTS:
            continue
        if name not in _UNSUPPORTED:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if isinstance(value, Tensor) or value != _UNSUPPORTED[name]:
            raise NotImplementedError(f"{name} is not supported: leave it at {_UNSUPPORTED[name]}")


def resolve_alias(**names: Tensor | None) -> Tensor | None:
    """Return an argument that has two names, under whichever it was passed."""
    first, second = names.values()
    if first is not None and second is not None:
        raise ValueError(f"{' and '.join(names)} are two names for one thing: pass only one")
    return second if first is None else first


def length_hint(length: int | Tensor | None) -> int:
    """Return a `max_seqlen` as an int, or 0 if it is unknown. torch.compile cannot read a tensor's value."""
    if isinstance(length, Tensor):
        return 0 if torch.compiler.is_compiling() or length.is_meta else int(length)
    return whole_number("max_seqlen", length)


def whole_number(name: str, value: Any) -> int:
    """Return an integer option, or 0 for None. The torch op would refuse a float only after the cache was written."""
    if isinstance(value, (float, str)):
        raise TypeError(f"{name} is {value!r}: it must be an int")
    return 0 if value is None else value


def score_options(
    d: int,
    softmax_scale: float | None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float | None = None,
    chunk: int | None = None,
) -> ScoreOptions:
    """Convert FlashAttention's scaling and masking options to a ScoreOptions."""
    softcap, chunk = 0.0 if softcap is None else softcap, whole_number("attention_chunk", chunk)
    if softcap < 0 or chunk < 0:
        raise ValueError(f"softcap is {softcap} and attention_chunk is {chunk}: each must be positive, or 0 for none")
    if (isinstance(causal, float) and causal not in (0, 1)) or (isinstance(causal, Tensor) and causal.numel() != 1):
        raise TypeError(f"causal must be a bool. {_ORDER}")
    if not torch.compiler.is_compiling() and isinstance(softmax_scale, int | float) and softmax_scale == 0:
        warnings.warn(f"softmax_scale is 0, so all keys get the same weight. {_ORDER}", stacklevel=2)
    sides = (-1, -1) if window_size is None else window_size
    # FlashAttention-4 writes an open side as None.
    left, right = (-1 if side is None else whole_number("window_size", side) for side in sides)
    return ScoreOptions(
        d**-0.5 if softmax_scale is None else softmax_scale, left, 0 if causal else right, softcap, chunk
    )


def descales_of(tensors: Sequence[Tensor], descales: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Return the descales of q, k and v, with None for a tensor that is not fp8. FlashAttention-3 ignores those too."""
    return tuple(descale if is_fp8(x) else None for x, descale in zip(tensors, descales, strict=True))


def with_tensors(
    options: ScoreOptions,
    q: Tensor,
    b: int,
    hkv: int,
    sinks: Tensor | None,
    slopes: Tensor | None,
    descales: Sequence[Tensor | None],
) -> ScoreOptions:
    """Check the options that have a value for each head, and return the ScoreOptions with them."""
    h, (q_descale, k_descale, v_descale) = q.shape[-2], descales
    _check_broadcasts(q, (b, h), sinks=sinks, alibi_slopes=slopes)
    _check_broadcasts(q, (b, hkv), q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    if sinks is not None and tuple(sinks.shape) != (h,):
        raise ValueError(f"sinks is {list(sinks.shape)}: it must be [{h}]")
    return ScoreOptions(*options[:5], sinks, slopes, *descales)


def _check_broadcasts(q: Tensor, sizes: tuple[int, int], **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is None:
            continue
        check_device_and_grad(q=q, **{name: x})
        if not x.is_floating_point():
            raise TypeError(f"{name} is {x.dtype}: it must hold floats")
        # torch.compile gets `in` wrong for symbolic sizes.
        pairs = zip(x.shape[::-1], sizes[::-1], strict=False)
        if x.dim() > 2 or any(size != full and size != 1 for size, full in pairs):
            raise ValueError(f"{name} is {list(x.shape)}: it must be [{sizes[0]}, {sizes[1]}], or broadcast to that")
