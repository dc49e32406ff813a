"""The objects that replace a Linear layer's `forward`: alone, or as one of several that read the same input."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as all_modules

from tuner_kernels.acceleration import stacking
from tuner_kernels.acceleration.decisions import PLAIN_TENSORS, can_take, use_gemm
from tuner_kernels.gemm.op import fused_gemm


class Override:
    """Replaces a method of one module, as an attribute of the instance, so that the module's class stays the same.

    It refers to the module weakly. A cycle would keep a deleted model's weights until the next garbage collection.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"module": self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, module=_gone if state["module"] is None else weakref.ref(state["module"]))


class LinearForward(Override):
    """The `forward` of an `nn.Linear`, or of transformers' `Conv1D`, whose weight is stored [in, out]."""

    def __init__(self, module: nn.Module, force: bool) -> None:
        super().__init__(module)
        self.force, self.layout = force, "nt" if type(module) is nn.Linear else "nn"

    def __call__(self, input: Tensor) -> Tensor:
        module = self.module()
        parameters = module._parameters
        # Pruning and parametrizations take these out of `_parameters`. Reading them here skips a slow `__getattr__`.
        if self.layout == "nt" and "weight" in parameters and "bias" in parameters:
            weight, bias = parameters["weight"], parameters["bias"]
            if (
                type(input) is Tensor
                and not input.is_nested
                and use_gemm(input, weight.shape[0], "nt", bias is not None, "none", self.force)
                and _fits(input, weight, bias, 1)
            ):
                return fused_gemm(input, weight.T, bias=bias)
            return functional.linear(input, weight, bias)
        out = linear_with(module, input, "none", self.force)
        return type(module).forward(module, input) if out is None else out


class SharedInput(Override):
    """Computes layers that read the same input, such as Q, K and V, in one GEMM when the first of them is called."""

    def __init__(self, parent: nn.Module, names: Sequence[str], force: bool) -> None:
        super().__init__(parent)
        self.names, self.force = tuple(names), force
        widths = [getattr(parent, name).out_features for name in names]
        self.n, self.bias = sum(widths), getattr(parent, names[0]).bias is not None
        self.enabled = True
        self.wins = False  # whether our kernel was the faster for the first layer's latest input
        # Each later layer's (input, output), until it is called.
        self.waiting: list[tuple[Tensor, Tensor] | None] = [None] * len(names)

    def compute(self, first: nn.Module, x: Tensor) -> Tensor | None:
        """Return the first layer's output and keep the others', or return None if they must run one by one."""
        # A pass that raised may have left outputs behind.
        self.waiting = [None] * len(self.names)
        if (parent := self.module()) is None:
            return None
        layers: list[Any] = [parent._modules.get(name) for name in self.names]
        if layers[0] is not first or (out := stacked_with(layers, x, "none")) is None:
            return None
        # Autograd forbids changing the parts of an ordinary split in place, as an adapter may.
        parts = out.unsafe_split_with_sizes([layer._parameters["weight"].shape[0] for layer in layers], -1)
        for index in range(1, len(parts)):
            self.waiting[index] = x, parts[index]
        return parts[0]


class SharedInputForward(LinearForward):
    """The `forward` of one layer of a `SharedInput`."""

    def __init__(self, module: nn.Module, group: SharedInput, index: int) -> None:
        super().__init__(module, group.force)
        self.group, self.index = group, index

    def __call__(self, input: Tensor) -> Tensor:
        group, index = self.group, self.index
        if not group.enabled:
            return LinearForward.__call__(self, input)
        if not index:
            plain = type(input) is Tensor and not input.is_nested
            group.wins = plain and use_gemm(input, group.n, "nt", group.bias, "none", self.force)
            if group.wins and (out := group.compute(self.module(), input)) is not None:
                return out
        elif group.wins and (waiting := group.waiting[index]) is not None:
            group.waiting[index] = None
            if waiting[0] is input:
                return waiting[1]
            # This is cross-attention, so the fused GEMM's other outputs would always be wasted.
            group.enabled = False
        if group.wins:
            return LinearForward.__call__(self, input)
        module = self.module()
        parameters = module._parameters
        if "weight" in parameters and "bias" in parameters:
            return functional.linear(input, parameters["weight"], parameters["bias"])
        return nn.Linear.forward(module, input)


class Restack(Override):
    """The `_apply` of a module with stacked layers. It stacks them again after `.to()`, `.half()` and the like."""

    def __init__(self, module: nn.Module, groups: Sequence[Sequence[str]]) -> None:
        super().__init__(module)
        self.groups = groups

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        result = type(module)._apply(module, *args, **kwargs)
        self.for_each_stack(stacking.stack)
        return result

    def for_each_stack(self, action: Callable[[list[Tensor]], None]) -> None:
        """Call `action` with each group's weights, and with its biases."""
        children = self.module()._modules
        for names in self.groups:
            for parameters in filter(None, _parameters_of([children.get(name) for name in names]) or ()):
                action(parameters)


def linear_with(layer: Any, x: Tensor, act: str, force: bool) -> Tensor | None:
    """Return act(layer(x)) from our kernel, or None if torch should compute it."""
    parameters, layout = layer._parameters, "nt" if type(layer) is nn.Linear else "nn"
    if "weight" not in parameters or "bias" not in parameters or type(x) is not Tensor or x.is_nested:
        return None
    if layout == "nn" and not is_conv1d(layer):
        return None
    weight, bias, inner = parameters["weight"], parameters["bias"], int(layout == "nt")
    n = weight.shape[1 - inner] // (2 if act == "swiglu" else 1)
    if use_gemm(x, n, layout, bias is not None, act, force) and _fits(x, weight, bias, inner):
        return fused_gemm(x, weight.T if inner else weight, bias=bias, act=act)
    return None


def torch_linear(layer: Any, x: Tensor) -> Tensor:
    """Return layer(x) from torch's kernel, for a layer that has no hooks."""
    parameters = layer._parameters
    if type(layer) is nn.Linear and "weight" in parameters and "bias" in parameters:
        return functional.linear(x, parameters["weight"], parameters["bias"])
    return layer(x)


def stacked_with(layers: Sequence[Any], x: Tensor, act: str) -> Tensor | None:
    """Return `act` of the layers' outputs side by side, from one GEMM, or None if they must be called one by one."""
    if (found := _parameters_of(layers)) is None or not can_skip(layers):
        return None
    weights, biases = found
    if not can_take(x, *weights, *biases) or x.shape[-1] != weights[0].shape[1]:
        return None
    return stacking.stacked_gemm(x, weights, biases, act)


def can_skip(modules: Iterable[nn.Module]) -> bool:
    """Return whether nothing would notice if these modules were not called: no hook, and no other `forward`."""
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        return False
    if all_modules._global_backward_hooks or all_modules._global_backward_pre_hooks:
        return False
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return False
        if "forward" in module.__dict__ and not isinstance(module.forward, LinearForward):
            return False
    return True


def is_linear(module: nn.Module | None) -> bool:
    """Return whether a module is exactly a Linear or a Conv1D, with ordinary parameters and its own `forward`."""
    if module is None or not (type(module) is nn.Linear or is_conv1d(module)) or "forward" in module.__dict__:
        return False
    weight = module._parameters.get("weight")
    return type(weight) is nn.Parameter and weight.is_floating_point() and "bias" in module._parameters


def is_conv1d(module: nn.Module) -> bool:
    """Return whether a module is the Linear layer of GPT-2 and its relatives."""
    return type(module).__name__ == "Conv1D" and type(module).__module__ == "transformers.pytorch_utils"


def _parameters_of(layers: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]] | None:
    """Return the layers' weights and biases, or None if one has been wrapped, parametrized or quantised since."""
    weights: list[Any] = []
    biases: list[Tensor] = []
    for layer in layers:
        if type(layer) is not nn.Linear or "bias" not in (parameters := layer._parameters):
            return None
        if type(parameters.get("weight")) not in PLAIN_TENSORS:
            return None
        weights.append(parameters["weight"])
        if (bias := parameters["bias"]) is not None:
            biases.append(bias)
    return (weights, biases) if len(biases) in (0, len(weights)) else None


def _gone() -> None:
    """Stand for a reference to a parent that was deleted while its layer lived on."""


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None, inner: int) -> bool:
    # A wrong size is left for torch to report in its own words.
    return can_take(x, weight, bias) and x.dim() > 0 and x.shape[-1] == weight.shape[inner]
