"""Attention for a compiled training step, whose mask may or may not hold padding or packed sequences.

Tracing cannot read the mask, and the backward pass of `torch.cond` would run the forward pass again. So the choice is
made at run time inside one op, which runs eager code and keeps that code's autograd graph for its backward op.
"""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard
from torch.utils.weak import WeakIdKeyDictionary
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils.import_utils import is_tracing

from tuner_kernels.attention.dense import flash_attn_func
from tuner_kernels.attention.varlen import flash_attn_varlen_func
from tuner_kernels.runtime import autocast

# A CUDA graph would replay the choice of the step that it captured. With fixed strides, Inductor would give the forward
# and the backward op separate copies of a recomputed input.
_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout)
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor is_dense, Tensor? sdpa_mask, Tensor? cu_q, Tensor? cu_k, "
    "Tensor? used_q, Tensor? used_k, float? scale, float? softcap, int left, int right"
)
_TENSORS, _DIFFERENTIABLE = 10, 4  # how many of the first arguments are tensors, and may have gradients


class _Graph(NamedTuple):
    out: Tensor
    inputs: list[Tensor]
    arguments: tuple[Any, ...]


# By the storage of a handle that is saved for the backward pass. A graph is freed with its handle.
_graphs = WeakIdKeyDictionary()


@torch.library.custom_op("tuner_transformers::read_flag", mutates_args=(), tags=_TAGS)
def read_flag(flag: Tensor) -> Tensor:
    """Copy a boolean to the host, so that all layers share one sync. Graph capture cannot sync, and gets False."""
    return torch.tensor(not is_tracing() and bool(flag), device="cpu")


@read_flag.register_fake
def _fake_flag(flag: Tensor) -> Tensor:
    return flag.new_empty((), device="cpu")


def dense_or_masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_dense: Tensor,
    mask: Tensor | tuple[Tensor | None, ...],
    window: tuple[int, int],
    scale: float | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Return the self-attention of [b, s, heads, d] tensors, from the dense op if the host's flag `is_dense` is set.

    Otherwise `mask` applies: a tensor for SDPA, or the varlen op's cu_q, cu_k, used_q and used_k.
    """
    q, k, v = autocast.cast(autocast.dtype_for(q), q, k, v)
    masks = (mask, None, None, None, None) if isinstance(mask, Tensor) else (None, *mask)
    return _forward(q, k, v, sinks, is_dense, *masks, scale, softcap, *window)[0]


def _attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, is_dense: Tensor, *others: Any) -> Tensor:
    sdpa_mask, cu_q, cu_k, used_q, used_k, scale, softcap, *window = others
    options = {"softmax_scale": scale, "window_size": tuple(window), "softcap": softcap, "sinks": sinks}
    b, s, h, _ = q.shape
    if is_dense:
        return flash_attn_func(q, k, v, **options)
    if sdpa_mask is not None:
        module: Any = SimpleNamespace(num_key_value_groups=h // k.shape[2])
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return sdpa_attention_forward(module, q, k, v, sdpa_mask, scaling=scale)[0]
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return flash_attn_varlen_func(q, k, v, cu_q, cu_k, s, s, used_q, used_k, **options).unflatten(0, (b, s))


@contextlib.contextmanager
def _with_autograd() -> Iterator[None]:
    """Switch autograd back on inside an op, without the caller's hooks for checkpointing or offloading."""
    with (
        _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        _SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
    ):
        yield


def _record(arguments: tuple[Any, ...]) -> _Graph:
    """Run the attention, and return its autograd graph."""
    with _with_autograd():
        inputs = [None if x is None else x.detach().requires_grad_() for x in arguments[:_DIFFERENTIABLE]]
        out = _attend(*inputs, *arguments[_DIFFERENTIABLE:]).contiguous()  # type: ignore[arg-type]
    return _Graph(out, [x for x in inputs if x is not None], arguments)


@torch.library.custom_op(
    "tuner_transformers::attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)", tags=_TAGS
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    graph, handle = _record(arguments), arguments[0].new_empty(1)
    _graphs[handle.untyped_storage()] = graph
    return graph.out.detach(), handle


@_forward.register_fake
def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(1)


@torch.library.custom_op(
    "tuner_transformers::attention_backward",
    mutates_args=(),
    schema=f"(Tensor dout, Tensor out, Tensor handle, {_ARGUMENTS}) -> Tensor[]",
    tags=_TAGS,
)
def _backward(dout: Tensor, out: Tensor, handle: Tensor, *arguments: Any) -> list[Tensor]:
    graph = _graphs.pop(handle.untyped_storage(), None)
    # If the compiler recomputed or moved a tensor, it may have reused the memory that the graph reads.
    if graph is None or _locations(graph.out, *graph.arguments) != _locations(out, *arguments):
        graph = _record(arguments)
    with _with_autograd():
        return [x.contiguous() for x in torch.autograd.grad(graph.out, graph.inputs, dout)]


@_backward.register_fake
def _fake_backward(dout: Tensor, out: Tensor, handle: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:_DIFFERENTIABLE] if x is not None]


def _locations(*values: Any) -> list[tuple[int, list[int]]]:
    """Return each tensor's address and strides. The stride of an axis of size 1 is arbitrary, and is left out."""
    tensors = (x for x in values if isinstance(x, Tensor))
    return [(x.data_ptr(), [step for step, n in zip(x.stride(), x.shape, strict=True) if n > 1]) for x in tensors]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:]


def _gradients(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    found = _backward(dout, *ctx.saved_tensors, *ctx.options)
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


_forward.register_autograd(_gradients, setup_context=_save)
