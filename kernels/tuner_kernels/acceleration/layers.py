"""The objects that replace a Linear layer's `forward`: alone, or as one of several that read the same input."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as all_modules

from tuner_kernels.acceleration import stacking
from tuner_kernels.acceleration.decisions import (
    PLAIN_TENSORS,
    autocast_copies,
    can_take,
    choose_gemm,
    may_win,
    train_with_gemm,
)
from tuner_kernels.gemm.backward import differentiable_gemm
from tuner_kernels.gemm.launch import Fusion, columns_per_output
from tuner_kernels.runtime import autocast
from tuner_kernels.runtime.dispatch import needs_gradient

# A GEMM's layout by the weight's axis that it sums over: 0 in a Conv1D, and 1 in a Linear.
_LAYOUTS = ("nn", "nt")


class Override:
    """Replaces a method of one module, as an attribute of the instance, so that the module's class stays the same.

    It refers to the module weakly. A cycle would keep a deleted model's weights until the next garbage collection.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)

    @property
    def method(self) -> Any:
        """The bound method to put on the module. Any other callable makes torch.compile compile each block anew."""
        return self.__call__  # type: ignore[operator]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"module": self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, module=_dead_reference if state["module"] is None else weakref.ref(state["module"]))


def override_of(module: nn.Module, method: str) -> Override | None:
    """Return the override that replaces a module's method, if there is one."""
    # torch 2.11's compiler gives the default for `getattr(found, "__self__", None)`.
    found = module.__dict__.get(method)
    return found.__self__ if isinstance(found, MethodType) and isinstance(found.__self__, Override) else None


class LinearForward(Override):
    """The `forward` of an `nn.Linear`, or of transformers' `Conv1D`, whose weight is stored [in, out]."""

    def __init__(self, module: nn.Module, force: bool) -> None:
        super().__init__(module)
        self.force = force

    def __call__(self, input: Tensor) -> Tensor:
        return call_linear(self.module(), input, self.force)


class SharedInput(Override):
    """Computes layers that read the same input, such as Q, K and V, in one GEMM when the first of them is called."""

    def __init__(self, parent: nn.Module, names: Sequence[str], force: bool) -> None:
        super().__init__(parent)
        layers = [getattr(parent, name) for name in names]
        # One tuple, since torch.compile checks each attribute that it has read before every call.
        self.settings = tuple(names), sum(each.out_features for each in layers), layers[0].bias is not None, force
        self.enabled = True
        # Each later layer's (input, output), until it is called.
        self.pending: list[tuple[Tensor, Tensor] | None] = [None] * len(names)

    def compute(self, first: nn.Module, x: Tensor) -> Tensor | None:
        """Return the first layer's output and keep the others', or return None if they must run one by one."""
        names, n, bias, force = self.settings
        # A pass that raised may have left outputs behind.
        self.pending = [None] * len(names)
        if not self.enabled or type(x) is not Tensor or x.is_nested or (x.requires_grad and torch.is_grad_enabled()):
            return None
        if (gemm := choose_gemm(x, n, "nt", bias, "none", force)) == "torch" or (parent := self.module()) is None:
            return None
        layers: list[Any] = [*map(parent._modules.get, names)]
        if layers[0] is not first or (found := parameters_of(layers)) is None or not can_skip(layers):
            return None
        if (out := try_stacked_linear(*found, x, "none", force, gemm == "ours")) is None:
            return None
        # Autograd forbids changing the parts of an ordinary split in place, as an adapter may.
        parts = out.unsafe_split_with_sizes([weight.shape[0] for weight in found[0]], -1)
        # With one strided input, `torch.cat` on CUDA copies a whole KV cache without vector loads.
        one_token = x.dim() > 2 and x.shape[-2] == 1
        for index in range(1, len(parts)):
            self.pending[index] = x, parts[index].contiguous() if one_token else parts[index]
        return parts[0]


class SharedInputForward(LinearForward):
    """The `forward` of one layer of a `SharedInput`."""

    def __init__(self, module: nn.Module, group: SharedInput, index: int, force: bool) -> None:
        super().__init__(module, force)
        self.group, self.index = group, index

    def __call__(self, input: Tensor) -> Tensor:
        group, index = self.group, self.index
        if not index:
            if (out := group.compute(self.module(), input)) is not None:
                return out
        elif (pending := group.pending[index]) is not None:
            group.pending[index] = None
            if pending[0] is input:
                return pending[1]
            # This is cross-attention, so the fused GEMM's other outputs would always be wasted.
            group.enabled = False
        return call_linear(self.module(), input, self.force)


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
            for parameters in filter(None, parameters_of([children.get(name) for name in names]) or ()):
                action(parameters)


def call_linear(layer: Any, x: Tensor, force: bool) -> Tensor:
    """Return the output of a Linear or a Conv1D, from the faster kernel."""
    # Pruning and parametrizations take these out of `_parameters`. Reading them here skips a slow `__getattr__`.
    parameters = layer._parameters
    if "weight" not in parameters or "bias" not in parameters:
        return type(layer).forward(layer, x)
    weight, bias, k_axis = parameters["weight"], parameters["bias"], 1 if isinstance(layer, nn.Linear) else 0
    if (force or may_win("gemm")) and type(x) is Tensor and not x.is_nested:
        n, biased, layout = weight.shape[1 - k_axis], bias is not None, _LAYOUTS[k_axis]
        if needs_gradient(x, weight, bias):
            ours = train_with_gemm(x, n, layout, biased, weight.requires_grad, force)
            if ours and x.shape[-1] == weight.shape[k_axis] and can_take(x, weight, bias, any_grad=True):
                return _linear_with_gradients(x, weight, bias, k_axis)
        elif choose_gemm(x, n, layout, biased, "none", force) == "ours" and _fits(x, weight, bias, k_axis, force):
            return stacking.our_linear(x, weight if k_axis else weight.t(), bias, "none")
    return functional.linear(x, weight if k_axis else weight.t(), bias)


def try_fused_linear(layer: Any, x: Tensor, act: str, force: bool) -> Tensor | None:
    """Return act(layer(x)) from our kernel, or None if torch should compute it."""
    parameters = layer._parameters
    if "weight" not in parameters or "bias" not in parameters or type(x) is not Tensor or x.is_nested:
        return None
    weight, bias, k_axis = parameters["weight"], parameters["bias"], 1 if isinstance(layer, nn.Linear) else 0
    columns, layout = columns_per_output(act), _LAYOUTS[k_axis]
    if weight.shape[1 - k_axis] % columns:
        return None
    n = weight.shape[1 - k_axis] // columns
    if choose_gemm(x, n, layout, bias is not None, act, force) == "ours" and _fits(x, weight, bias, k_axis, force):
        return stacking.our_linear(x, weight if k_axis else weight.t(), bias, act)
    return None


def torch_linear(layer: Any, x: Tensor) -> Tensor:
    """Return layer(x) from torch's kernel, for a layer that has no hooks."""
    parameters = layer._parameters
    if "weight" not in parameters or "bias" not in parameters:
        return layer(x)
    weight = parameters["weight"]
    return functional.linear(x, weight if isinstance(layer, nn.Linear) else weight.t(), parameters["bias"])


def try_stacked_linear(
    weights: list[Tensor], biases: list[Tensor], x: Tensor, act: str, force: bool, ours: bool = True
) -> Tensor | None:
    """Return `act` of several layers' outputs side by side, from our GEMM or torch's. None if they must run apart."""
    # Parameters of another device or dtype than the first cannot be stacked, so only their gradients need a check.
    if torch.is_grad_enabled() and not can_take(x, *weights, *biases):
        return None
    if not _fits(x, weights[0], biases[0] if biases else None, 1, force):
        return None
    return stacking.stacked_gemm(x, weights, biases, act, ours)


def can_skip(modules: Iterable[nn.Module]) -> bool:
    """Return whether nothing would notice if these modules were not called: no hook, and no other `forward`."""
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        return False
    if all_modules._global_backward_hooks or all_modules._global_backward_pre_hooks:
        return False
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return False
        if "forward" in module.__dict__ and not isinstance(override_of(module, "forward"), LinearForward):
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


def parameters_of(layers: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]] | None:
    """Return the layers' weights and biases, or None if one has been wrapped, parametrized, quantised or sharded."""
    weights: list[Any] = []
    biases: list[Tensor] = []
    for layer in layers:
        if type(layer) is not nn.Linear or "bias" not in (parameters := layer._parameters):
            return None
        # FSDP gathers a weight into a buffer of its own before each call, so a stacked copy would go stale.
        if type(parameters.get("weight")) not in PLAIN_TENSORS or "_is_fsdp_managed_module" in layer.__dict__:
            return None
        weights.append(parameters["weight"])
        if (bias := parameters["bias"]) is not None:
            biases.append(bias)
    return (weights, biases) if len(biases) in (0, len(weights)) else None


def _linear_with_gradients(x: Tensor, weight: Tensor, bias: Tensor | None, k_axis: int) -> Tensor:
    if (dtype := autocast.dtype_for(x)) is not None:
        # Autocast applies to einsum on a GPU, so this is the copy that it keeps for all the calls of a layer.
        x, weight = autocast.cast(dtype, x, torch.einsum("ij->ij", weight))
    return differentiable_gemm(x, weight.t() if k_axis else weight, Fusion(x.dtype, bias=bias))


def _dead_reference() -> None:
    """Stand for a reference to a parent that was deleted while its layer lived on."""


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None, k_axis: int, force: bool) -> bool:
    # Other sizes are left for torch to broadcast, or to report in its own words.
    sized = x.dim() > 0 and x.shape[-1] == weight.shape[k_axis]
    sized = sized and (bias is None or bias.shape == (weight.shape[1 - k_axis],))
    return sized and can_take(x, weight, bias) and (force or not autocast_copies(weight))
