"""Converts a transformers attention mask to the windows, lengths and offsets that the ops take, once per forward pass.

transformers gives a mask as a function of indices. This module infers its form from the other arguments. Unless it is
the plain causal or bidirectional function, the result is then checked against the function at every query and key.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from tuner_kernels.attention.shapes import uses_decode_op
from tuner_kernels.integrations.transformers_compiled import read_flag

USE_EAGER = 'use attn_implementation="eager"'

_MAX_PAIRS_AT_ONCE = 2**26
# Inductor pastes this into C++ as it is, so it must hold no quotes.
_UNSUPPORTED_MASK = (
    "the attention mask has holes, or a pattern other than causal, full, sliding or packed: "
    "pad on the left to generate, or use eager attention"
)
_NOT_A_TENSOR = f"this model works on its attention mask as a tensor, which our attention does not make: {USE_EAGER}"


@dataclass(frozen=True)
class Mask:
    """An attention mask in the ops' terms, which the model passes to its layers in place of a mask tensor.

    Sequence b sees keys `first[b]` up to `end[b]`, within a window that aligns its last query with its last key.
    """

    sizes: tuple[int, int, int]  # b, sq, sk
    window: tuple[int, int]
    end: int | Tensor
    first: Tensor | None = None
    # If these are set, the batch is flattened and runs through the varlen op.
    cu_q: Tensor | None = None
    cu_k: Tensor | None = None
    used_q: Tensor | None = None
    used_k: Tensor | None = None
    max_seqlen: int = 0  # of the packed sequences, if there are any
    # In a compiled training step, a boolean on the host: whether the batch turns out not to need the varlen op.
    is_dense: Tensor | None = None

    # `generate` makes a static cache's mask in advance, and the model converts it again unless it has 4 dimensions.
    ndim = 4

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NOT_A_TENSOR)

    def __getitem__(self, index: Any) -> NoReturn:
        raise NotImplementedError(_NOT_A_TENSOR)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(_NOT_A_TENSOR)


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    always_sync: bool = False,
    **others: Any,
) -> Mask:
    """Convert a mask function and a padding mask to a Mask, for AttentionMaskInterface.

    It never returns None, which a model that computes its own attention would take to mean no mask. With
    `always_sync`, a decoding step is checked on the host too, and so never fails an assertion on the device.
    """
    if isinstance(attention_mask, Mask):
        return attention_mask
    if attention_mask is not None and attention_mask.dim() != 2:
        raise NotImplementedError(
            f"attention_mask is {list(attention_mask.shape)}: pass [batch, tokens], or {USE_EAGER}"
        )
    b, sq, sk = batch_size, q_length, kv_length
    chunk = getattr(others.get("config"), "attention_chunk_size", None)
    if chunk is not None and chunk == local_size and kv_offset + sk > chunk:
        raise NotImplementedError(f"chunked attention is not supported past one chunk of {chunk} tokens: {USE_EAGER}")

    full = mask_function is masking_utils.bidirectional_mask_function
    plain = full or mask_function is masking_utils.causal_mask_function
    causal = not full and (plain or "allow_is_bidirectional_skip" not in others)
    window = (-1, 0 if causal else -1)
    if local_size is not None and not plain:
        window = (local_size - 1, 0) if causal else (local_size, local_size)
    # A static cache's offset is a tensor that the first layer advances in place, so only this copy may be kept.
    start = q_offset - kv_offset
    mask = Mask((b, sq, sk), window, start + sq if causal else sk)
    may_sync = not uses_decode_op(sq, sk) and not is_tracing()

    checks, real, on_meta = [], None, torch.device(device).type == "meta"
    if isinstance(mask.end, Tensor):
        checks.append(mask.end <= sk)
        mask = replace(mask, end=mask.end.to(torch.int32).expand(b).contiguous())
    elif mask.end > sk:
        raise NotImplementedError(_UNSUPPORTED_MASK)
    if attention_mask is not None:
        real = masking_utils.prepare_padding_mask(attention_mask, sk, kv_offset)[:, kv_offset : kv_offset + sk]
        real = real.bool().expand(b, sk)
        mask, contiguous = _apply_padding(mask, real, start)
        checks.append(contiguous)
        if always_sync and causal:
            # Generation reads the last position, and where that is padding its output would differ from sdpa's.
            checks.append(real | (torch.arange(sk, device=real.device) != start + sq - 1))
    elif not plain and not use_vmap and not on_meta and isinstance(start, int) and start == 0 and sq == sk:
        mask = _detect_packing(mask, mask_function, q_offset, device, may_sync)

    if not plain:
        step = sq if torch.compiler.is_compiling() else max(_MAX_PAIRS_AT_ONCE // (b * sk), 1)
        for row in (0,) if step >= sq else range(0, sq, step):
            rows = min(step, sq - row)
            wanted = masking_utils.sdpa_mask(
                batch_size=b,
                q_length=rows,
                kv_length=sk,
                q_offset=q_offset + row,
                kv_offset=kv_offset,
                mask_function=mask_function,
                allow_is_causal_skip=False,
                use_vmap=use_vmap,
                device=device,
            )
            checks.append(_matches(mask, wanted[:, 0], row, start, real))
    # A meta tensor has no values to check.
    if checks and not on_meta:
        supported = torch.stack([check.all() for check in checks]).all()
        if may_sync:
            mask = _check_on_host(mask, supported)
        elif always_sync and not supported:
            raise NotImplementedError(_UNSUPPORTED_MASK)
        elif not always_sync:
            torch._assert_async(supported, _UNSUPPORTED_MASK)
    if uses_decode_op(sq, sk) and mask.used_q is None:
        return mask
    mask = with_varlen_offsets(mask)
    if mask.cu_k is not None and is_compiled_training(sq, sk):
        whole = [mask.cu_k[: b + 1] == torch.arange(b + 1, device=mask.cu_k.device) * sk]
        whole += [used == sk for used in (mask.used_q, mask.used_k) if used is not None]
        mask = replace(mask, is_dense=read_flag(torch.cat(whole).all()))
    return mask


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    # Traced by torch 2.11, this call would return True under torch.compile too.
    return torch.compiler.is_exporting()


def is_compiled_training(sq: int, sk: int) -> bool:
    """Return whether torch.compile is tracing a pass that may be a training step. An exported model never syncs."""
    compiling = torch.compiler.is_dynamo_compiling() and not _is_exporting()
    return compiling and torch.is_grad_enabled() and sq == sk


def _apply_padding(mask: Mask, real: Tensor, start: int | Tensor) -> tuple[Mask, Tensor]:
    """Return the mask without the padded keys, and whether each sequence's `real` (unpadded) keys are contiguous."""
    _, sq, sk = mask.sizes
    keys = torch.arange(sk, device=real.device)
    causal = mask.window[1] == 0
    if causal:
        real = real & (keys < start + sq)
    last = torch.where(real, keys + 1, 0).amax(1).to(torch.int32)
    first = last - real.sum(1, dtype=torch.int32)
    contiguous = ~real | (keys >= first[:, None])
    if causal:
        # Causality already hides padding on the right from every real query.
        end = torch.zeros_like(last) + mask.end
        return replace(mask, first=torch.where(last > 0, first, end), end=end), contiguous
    if mask.window[1] < 0:
        return replace(mask, first=first, end=last), contiguous
    # A window aligns the last query with the last key, so the queries must end where the keys do.
    used = (last - start).clamp(0, sq).to(torch.int32)
    return replace(mask, first=first, end=last, used_q=used), contiguous


def _detect_packing(
    mask: Mask, mask_function: Callable[..., Tensor], offset: int | Tensor, device: torch.device | str, may_sync: bool
) -> Mask:
    """Return the mask with the offsets of packed sequences. One begins at each token that cannot see the one before."""
    b, s, _ = mask.sizes
    rows, tokens = torch.arange(b, device=device)[:, None], torch.arange(1, s, device=device)[None] + offset
    begins = pad(
        ~mask_function(rows, rows.new_zeros(()), tokens, tokens - 1).expand(b, s - 1), (1, 0), value=True
    ).flatten()
    cu = pad(torch.where(begins, torch.arange(b * s, device=device), b * s).sort().values, (0, 1), value=b * s)
    cu, max_seqlen = cu.to(torch.int32), s
    # Counting the sequences needs a sync. Without one, each token gets a sequence, and the spare ones are empty.
    if may_sync:
        count, max_seqlen = torch.stack([begins.sum(), cu.diff().max()]).tolist()
        if count == b:
            return mask
        cu = cu[: count + 1]
    return replace(mask, cu_q=cu, cu_k=cu, max_seqlen=max_seqlen)


def _matches(mask: Mask, wanted: Tensor, row: int, start: int | Tensor, real: Tensor | None) -> Tensor:
    """Return whether the mask equals `wanted` [b, rows, sk] for the queries from `row` on, ignoring padding."""
    (b, sq, sk), (left, right), device = mask.sizes, mask.window, wanted.device
    queries, keys = torch.arange(wanted.shape[1], device=device)[:, None] + row, torch.arange(sk, device=device)
    end = mask.end[:, None, None] if isinstance(mask.end, Tensor) else mask.end
    at = queries + end - (sq if mask.used_q is None else mask.used_q[:, None, None])
    seen = keys < end
    if left >= 0:
        seen = seen & (keys >= at - left)
    if right >= 0:
        seen = seen & (keys <= at + right)
    if mask.cu_q is not None:
        sequence = torch.searchsorted(mask.cu_q, torch.arange(b * sk, device=device), right=True).view(b, sk)
        seen = seen & (sequence[:, queries] == sequence[:, None])
    wrong = seen ^ wanted  # Inductor fails on != between comparisons
    if real is not None:
        wrong = wrong & real[:, None]
        if right >= 0:
            wrong = wrong & real[:, (queries + start).clamp(0, sk - 1)]
    return ~wrong.any()


def _check_on_host(mask: Mask, supported: Tensor) -> Mask:
    """Sync with the device once, and raise for an unsupported mask. Simplify one with no padding for the dense op."""
    bounds = [x for x in (mask.end, mask.first) if isinstance(x, Tensor)]
    is_supported, *values = torch.cat([supported.to(torch.int32)[None], *bounds]).tolist()
    if not is_supported:
        raise NotImplementedError(_UNSUPPORTED_MASK)
    b, _, sk = mask.sizes
    ends, firsts = set(values[:b]), values[b:]
    if len(ends) != 1 or any(firsts) or (mask.used_q is not None and ends != {sk}):
        return mask
    return Mask(mask.sizes, mask.window, ends.pop())


def with_varlen_offsets(mask: Mask) -> Mask:
    """Return the mask with the varlen op's offsets, if its bounds are tensors."""
    b, sq, sk = mask.sizes
    if not isinstance(mask.end, Tensor):
        return mask
    rows = torch.arange(b + 1, dtype=torch.int32, device=mask.end.device)
    first = torch.zeros_like(mask.end) if mask.first is None else mask.first
    return replace(mask, cu_q=rows * sq, cu_k=rows * sk + pad(first, (0, 1)), used_k=mask.end - first)
