"""Decides whether a call runs our kernel or torch's, from the times that its table row records.

Answers are cached by shape. Under torch.compile an answer is a constant of the graph.
"""

import itertools
from collections.abc import Hashable
from typing import Any, Literal

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from tuner_kernels.acceleration.row_times import DEVICE_BOUND_US, Launch, Mode, row_wins, training_wins
from tuner_kernels.attention.shapes import MAX_HEAD_SIZE
from tuner_kernels.attention.templates import attn, attn_decode
from tuner_kernels.attention_backward.templates import attn_bwd
from tuner_kernels.backends import BACKENDS, allows_tf32
from tuner_kernels.common.dtypes import NAMES
from tuner_kernels.common.math import INTERPRETED
from tuner_kernels.gemm.backward import backward_shapes
from tuner_kernels.gemm.templates import gemm
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import lookup, table
from tuner_kernels.runtime.dispatch import needs_gradient, specialize_int
from tuner_kernels.runtime.interception import constant_under_compile
from tuner_kernels.template import Shape

# A lookup costs far more than a decoding step can spare, so this many successive key lengths share an answer.
_KEYS_PER_ANSWER = 64
_MAX_CACHED_ANSWERS = 16384

# Up to this many rows a narrow GEMM leaves much of a GPU idle, so stacking serves torch's kernel too.
_MAX_ROWS_TO_STACK = 1024

# With "torch, stacked", layers that read the same input share one of torch's GEMMs.
Gemm = Literal["ours", "torch, stacked", "torch"]
# The attention that runs if ours does not. transformers' eager attention is unfused.
Fallback = Literal["sdpa", "sdpa with a mask", "unfused"]

# A subclass may be quantised or sharded, and gives torch's functions its own meaning.
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

_answers: dict[Hashable, Any] = {}
lookup.derived_caches.append(_answers)


def may_win(kernel: str) -> bool:
    """Return False if no row of a kernel beats torch's. Eager code then need not look at a call's tensors."""
    if is_dynamo_compiling():
        return True
    if (answer := _answers.get(kernel)) is None:
        ratios = (row.eager_ratio or row.ratio or 0 for row in table.all_rows() if row.kernel == kernel)
        answer = _remember(kernel, any(ratio > 1 for ratio in ratios))
    return answer


def choose_gemm(x: Tensor, n: int, layout: str, bias: bool, act: str, force: bool) -> Gemm:
    """Return which GEMM should multiply x by a weight, to make n columns."""
    if is_dynamo_compiling():
        sizes = (x.shape[:-1].numel(), n, x.shape[-1])
        if force or not _all_static(sizes):
            return "ours" if force and _supported(x.device, x.dtype) else "torch"
        m, n, k = (specialize_int(size) for size in sizes)
        return _best_gemm((m, n, k), layout, bias, act, x.device, _compute_dtype(x), "compiled")
    dtype = _compute_dtype(x) if _is_any_autocast_enabled() else x.dtype
    # TF32 has rows of its own, and a program may switch it on at any time.
    tf32 = dtype is torch.float32 and not x.is_cpu and _supported(x.device, dtype) and allows_tf32(x.device)
    if (answer := _answers.get(key := (x.shape, dtype, tf32, x.device, n, layout, bias, act, force))) is None:
        answer = _remember(key, _decide_gemm(x, n, layout, bias, act, force))
    return answer


def train_with_gemm(x: Tensor, n: int, layout: str, bias: bool, weight_grad: bool, force: bool) -> bool:
    """Return whether our GEMM should multiply x by a weight, to make n columns, and then compute the gradients."""
    if not x.dim():
        return False
    if force:
        return _supported(x.device, x.dtype)
    # The rows are for an input that is stored token by token.
    if x.stride(-1) != 1:
        return False
    sizes, grads, dtype = (x.shape[:-1].numel(), n, x.shape[-1]), (x.requires_grad, weight_grad), _compute_dtype(x)
    if is_dynamo_compiling():
        if not _all_static(sizes):
            return False
        m, n, k = (specialize_int(size) for size in sizes)
        return _training_gemms_win((m, n, k), layout, bias, grads, x.device, dtype, "compiled")
    tf32 = dtype is torch.float32 and _supported(x.device, dtype) and allows_tf32(x.device)
    if (answer := _answers.get(key := (sizes, layout, bias, grads, x.device, dtype, tf32))) is None:
        answer = _remember(key, _training_gemms_win(sizes, layout, bias, grads, x.device, dtype, "prompt"))
    return answer


def use_ours(kernel: str, x: Tensor, sizes: dict[str, int], keys: Shape, force: bool) -> bool:
    """Return whether a template should replace several of torch's kernels. The dtype is x's, unless in `keys`."""
    if force or not _supported(x.device, x.dtype):
        return force and _supported(x.device, x.dtype)
    name = NAMES[_compute_dtype(x)]
    keys = {"dtype": name, "out": name} | keys
    if is_dynamo_compiling():
        if not _all_static(tuple(sizes.values())):
            return False
        static = {key: specialize_int(size) for key, size in sizes.items()}
        return _shape_wins(kernel, tuple((static | keys).items()), x.device, "compiled")
    shape = tuple((sizes | keys).items())
    if (answer := _answers.get(key := (kernel, shape, x.device))) is None:
        answer = _remember(key, _shape_wins(kernel, shape, x.device, "step"))
    return answer


@constant_under_compile
def _shape_wins(kernel: str, shape: tuple[tuple[str, Any], ...], device: torch.device, mode: Mode) -> bool:
    template: Any = TEMPLATES[kernel]
    keys = dict(shape)
    return 0 not in map(keys.get, template.sizes) and row_wins(Launch(template, keys), device, mode, 0)


def autocast_copies(weight: Tensor) -> bool:
    """Return whether autocast would cast a weight. torch keeps that copy for a parameter, and we would make it anew."""
    return (is_dynamo_compiling() or _is_any_autocast_enabled()) and _compute_dtype(weight) != weight.dtype


def use_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: tuple[int, int],
    decode: bool,
    force: bool,
    fallback: Fallback = "sdpa",
    sinks: Tensor | None = None,
) -> bool:
    """Return whether the dense or the decode op should attend with these [b, heads, s, d] tensors."""
    trains = needs_gradient(q, k, v, sinks)
    if trains and decode:
        return False
    kernel = "attn-bwd" if trains else "attn-decode" if decode else "attn"
    if is_dynamo_compiling():
        sizes = (*q.shape, *v.shape[1:])
        if not _compatible(q, k, v, sinks) or not _allows_fused_attention():
            return False
        if force or not _all_static(sizes):
            return force
        sizes = tuple(specialize_int(n) for n in sizes)
        return _attention_wins(sizes, window, kernel, fallback, q.device, _compute_dtype(q), "compiled")
    if not (force or may_win(kernel) or fallback == "unfused" or (trains and may_win("attn"))):
        return False
    b, hkv, sk, dv = v.shape
    dtype = _compute_dtype(q) if _is_any_autocast_enabled() else q.dtype
    keys = sk // _KEYS_PER_ANSWER if decode else sk
    deterministic = trains and torch.are_deterministic_algorithms_enabled()
    key = (q.shape, b, hkv, keys, dv, window, kernel, fallback, dtype, q.device, force, deterministic)
    if (answer := _answers.get(key)) is None:
        sizes = (*q.shape, hkv, sk, dv)
        mode: Mode = "step" if decode else "prompt"
        answer = _remember(key, force or _attention_wins(sizes, window, kernel, fallback, q.device, dtype, mode))
    return answer and _allows_fused_attention() and _compatible(q, k, v, sinks)


@constant_under_compile
def _allows_fused_attention() -> bool:
    """Return False under `sdpa_kernel(SDPBackend.MATH)`, which a program sets for second derivatives or precision."""
    flags = torch.backends.cuda  # they apply to every device
    fused = flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled()
    return fused or not flags.math_sdp_enabled()


def decode_may_win(
    sizes: tuple[int, ...],
    window: tuple[int, int],
    device: torch.device,
    dtype: torch.dtype,
    fallback: Fallback = "sdpa with a mask",
) -> bool:
    """Return whether a masked decoding step may run our kernel. `sizes` are b, h, sq, d, hkv, sk and dv."""
    if (answer := _answers.get(key := (sizes, window, device, dtype, fallback))) is None:
        answer = _remember(key, _attention_wins(sizes, window, "attn-decode", fallback, device, dtype, "compiled"))
    return answer


@constant_under_compile
def _attention_wins(
    sizes: tuple[int, ...],
    window: tuple[int, int],
    kernel: str,
    fallback: Fallback,
    device: torch.device,
    dtype: torch.dtype,
    mode: Mode,
) -> bool:
    """Return whether an attention template wins. "attn-bwd" stands for the forward and the backward pass together."""
    if not _supported(device, dtype) or 0 in sizes:
        return False
    shape: Shape = dict(zip(("b", "h", "sq", "d", "hkv", "sk", "dv"), sizes, strict=True))
    if shape["h"] % shape["hkv"] or max(shape["d"], shape["dv"]) > MAX_HEAD_SIZE:
        return False
    decode = kernel == "attn-decode"
    shape |= {"window": window[0] + 1, "dtype": NAMES[dtype]} | ({} if decode else {"causal": int(window[1] == 0)})
    grouped = shape["h"] > shape["hkv"]
    # Copying each KV head for every query head takes at least twice the time of the SDPA call that a decoding row was
    # timed beside, since decoding is bound by memory. So does storing a prompt's scores and reading them back.
    if fallback == "unfused":
        slower = grouped or not decode
    else:
        # transformers copies the heads in compiled code with a mask, except on XPU.
        slower = (fallback, mode) == ("sdpa with a mask", "compiled") and decode and grouped and device.type != "xpu"
    forward = Launch(attn_decode if decode else attn, shape, torch_slowdown=2 if slower else 1)
    if kernel == "attn-bwd":
        return training_wins([forward, forward._replace(template=attn_bwd)], device, mode)
    return row_wins(forward, device, mode, DEVICE_BOUND_US)


def _decide_gemm(x: Tensor, n: int, layout: str, bias: bool, act: str, force: bool) -> Gemm:
    if not x.dim() or not x.numel():
        return "torch"
    if force:
        return "ours" if _supported(x.device, x.dtype) else "torch"
    mode: Mode = "prompt" if x.dim() > 2 and x.shape[-2] > 1 else "step"
    return _best_gemm((x.shape[:-1].numel(), n, x.shape[-1]), layout, bias, act, x.device, _compute_dtype(x), mode)


@constant_under_compile
def _best_gemm(
    sizes: tuple[int, int, int], layout: str, bias: bool, act: str, device: torch.device, dtype: torch.dtype, mode: Mode
) -> Gemm:
    if not _supported(device, dtype) or 0 in sizes:
        return "torch"
    shape = _gemm_shape(sizes, layout, bias, act, device, dtype)
    if row_wins(Launch(gemm, shape), device, mode, DEVICE_BOUND_US * (1 if act == "none" else 2)):
        return "ours"
    return "torch, stacked" if shape["m"] <= _MAX_ROWS_TO_STACK else "torch"


@constant_under_compile
def _training_gemms_win(
    sizes: tuple[int, int, int],
    layout: str,
    bias: bool,
    grads: tuple[bool, bool],
    device: torch.device,
    dtype: torch.dtype,
    mode: Mode,
) -> bool:
    if not _supported(device, dtype) or 0 in sizes:
        return False
    shape = _gemm_shape(sizes, layout, bias, "none", device, dtype)
    for_input, for_weight = backward_shapes(shape)
    # A weight's gradient is a sum over the tokens.
    backward = Launch(gemm, for_input), Launch(gemm, for_weight, length_keys=("k",))
    return training_wins([Launch(gemm, shape), *itertools.compress(backward, grads)], device, mode)


def _gemm_shape(
    sizes: tuple[int, int, int], layout: str, bias: bool, act: str, device: torch.device, dtype: torch.dtype
) -> Shape:
    (m, n, k), operands = sizes, "tf32" if dtype == torch.float32 and allows_tf32(device) else NAMES[dtype]
    shape: Shape = {"m": m, "n": n, "k": k, "layout": layout, "bias": int(bias), "act": act}
    return shape | {"dtype": operands, "out": NAMES[dtype]}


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


def can_take(x: Tensor, *others: Tensor | None, any_dtype: bool = False, any_grad: bool = False) -> bool:
    """Return whether the ops can take these tensors together, with the result that torch's own op would give."""
    grad, device, dtype = not any_grad and torch.is_grad_enabled(), x.device, x.dtype
    for each in (x, *others):
        if each is None:
            continue
        if type(each) not in PLAIN_TENSORS or each.device != device or each.layout != torch.strided:
            return False
        if grad and each.requires_grad:
            return False
        if each.dtype != dtype and not any_dtype and _compute_dtype(each) != _compute_dtype(x):
            return False
    # vmap, forward-mode gradients and torch.jit.trace have no rule for the ops.
    return is_dynamo_compiling() or not (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def _compatible(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> bool:
    (b, h, sq, d), (_, hkv, sk, dv) = q.shape, v.shape
    if k.shape != (b, hkv, sk, d) or v.shape[0] != b or not (b and hkv and sq and sk) or h % hkv:
        return False
    if sinks is not None and not (sinks.shape == (h,) and can_take(q, sinks, any_dtype=True, any_grad=True)):
        return False
    return max(d, dv) <= MAX_HEAD_SIZE and _supported(q.device, q.dtype) and can_take(q, k, v, any_grad=True)


def _remember(key: Hashable, answer: Any) -> Any:
    if len(_answers) >= _MAX_CACHED_ANSWERS:
        _answers.clear()
    _answers[key] = answer
    return answer
