"""Rewrites a module's traced `forward` to call fused steps."""

import functools
import inspect
import operator
import types
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from tuner_kernels.acceleration import fused_steps
from tuner_kernels.acceleration.fused_steps import activation_name
from tuner_kernels.acceleration.fx_trace import ACTIVATION_FUNCTIONS, trace
from tuner_kernels.acceleration.layers import Override

_ACTIVATION_MODULES = ("torch.nn.modules.activation", "transformers.activations")

# Modules with the same graph share its code, so that torch.compile can compile repeated blocks once.
_codes: weakref.WeakValueDictionary[tuple[type, str], fx.GraphModule] = weakref.WeakValueDictionary()


class RewrittenForward(Override):
    """The `forward` of a module with fused steps. It runs the original if anything differs from the trace."""

    def __init__(self, module: nn.Module, graph: fx.Graph, attributes: dict[str, Any], acts: Collection[str]) -> None:
        """`attributes` are those that the trace read. `acts` names the activation modules that the steps replace."""
        super().__init__(module)
        code = fx.GraphModule(nn.Module(), graph)
        self.code = _codes.setdefault((type(module), code.code), code)
        # The steps check their layers at each call. Holding those here would keep a replaced layer's weights alive.
        self.activations = tuple(module._modules[name] for name in acts)
        arguments = len(graph.find_nodes(op="placeholder")) - 2
        # torch.compile checks each attribute that it has read before every call. A plain tuple takes it one comparison.
        self.traced = arguments, tuple(module._modules), tuple(attributes.items()), tuple(acts)

    @property
    def method(self) -> Any:
        """The bound method to put on the module, with the signature of its own `forward`."""

        # Pickle finds a method again by its name, so that must be this property's.
        def method(self: RewrittenForward, *args: Any, **kwargs: Any) -> Any:
            module = self.module()
            if _is_as_traced(self, module, args, kwargs):
                return self.code.forward(module, fused_steps, *args)
            return type(module).forward(module, *args, **kwargs)

        vars(method)["__signature__"] = inspect.signature(type(self.module()).forward)
        return types.MethodType(method, self)


def _is_as_traced(forward: RewrittenForward, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    arguments, children, attributes, acts = forward.traced
    if kwargs or len(args) != arguments or tuple(module._modules) != children:
        return False
    for x in args:
        if not isinstance(x, Tensor):
            return False
    for name, value in attributes:
        if getattr(module, name) != value:
            return False
    return all(module._modules.get(name) is child for name, child in zip(acts, forward.activations, strict=True))


class Rewrite(NamedTuple):
    """A module's new `forward`, the layers that it fuses, and the pairs among them that it needs stacked."""

    forward: RewrittenForward | None = None
    fused: Sequence[str] = ()
    pairs: Sequence[Sequence[str]] = ()


def rewrite(module: nn.Module, linears: Collection[str], stackable: Collection[str], force: bool) -> Rewrite:
    """Return how a module's steps are fused. It has no `forward` if none are."""
    names = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
    if not (linears or "scaled_dot_product_attention" in names) or (traced := trace(module)) is None:
        return Rewrite()
    graph, attributes = traced
    rewriter = _Rewriter(module, graph, linears, stackable, force)
    for node in list(graph.nodes):
        if not node._erased:
            rewriter.fuse(node)
    if not rewriter.steps.users:
        return Rewrite()
    rewriter.look_up_on_module()
    return Rewrite(RewrittenForward(module, graph, attributes, rewriter.activations), rewriter.fused, rewriter.pairs)


class _Activation(NamedTuple):
    child: str | None  # the module that computes it, or None for a function
    act: str


class _Rewriter:
    """Replaces patterns in a graph with calls into `fused_steps`. The graph gains `module` and `steps` arguments."""

    def __init__(
        self, module: nn.Module, graph: fx.Graph, linears: Collection[str], stackable: Collection[str], force: bool
    ) -> None:
        self.module, self.graph, self.linears, self.stackable, self.force = module, graph, linears, stackable, force
        with graph.inserting_before(next(iter(graph.nodes))):
            self.owner, self.steps = graph.placeholder("module"), graph.placeholder("steps")
        self.fused: list[str] = []
        self.activations: list[str] = []
        self.pairs: list[list[str]] = []

    def fuse(self, node: fx.Node) -> None:
        """Fuse the pattern that this node is the attention or the activation of, if there is one."""
        if node.target is functional.scaled_dot_product_attention:
            self._replace([node], "attention", (self.force, *node.args), node.kwargs)
        elif found := self._activation(node):
            source: Any = node.args[0]
            if len(source.users) == 1 and not (found.act == "silu" and self._fuse_gated(node, source, found)):
                self._fuse_layers([source], [node], found, "plain")

    def look_up_on_module(self) -> None:
        """Make the graph look children and tensors up on its first argument, as the original code does on `self`."""
        for node in self.graph.nodes:
            if node.op == "call_module":
                node.op, node.args = "call_method", (self.owner, *node.args)
            elif node.op == "get_attr":
                node.op, node.target, node.args = "call_function", getattr, (self.owner, node.target)

    def _fuse_gated(self, node: fx.Node, gate: Any, activation: _Activation) -> bool:
        product: Any = next(iter(node.users), None)
        if len(node.users) != 1 or product.target not in (operator.mul, torch.mul) or product.kwargs:
            return False
        up: Any = product.args[product.args[0] is node]
        if not isinstance(up, fx.Node) or len(up.users) != 1:
            return False
        if gate.target is up.target is operator.getitem:
            halves = gate.args[0]
            options = (*halves.args[1:], *halves.kwargs.values())
            is_chunk = halves.op != "call_module" and halves.target in ("chunk", torch.chunk) and options == (2, -1)
            if not is_chunk or (gate.args, up.args) != ((halves, 0), (halves, 1)) or len(halves.users) != 2:
                return False
            return self._fuse_layers([halves.args[0]], [halves, gate, up, node, product], activation, "halves")
        names: list[Any] = [gate.target, up.target]
        if gate.args != up.args or gate.target == up.target or not all(name in self.stackable for name in names):
            return False
        first, second = (getattr(self.module, name) for name in names)
        alike = first.weight.shape == second.weight.shape and (first.bias is None) == (second.bias is None)
        stacked = {name for pair in self.pairs if pair != names for name in pair}
        if not alike or stacked & {*names} or not self._fuse_layers([gate, up], [node, product], activation, "gated"):
            return False
        self.pairs.append(names)
        return True

    def _fuse_layers(self, calls: list[Any], rest: list[fx.Node], activation: _Activation, form: str) -> bool:
        for call in calls:
            if call.op != "call_module" or call.target not in self.linears or call.kwargs or len(call.users) != 1:
                return False
        # Any other operation in between could change the input in place.
        nodes = [node for node in self.graph.nodes if node in (*calls, *rest)]
        if any(node.next not in nodes for node in nodes[:-1]):
            return False
        names = tuple(call.target for call in calls)
        self.fused += names
        self.activations += [activation.child] if activation.child else []
        self._replace(
            nodes, "linear_activation", (self.owner, *calls[0].args, names, *activation, form, self.force), {}
        )
        return True

    def _replace(self, nodes: list[fx.Node], step: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self.graph.inserting_after(nodes[-1]):
            nodes[-1].replace_all_uses_with(self.graph.call_method(step, (self.steps, *args), kwargs))
        for node in reversed(nodes):
            self.graph.erase_node(node)

    def _activation(self, node: Any) -> _Activation | None:
        """Return the activation that a node computes, or None for any other node."""
        if len(node.args) != 1 or node.all_input_nodes != [node.args[0]]:
            return None
        if node.op == "call_module":
            # A property or a class attribute is no child.
            child: Any = self.module._modules.get(node.target)
            known = type(child).__module__ in _ACTIVATION_MODULES and "forward" not in child.__dict__
            name = activation_name(child.forward) if known and not child.state_dict() and not node.kwargs else None
            return _Activation(node.target, name) if name else None
        function = torch.relu if (node.op, node.target) == ("call_method", "relu") else node.target
        name = activation_name(functools.partial(function, **node.kwargs)) if function in ACTIVATION_FUNCTIONS else None
        return _Activation(None, name) if name else None
