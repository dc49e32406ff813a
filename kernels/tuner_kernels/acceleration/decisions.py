"""Decides whether a call runs our kernel or torch's, from the ratio that its table row records.

A layer's call first meets a dict that holds the answer. Under torch.compile the answer is a constant of the graph.
"""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuner_kernels.attention.shapes import MAX_HEAD_SIZE
from tuner_kernels.attention.templates import attn, attn_decode
from tuner_kernels.backends import BACKENDS, allows_tf32, hardware_of
from tuner_kernels.common.dtypes import NAMES
from tuner_kernels.common.math import INTERPRETED
from tuner_kernels.gemm.templates import gemm
from tuner_kernels.runtime import lookup
from tuner_kernels.runtime.dispatch import specialize_int

# A lookup costs far more than a decoding step can spare, so this many successive key lengths share an answer.
_KEYS_PER_ANSWER = 64
_MAX_CACHED_ANSWERS = 16384

# A subclass may be quantised or sharded, and gives torch's functions its own meaning.
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

_answers: dict[Hashable, bool] = {}
lookup.derived_caches.append(_answers)


def use_gemm(x: Tensor, n: int, layout: str, bias: bool, act: str, force: bool) -> bool:
    """Return whether `fused_gemm` should multiply x by a weight, to make n columns."""
    if is_dynamo_compiling():
        sizes = (x.shape[:-1].numel(), n, x.shape[-1])
        if force or not _all_static(sizes):
            return force and _supported(x.device, x.dtype)
        m, n, k = (specialize_int(size) for size in sizes)
        return _gemm_wins(m, n, k, layout, bias, act, x.device, _compute_dtype(x))
    dtype = _compute_dtype(x) if torch._C._is_any_autocast_enabled() else x.dtype
    if dtype is torch.float32:
        return _use_fp32_gemm(x, n, layout, bias, act, force)
    if (answer := _answers.get(key := (x.shape, dtype, x.device, n, layout, bias, act, force))) is None:
        answer = _remember(key, _decide_gemm(x, n, layout, bias, act, force))
    return answer


def use_attention(q: Tensor, k: Tensor, v: Tensor, window: tuple[int, int], decode: bool, force: bool) -> bool:
    """Return whether the dense or the decode op should attend with these [b, heads, s, d] tensors."""
    if is_dynamo_compiling():
        sizes = (*q.shape, *v.shape[1:])
        if not _compatible(q, k, v):
            return False
        if force or not _all_static(sizes):
            return force
        return attention_wins(tuple(specialize_int(n) for n in sizes), window, decode, q.device, _compute_dtype(q))
    b, hkv, sk, dv = v.shape
    dtype = _compute_dtype(q) if torch._C._is_any_autocast_enabled() else q.dtype
    key = (q.shape, b, hkv, sk // _KEYS_PER_ANSWER if decode else sk, dv, window, decode, dtype, q.device, force)
    if (answer := _answers.get(key)) is None:
        sizes = (*q.shape, hkv, sk, dv)
        answer = _remember(key, force or attention_wins(sizes, window, decode, q.device, dtype))
    return answer and _compatible(q, k, v)


def decode_may_win(sizes: tuple[int, ...], window: tuple[int, int], device: torch.device, dtype: torch.dtype) -> bool:
    """Return `attention_wins` for the decode op, cached, for a caller that has no tensors yet."""
    if (answer := _answers.get(key := (sizes, window, device, dtype))) is None:
        answer = _remember(key, attention_wins(sizes, window, True, device, dtype))
    return answer


def attention_wins(
    sizes: tuple[int, ...], window: tuple[int, int], decode: bool, device: torch.device, dtype: torch.dtype
) -> bool:
    """Return whether the table says that our attention beats torch's. `sizes` are b, h, sq, d, hkv, sk and dv."""
    if not _supported(device, dtype) or 0 in sizes:
        return False
    shape = dict(zip(("b", "h", "sq", "d", "hkv", "sk", "dv"), sizes, strict=True))
    if shape["h"] % shape["hkv"] or max(shape["d"], shape["dv"]) > MAX_HEAD_SIZE:
        return False
    own_keys = {"page": 0} if decode else {"causal": int(window[1] == 0)}
    scores = {"window": window[0] + 1, "softcap": 0.0, "dtype": NAMES[dtype]}
    return lookup.beats_peers(attn_decode if decode else attn, shape | own_keys | scores, hardware_of(device))


def _use_fp32_gemm(x: Tensor, n: int, layout: str, bias: bool, act: str, force: bool) -> bool:
    # TF32 has rows of its own, and a program may switch it on at any time.
    tf32 = not x.is_cpu and _supported(x.device, x.dtype) and allows_tf32(x.device)
    if (answer := _answers.get(key := (x.shape, tf32, x.device, n, layout, bias, act, force))) is None:
        answer = _remember(key, _decide_gemm(x, n, layout, bias, act, force))
    return answer


def _decide_gemm(x: Tensor, n: int, layout: str, bias: bool, act: str, force: bool) -> bool:
    if not x.dim() or not x.numel():
        return False
    if force:
        return _supported(x.device, x.dtype)
    return _gemm_wins(x.shape[:-1].numel(), n, x.shape[-1], layout, bias, act, x.device, _compute_dtype(x))


def _gemm_wins(
    m: int, n: int, k: int, layout: str, bias: bool, act: str, device: torch.device, dtype: torch.dtype
) -> bool:
    if not _supported(device, dtype) or 0 in (m, n, k):
        return False
    operands = "tf32" if dtype == torch.float32 and allows_tf32(device) else NAMES[dtype]
    shape = {"m": m, "n": n, "k": k, "b": 1, "layout": layout, "bias": int(bias), "act": act}
    others = {"residual": 0, "pre": "none", "scales": "none", "dtype": operands, "out": NAMES[dtype]}
    return lookup.beats_peers(gemm, shape | others, hardware_of(device))


# This is what torch.compiler.assume_constant_result does, but calling that would import the whole compiler.
vars(attention_wins)["_dynamo_marked_constant"] = vars(_gemm_wins)["_dynamo_marked_constant"] = True


def _all_static(sizes: tuple[int, ...]) -> bool:
    # This imports sympy, which only torch.compile needs.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return all(has_static_value(size) for size in sizes)


def _supported(device: torch.device, dtype: torch.dtype) -> bool:
    kind = device.type
    return dtype in NAMES and (INTERPRETED if kind == "cpu" else kind == "meta" or kind in BACKENDS)


def _compute_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    casts = kind in BACKENDS and x.dtype in NAMES and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casts else x.dtype


def can_take(x: Tensor, *others: Tensor | None) -> bool:
    """Return whether the ops can take these tensors together, with the result that torch's own op would give."""
    grad, device, dtype = torch.is_grad_enabled(), x.device, x.dtype
    for each in (x, *others):
        if each is None:
            continue
        if type(each) not in PLAIN_TENSORS or each.device != device or each.layout != torch.strided:
            return False
        if (grad and each.requires_grad) or (each.dtype != dtype and _compute_dtype(each) != _compute_dtype(x)):
            return False
    # vmap, forward-mode gradients and torch.jit.trace have no rule for the ops.
    return is_dynamo_compiling() or not (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def _compatible(q: Tensor, k: Tensor, v: Tensor) -> bool:
    (b, h, sq, d), (_, hkv, sk, dv) = q.shape, v.shape
    if k.shape != (b, hkv, sk, d) or v.shape[0] != b or not (b and hkv and sq and sk) or h % hkv:
        return False
    return max(d, dv) <= MAX_HEAD_SIZE and _supported(q.device, q.dtype) and can_take(q, k, v)


def _remember(key: Hashable, answer: bool) -> bool:
    if len(_answers) >= _MAX_CACHED_ANSWERS:
        _answers.clear()
    _answers[key] = answer
    return answer
