"""Caches each op's launch plans, by the layout of its arguments, and decides which calls may use one.

An op's second call with a layout is traced. Later ones run the plan, and skip the checks and `torch.ops`.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    _pop_torch_function_stack,
    _push_on_torch_function_stack,
)
from torch._C._autograd import _profiler_enabled
from torch.compiler import is_compiling
from torch.nn import Parameter
from torch.overrides import _get_current_function_mode
from torch.utils._device import DeviceContext

from tuner_kernels.common.operands import recorder
from tuner_kernels.runtime import direct_launch
from tuner_kernels.runtime.interception import hidden_from_dynamo
from tuner_kernels.runtime.symbols import GUARD_FAILED
from tuner_kernels.runtime.tracing import Plan, Trace

F = TypeVar("F", bound=Callable[..., Any])
# The arguments that grow from one decoding step to the next: each tensor's axis, or None for an int.
Growing = Mapping[str, int | None]

MAX_LAYOUTS = 4096
# A layout has several plans if its growing lengths meet other configs or specialisations.
MAX_PLANS_PER_LAYOUT = 64

enabled = direct_launch.is_supported()
# Each layout's plans, the last one used first. Entries are replaced and never changed, so threads need no lock.
cache: dict[Hashable, tuple[Plan, ...]] = {}

_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype})
# Sends a call to the ordinary path. The plan of a call that could not be traced returns it too.
_NO_PLAN = object()


def planned(growing: Growing | None = None, *, inside_op: bool = False) -> Callable[[F], F]:
    """Decorate an op to run from plans. `inside_op` is for the function that `torch.ops` dispatches to.

    The op must depend only on its arguments' layouts and values, autocast, the tables, and `tracing.setting`.
    """

    def decorate(op: F) -> F:
        positional, grows = op.__code__.co_varnames[: op.__code__.co_argcount], growing or {}

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or (result := _run(op, positional, grows, inside_op, args, kwargs)) is _NO_PLAN:
                return op(*args, **kwargs)
            return result

        # torch.compile limits the recompilations of each code object, so the ops must not share one.
        call.__code__ = call.__code__.replace(co_name=op.__name__)
        return cast(F, functools.wraps(op)(call))

    return decorate


@hidden_from_dynamo
def _run(
    op: Any,
    positional: tuple[str, ...],
    growing: Growing,
    inside_op: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run a call from its plan and return the result, or return `_NO_PLAN`."""
    if not enabled or _is_observed(inside_op):
        return _NO_PLAN
    if _is_torch_function_mode_enabled():
        # `torch.set_default_device` is such a mode. It means nothing to an op, which allocates beside its inputs.
        if _len_torch_function_stack() > 1 or type(_get_current_function_mode()) is not DeviceContext:
            return _NO_PLAN
        mode = _pop_torch_function_stack()
        try:
            return _run(op, positional, growing, inside_op, args, kwargs)
        finally:
            _push_on_torch_function_stack(mode)
    names, values = positional[: len(args)], args
    if kwargs:
        names, values = (*names, *kwargs), (*args, *kwargs.values())
    if (key := _key(op, names, values, len(args), growing)) is None:
        return _NO_PLAN
    plans = cache.get(key)
    if plans and (result := plans[0](values)) is not GUARD_FAILED:
        return result
    return _run_other_plan(key, plans, values, functools.partial(_trace, op, names, values, len(args), growing))


def _is_observed(inside_op: bool) -> bool:
    """Return whether something needs to see the call of `torch.ops`, the tensor operations, or Triton's launch."""
    return (
        _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or (_profiler_enabled() and not inside_op)
        or direct_launch.is_hooked()
    )


def _key(op: Any, names: tuple[str, ...], values: tuple[Any, ...], positional: int, growing: Growing) -> Hashable:
    """Return all that a plan may assume about a call, or None if the call must take the ordinary path."""
    key: list[Any] = [op, names, positional, _is_any_autocast_enabled() and _autocast_state(values)]
    try:
        for index, x in enumerate(values):
            kind, name = type(x), names[index]
            if kind is Tensor or kind is Parameter:
                if (x.requires_grad and torch.is_grad_enabled()) or x.is_neg():
                    return None
                if name in growing and (axis := growing[name]) is not None:
                    sizes = [*x.shape]
                    sizes[axis] = -1
                    key.append((*sizes, x.stride()[-1], x.dtype, x.device, x.data_ptr() & 15))
                else:
                    key.append((x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15))
            elif x is None:
                key.append(None)
            elif kind in _SCALARS:
                key.append(int if kind is int and name in growing else (kind, x))
            elif kind is tuple or kind is list or kind is dict:
                kinds = (*map(type, x.values() if kind is dict else x),)
                if not _SCALARS.issuperset(kinds):
                    return None
                key.append((kind, kinds, *(x.items() if kind is dict else x)))
            else:
                return None
    except (IndexError, RuntimeError):
        # Too many arguments, too few axes, or a tensor without strides or storage. The op will say which.
        return None
    return tuple(key)


def _autocast_state(values: tuple[Any, ...]) -> Hashable:
    kind = next((x.device.type for x in values if isinstance(x, Tensor)), "meta")
    return kind != "meta" and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)


def _run_other_plan(
    key: Hashable, plans: tuple[Plan, ...] | None, values: tuple[Any, ...], make_plan: Callable[[], Plan]
) -> Any:
    """Run a call that its layout's first plan does not serve."""
    if plans is None:
        # A trace costs several ordinary calls, so a layout that comes only once does not get one.
        if len(cache) >= MAX_LAYOUTS:
            cache.clear()
        cache[key] = ()
        return _NO_PLAN
    for plan in plans[1:]:
        if (result := plan(values)) is not GUARD_FAILED:
            break
    else:
        result = (plan := make_plan())(values)
    cache[key] = (plan, *(other for other in plans if other is not plan))[:MAX_PLANS_PER_LAYOUT]
    return _NO_PLAN if result is GUARD_FAILED else result


def _trace(op: Any, names: tuple[str, ...], values: tuple[Any, ...], positional: int, growing: Growing) -> Plan:
    """Return a call's plan. If the trace fails, the plan sends all calls that would fail alike to the ordinary path."""
    trace = Trace(len(values))
    token = recorder.set(trace)
    try:
        named = enumerate(zip(names, values, strict=True))
        traced = [trace.argument(index, x, name in growing, growing.get(name)) for index, (name, x) in named]
        return trace.plan(op(*traced[:positional], **dict(zip(names[positional:], traced[positional:], strict=True))))
    except Exception:
        # Nothing has been launched. If the call is at fault, the ordinary path raises the error.
        return trace.program.build([f"return {trace.program.source_of(_NO_PLAN)}"])
    finally:
        recorder.reset(token)
