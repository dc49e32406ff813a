"""The `@pinned` decorator, which launches a user's own kernel with configs from a table."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
from triton.runtime.jit import KernelInterface

from tuner_kernels.backends import hardware_of
from tuner_kernels.common.dtypes import ALL_NAMES
from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import dispatch, interception, knob_rules, launch_options, lookup
from tuner_kernels.runtime import table as tables
from tuner_kernels.runtime.launch_options import LAUNCH_OPTIONS
from tuner_kernels.runtime.row_index import RowIndex
from tuner_kernels.runtime.table_file import Row, Table
from tuner_kernels.template import Config, Shape

_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While)


def pinned(
    name: str, *, key: Sequence[str] | Mapping[str, str], default: Config | triton.Config
) -> Callable[[Any], KernelInterface]:
    """Launch a kernel with the config that the tables hold for the template `name`. It replaces @triton.autotune.

    `key` maps each shape key to the kernel argument that holds it, or lists the arguments if the names are the same.
    A tensor argument stands for its dtype. A launch that passes any of the kernel's knobs itself is left unchanged,
    so the template can launch the same kernel.
    """
    if isinstance(key, str):
        raise TypeError(f"key is the string {key!r}: give a list of names")
    if isinstance(default, triton.Config):
        if default.pre_hook:
            raise ValueError("default has a pre_hook, which a table cannot hold: do its work before the launch")
        default = default.all_kwargs()
    arguments = dict(key) if isinstance(key, Mapping) else {each: each for each in key}
    return lambda kernel: _PinnedKernel(kernel, name, arguments, dict(default))


class _PinnedKernel(KernelInterface):
    """Wraps a Triton kernel, and adds the table's config to each launch."""

    def __init__(self, fn: Any, name: str, key: dict[str, str], default: Config) -> None:
        if not isinstance(fn, KernelInterface):
            raise TypeError("put @pinned above @triton.jit")
        self.fn, self.arg_names = fn, list(fn.arg_names)
        if unknown := set(key.values()) - set(self.arg_names):
            raise ValueError(f"the kernel has no argument {', '.join(sorted(unknown))}: fix `key`")
        self._name, self._key, self._default = name, key, default
        self._knobs = frozenset(default) - {*LAUNCH_OPTIONS}
        self._first_knob = min(map(self.arg_names.index, self._knobs & {*self.arg_names}), default=len(self.arg_names))
        self._key_positions = [self.arg_names.index(argument) for argument in key.values()]
        self._id = len(_kernels)
        _kernels.append(self)
        interception.mark_configured(self)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Launch the kernel, with the table's config unless the caller passed a knob."""
        if len(args) > self._first_knob or not self._knobs.isdisjoint(kwargs):
            return self.fn.run(*args, **kwargs)
        return self.fn.run(*args, **self.config_for(args, kwargs) | kwargs)

    def config_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config:
        """Return the config for a launch with these arguments, and count the call."""
        key: list[Any] = [self, _device_of(args, kwargs)]
        for position in self._key_positions:
            value = args[position] if position < len(args) else self._keyword_argument(kwargs, position)
            key.append(value if type(value) is int else _key_value(value))
        if torch.compiler.is_compiling():
            return dict(_config_while_tracing(self._id, *map(dispatch.specialize_int, key[1:])))
        choice = lookup.choices.get(cache_key := tuple(key)) or self.choose(cache_key)
        choice.calls += 1
        if choice.calls >= choice.next_flush:
            lookup.flush_calls(choice)
        return choice.config

    def choose(self, key: tuple[Any, ...]) -> lookup.Choice:
        """Look up the config for a cache key, which is (this kernel, the device, *the shape's values)."""
        hardware = hardware_of(key[1])
        values = (ALL_NAMES.get(x, str(x).removeprefix("torch.")) if isinstance(x, torch.dtype) else x for x in key[2:])

        def for_triton(config: Config) -> Config:
            return launch_options.to_triton(launch_options.normalize(config, hardware), triton.__version__)

        def legal_config(row: Row) -> Config | None:
            return None if self._problem(row, hardware) else for_triton(self._default | row.config)

        return lookup.choose(
            key,
            self._name,
            dict(zip(self._key, values, strict=True)),
            hardware,
            index=lambda: self._index_for(hardware),
            default=for_triton(self._default),
            legal_config=legal_config,
        )

    @functools.cached_property
    def _rules(self) -> knob_rules.KnobRules:
        """Return what the kernel's source shows of its knobs: their names, and which must be powers of two."""
        anything = knob_rules.Values(lambda value: True, "any value")
        names = [name for name in (*self._default, *self.arg_names) if name not in LAUNCH_OPTIONS]
        sizes = _arange_sizes(self.fn)
        return knob_rules.KnobRules({name: knob_rules.TILE_SIZE if name in sizes else anything for name in names})

    def _problem(self, row: Row, hardware: Hardware) -> str | None:
        """Say why this kernel cannot run a row's config on the device, or return None."""
        if problem := self._rules.problem(row.config):
            return problem
        try:
            launch_options.check(launch_options.normalize(self._default | row.config, hardware), hardware)
        except ValueError as error:
            return str(error)
        return None

    def _keyword_argument(self, kwargs: dict[str, Any], position: int) -> Any:
        if (name := self.arg_names[position]) not in kwargs:
            raise TypeError(f"{name} is part of the kernel's shape key: pass it")
        return kwargs[name]

    def _index_for(self, hardware: Hardware) -> RowIndex:
        if (key := (self, hardware.name)) not in lookup.indexes:
            rows: list[tuple[Shape, Row]] = []
            for table, found in tables.rows_for(self._name, hardware.name, None):
                self._warn_of_bad_rows(table, hardware)
                keyed = [(self._shape_of(row, table.setups[row.kernel, row.device]), row) for row in found]
                rows += [(shape, row) for shape, row in keyed if shape is not None]
                if found and all(shape is None for shape, _ in keyed):
                    message = (
                        f"keys {self._name} by {', '.join(found[0].shape)}, and @pinned by "
                        f"{', '.join(self._key)}, so no row can match: fix `key`."
                    )
                    tables.warn_once(table, self._name, message)
            # A user's kernel may be wrong on other sizes, so a row serves nearby shapes only where export checked it.
            lookup.indexes[key] = RowIndex(rows, lambda row: [n for n in row.near or () if n in self._key])
        return lookup.indexes[key]

    def _warn_of_bad_rows(self, table: Table, hardware: Hardware) -> None:
        """Name the rows that this kernel cannot run, except those that were named when the table was loaded."""
        ours = {(self._name, model) for model in (hardware.name, tables.alias_of(hardware.name))}

        def problem(row: Row) -> str | None:
            unchecked = (row.kernel, row.device) in ours and not knob_rules.LAUNCH_OPTION_RULES.problem(row.knobs)
            return self._problem(row, hardware) if unchecked else None

        tables.warn_of_bad_rows(table, f"knobs of {self._name}", problem)

    def _shape_of(self, row: Row, setup: dict[str, Any]) -> Shape | None:
        """Return the row's shape with only the decorator's keys, or None if another key is not at its default."""
        shape = setup["defaults"] | row.shape
        implied = setup["defaults"] | {name: shape[other] for name, other in setup["same_as"].items() if other in shape}
        others = shape.items() - {(name, shape.get(name)) for name in self._key}
        if self._key.keys() <= shape.keys() and others <= implied.items():
            return {name: shape[name] for name in self._key}
        return None


def _arange_sizes(kernel: Any) -> set[str]:
    """Return each NAME for which the kernel always runs `arange(0, NAME)`, and so needs a power of two."""
    while not hasattr(kernel, "src") and hasattr(kernel, "fn"):
        kernel = kernel.fn
    try:
        # Only the interpreter's kernels do not keep their source.
        function: Any = ast.parse(getattr(kernel, "src", "") or textwrap.dedent(inspect.getsource(kernel))).body[0]
    except (OSError, SyntaxError):
        return set()
    sizes = set()
    for statement in function.body:
        nodes = list(ast.walk(statement))
        # Triton does not compile the code that a constant condition skips.
        if any(isinstance(node, ast.Return) for node in nodes):
            break
        for node in () if any(isinstance(node, _BRANCHES) for node in nodes) else nodes:
            match node:
                case ast.Call(func=ast.Attribute(attr="arange"), args=[ast.Constant(0), ast.Name(name)]):
                    sizes.add(name)
    assigned = {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
    return sizes - assigned


def _key_value(value: Any) -> Any:
    """Return the dtype of a tensor or a tensor descriptor, and any other value unchanged."""
    tensor = getattr(value, "base", value) if hasattr(value, "block_shape") else value
    return tensor.dtype if hasattr(tensor, "data_ptr") else value


def _device_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    for x in args:
        if isinstance(x, torch.Tensor):
            return x.device
    tensors = (getattr(x, "base", x) for x in (*args, *kwargs.values()))
    return next((x.device for x in tensors if isinstance(x, torch.Tensor)), torch.get_default_device())


# torch.compile can pass only constants to an untraced function, so it refers to a kernel by its index here.
_kernels: list[_PinnedKernel] = []


def _config_while_tracing(kernel_id: int, *key: Any) -> tuple[tuple[str, Any], ...]:
    kernel = _kernels[kernel_id]
    choice = kernel.choose((kernel, *key))
    choice.calls += 1
    return tuple(choice.config.items())


# This is what torch.compiler.assume_constant_result does, but calling that would import the whole compiler.
vars(_config_while_tracing)["_dynamo_marked_constant"] = True
