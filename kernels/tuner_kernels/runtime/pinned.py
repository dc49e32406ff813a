"""The `@pinned` decorator, which launches a user's own kernel with configs from a table."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
from triton.runtime.jit import KernelInterface

from tuner_kernels.backends import hardware_of
from tuner_kernels.common.dtypes import ALL_NAMES
from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import dispatch, interception, knob_rules, launch_key, launch_options, lookup, row_checks
from tuner_kernels.runtime import table as tables
from tuner_kernels.runtime.launch_options import LAUNCH_OPTIONS
from tuner_kernels.runtime.row_index import RowIndex
from tuner_kernels.runtime.table_file import Row
from tuner_kernels.template import Config, Shape

# Takes a launch's arguments by name, and returns the value of one shape key.
ComputedKey = Callable[[dict[str, Any]], Any]


def pinned(
    name: str, *, key: Sequence[str] | Mapping[str, str | ComputedKey], default: Config | triton.Config
) -> Callable[[Any], KernelInterface]:
    """Launch a kernel with the config that the tables hold for the template `name`. It replaces @triton.autotune.

    `key` maps each shape key to the kernel argument that holds it, or lists the arguments if the names are the same.
    In place of an argument's name, a function may compute the value from a dict of the launch's arguments. A tensor
    stands for its dtype. A launch that passes any of the kernel's knobs itself is left unchanged, so the template can
    launch the same kernel.
    """
    if isinstance(key, str):
        raise TypeError(f"key is the string {key!r}: give a list of names")
    if isinstance(default, triton.Config):
        if default.pre_hook:
            raise ValueError("default has a pre_hook, which a table cannot hold: do its work before the launch")
        default = default.all_kwargs()
    if not isinstance(key, Mapping) and any(map(callable, key)):
        raise TypeError('a computed key needs a name: write key={"tokens": lambda args: ...}')
    arguments = dict(key) if isinstance(key, Mapping) else {each: each for each in key}
    return lambda kernel: _PinnedKernel(kernel, name, arguments, dict(default))


class _PinnedKernel(KernelInterface):
    """Wraps a Triton kernel, and adds the table's config to each launch."""

    def __init__(self, fn: Any, name: str, key: Mapping[str, str | ComputedKey], default: Config) -> None:
        if not isinstance(fn, KernelInterface):
            raise TypeError("put @pinned above @triton.jit")
        self.fn, self.arg_names = fn, list(fn.arg_names)
        if unknown := {str(each) for each in key.values() if not callable(each)} - set(self.arg_names):
            raise ValueError(f"the kernel has no argument {', '.join(sorted(unknown))}: fix `key`")
        self._name, self._key, self._default = name, key, default
        self._knobs = frozenset(default) - {*LAUNCH_OPTIONS}
        self._first_knob = min(map(self.arg_names.index, self._knobs & {*self.arg_names}), default=len(self.arg_names))
        # For each shape key, its argument's position or the function that computes it.
        self._key_sources: list[Any] = [each if callable(each) else self.arg_names.index(each) for each in key.values()]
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
        for source in self._key_sources:
            if type(source) is int:
                value = args[source] if source < len(args) else self._keyword_argument(kwargs, source)
            else:
                value = source(dict(zip(self.arg_names, args, strict=False)) | kwargs)
            key.append(value if type(value) is int else _key_value(value))
        if torch.compiler.is_compiling():
            return dict(_config_while_tracing(*map(dispatch.specialize_int, [self._id, *key[1:]])))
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
        return row_checks.rules_for(self.fn, self._default)

    def _problem(self, row: Row, hardware: Hardware) -> str | None:
        """Say why this kernel cannot run a row's config on the device, or return None."""
        return self._rules.problem(row.config) or row_checks.device_problem(self._default | row.config, hardware)

    def _keyword_argument(self, kwargs: dict[str, Any], position: int) -> Any:
        if (name := self.arg_names[position]) not in kwargs:
            raise TypeError(f"{name} is part of the kernel's shape key: pass it")
        return kwargs[name]

    def _index_for(self, hardware: Hardware) -> RowIndex:
        if (key := (self, hardware.name)) not in lookup.indexes:
            rows: list[tuple[Shape, Row]] = []
            for table, found in tables.rows_for(self._name, hardware.name, None):
                row_checks.warn_of_bad_rows(table, self._name, hardware, lambda row: self._problem(row, hardware))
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

    def _shape_of(self, row: Row, setup: dict[str, Any]) -> Shape | None:
        """Return the row's shape with only the decorator's keys, or None if another key is not at its default."""
        shape = setup["defaults"] | row.shape
        implied = setup["defaults"] | {name: shape[other] for name, other in setup["same_as"].items() if other in shape}
        others = shape.items() - {(name, shape.get(name)) for name in self._key}
        if self._key.keys() <= shape.keys() and others <= implied.items():
            return {name: shape[name] for name in self._key}
        return None


def _key_value(value: Any) -> Any:
    """Return the dtype of a tensor or a tensor descriptor, and any other value unchanged."""
    tensor = getattr(value, "base", value) if hasattr(value, "block_shape") else value
    return tensor.dtype if hasattr(tensor, "data_ptr") else value


def _device_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    for x in args:
        if isinstance(x, torch.Tensor):
            return x.device
    return launch_key.device_of([*args, *kwargs.values()])


# torch.compile can pass only constants to an untraced function, so it refers to a kernel by its index here.
_kernels: list[_PinnedKernel] = []


@interception.constant_under_compile
def _config_while_tracing(kernel_id: int, *key: Any) -> tuple[tuple[str, Any], ...]:
    kernel = _kernels[kernel_id]
    choice = kernel.choose((kernel, *key))
    choice.calls += 1
    # Torch refuses `num_ctas` in a launch, and every triton.Config states it.
    return tuple(item for item in choice.config.items() if item != ("num_ctas", 1))
