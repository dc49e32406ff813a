"""Records the shapes that a model passes to `torch.ops.tuner`, and answers its reads of tensors that have no data."""

import functools
import re
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from tuner_kernels.runtime import dispatch
from tuner_kernels.runtime.traced_tensor import IMPLEMENTATIONS
from tuner_kernels.template import Shape, Template

aten = torch.ops.aten
# A layer is an item of the outermost list of modules.
_LAYER = re.compile(r"^(?:[^.\d][^.]*\.)*\d+\.")


class Call(NamedTuple):
    """One call of an op."""

    kernel: str
    shape: Shape
    layer: str  # the layer that made it, such as model.layers.3, or "" outside the layers
    # A GEMM's Linear modules, by their names within the layer, and the columns of each. A fused GEMM has several.
    parts: tuple[tuple[str, int], ...] = ()
    same_input: bool = False  # whether it has the same input as the call before it
    grads: tuple[bool, bool] = (True, True)  # in training, whether a GEMM's input and its weight need gradients

    @property
    def module(self) -> str:
        """The name within the layer of a GEMM's first module."""
        return self.parts[0][0]


class Recorder(TorchDispatchMode):
    """While it is active, a model's calls are appended to `calls`.

    Model code may branch on a tensor's values, to check its inputs or to find padding and image tokens. Ordinary text
    passes every check and has none of those, so tensors read as zeros, except that `all()` and `== 0` are true.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._layer, self._last_input = "", None
        self._true = WeakIdKeyDictionary()
        # Hooks on the Linear modules would keep them from being fused, so each is known by its weight's storage.
        self._owners = WeakIdKeyDictionary()
        for name, parameter in model.named_parameters():
            self._owners[parameter.untyped_storage()] = ((_LAYER.sub("", name).removesuffix(".weight"), 1),)
        for name, module in model.named_modules():
            if _LAYER.fullmatch(f"{name}.") and any(module.children()):
                module.register_forward_pre_hook(functools.partial(self._set_layer, name))
                module.register_forward_hook(functools.partial(self._set_layer, ""))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, x = kwargs or {}, args[0] if args else None
        if isinstance(x, Tensor) and x.is_meta:
            if op is aten._local_scalar_dense.default:
                return torch.tensor(x in self._true, dtype=x.dtype).item()
            if op is aten._to_copy.default and kwargs.get("device", x.device).type == "cpu":
                return torch.zeros(x.shape, dtype=kwargs.get("dtype", x.dtype))
            if op is aten.nonzero.default:
                return x.new_empty(0, x.dim(), dtype=torch.long)
            if op is aten.equal.default:
                return True
        out = op(*args, **kwargs)
        if op.namespace == "tuner":
            self._record(op, args, out)
        elif op.overloadpacket is aten.all or (op is aten.eq.Scalar and args[1] == 0):
            self._true[out] = True
        elif op is aten.cat.default and all(each.untyped_storage() in self._owners for each in args[0]):
            parts = ((self._owners[each.untyped_storage()][0][0], len(each)) for each in args[0])
            self._owners[out.untyped_storage()] = tuple(parts)
        return out

    def _record(self, op: Any, args: Any, out: Any) -> None:
        """Run the op's own code, which works out the shape, with this in place of the launch."""

        def record(template: Template, shape: Shape, *_: Any) -> Any:
            storage, owners = args[0].untyped_storage(), self._owners.get(args[1].untyped_storage(), (("", 1),))
            total = sum(width for _, width in owners)
            parts = tuple((name, shape.get("n", 0) * width // total) for name, width in owners)
            grads = args[0].requires_grad, args[1].requires_grad
            self.calls.append(Call(template.name, shape, self._layer, parts, storage is self._last_input, grads))
            self._last_input = storage
            return out

        with mock.patch.object(dispatch, "run", record):
            IMPLEMENTATIONS[op.overloadpacket](*args)

    def _set_layer(self, name: str, *_: Any) -> None:
        self._layer = name
