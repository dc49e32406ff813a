"""Traces a module's `forward` with torch.fx.

A trace holds only if the code depends on nothing that the trace missed. So the code may use only torch and the module's
own members, and a caller must check that the attributes which the trace read still have their values.
"""

import dis
import inspect
import types
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

_SCALARS = (bool, int, float, str, type(None), torch.dtype)
ACTIVATION_FUNCTIONS = (functional.relu, functional.gelu, functional.silu, torch.relu)
_PURE_BUILTINS = ("float", "int", "range", "enumerate", "zip", "tuple", "list")
_SIDE_EFFECTS = ("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME")
# The names of torch's functions that read or set global state start with these.
_STATEFUL = ("is_", "get_", "set_", "manual_seed", "backends", "compiler", "cuda", "xpu", "distributed")


def trace(module: nn.Module, *, methods: bool = False) -> tuple[fx.Graph, dict[str, Any]] | None:
    """Return the graph of a module's own `forward` and the attributes that it read, or None if a trace cannot hold.

    With `methods`, it may call other methods of its class. Those count among the attributes, as bound methods.
    """
    if not _self_contained(type(module).forward):
        return None
    tracer = _Tracer(methods)
    try:
        return tracer.trace_module(module), tracer.attributes
    except Exception:
        return None


def _self_contained(function: Any) -> bool:
    """Return whether a function has no `with`, `try`, closure or side effect, and no globals but torch and math."""
    if not isinstance(function, types.FunctionType) or function.__closure__:
        return False
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        instructions = list(dis.get_instructions(code))
        if any(each.opname in (*_SIDE_EFFECTS, "BEFORE_WITH", "LOAD_SPECIAL", "POP_EXCEPT") for each in instructions):
            return False
        if any(name.startswith(_STATEFUL) and name != "is_causal" for name in code.co_names):
            return False
        for name in {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}:
            value = function.__globals__.get(name)
            module_name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
            if str(module_name).partition(".")[0] not in ("torch", "math") and not (
                value is None and name in _PURE_BUILTINS
            ):
                return False
    return True


class _Members:
    """Stands for `self` during a trace. It gives proxies for children and tensors, and records the other attributes."""

    def __init__(self, module: nn.Module, tracer: "_Tracer") -> None:
        self.__module, self.__tracer = module, tracer

    def __iter__(self) -> Any:
        if type(self.__module).__iter__ is not nn.Sequential.__iter__:  # type: ignore[attr-defined]
            raise TypeError("only a Sequential's iteration is known")
        return (getattr(self, name) for name in self.__module._modules)

    def __getattr__(self, name: str) -> Any:
        module, tracer = self.__module, self.__tracer
        # A trace is for inference, whichever mode the module is in now.
        value: Any = False if name == "training" else getattr(module, name)
        if isinstance(value, nn.Module):
            return lambda *args, **kwargs: tracer.create_proxy("call_module", name, args, kwargs)
        if isinstance(value, Tensor):
            return tracer.create_proxy("get_attr", name, (), {})
        own_method = isinstance(value, types.MethodType) and value.__self__ is module
        if tracer.methods and own_method and _self_contained(value.__func__):
            tracer.attributes[name] = value
            return types.MethodType(value.__func__, self)
        if not (isinstance(value, _SCALARS) or any(value is each for each in ACTIVATION_FUNCTIONS)):
            raise TypeError(f"{name} may change without notice")
        tracer.attributes[name] = value
        return value


class _Tracer(fx.proxy.GraphAppendingTracer):
    """Records one module's own operations. Unlike `fx.Tracer`, it patches nothing global and enters no child."""

    def __init__(self, methods: bool) -> None:
        super().__init__(fx.Graph())
        self.methods = methods
        self.attributes: dict[str, Any] = {}

    def trace_module(self, module: nn.Module) -> fx.Graph:
        """Trace a call with a tensor for each required argument."""
        forward = type(module).forward
        _, *parameters = inspect.signature(forward).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        inputs = [_Proxy(self.graph.placeholder(f"input{index}"), self) for index in range(len(required))]
        self.graph.output(self.create_arg(forward(_Members(module, self), *inputs)))
        return self.graph

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor):
            raise TypeError("a tensor that the code makes may differ from call to call")
        return super().create_arg(a)


class _Proxy(fx.Proxy):
    """A proxy that refuses `x += y` and the like, which fx would record as if they left x unchanged."""

    def _refuse(self, *_: Any) -> Any:
        raise TypeError("an augmented assignment is not traced")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __iand__ = __ior__ = __imatmul__ = _refuse
