"""`pinned`: a user's own kernel, run from a table."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
from triton.runtime.jit import KernelInterface

from tuner_kernels.backends import hardware_of
from tuner_kernels.common.dtypes import ALL_NAMES
from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import dispatch, launch_options, lookup
from tuner_kernels.runtime import table as tables
from tuner_kernels.runtime.lookup import Index
from tuner_kernels.runtime.table import Row
from tuner_kernels.template import Config, Shape


def pinned(
    name: str, *, key: Sequence[str] | Mapping[str, str], default: Config | triton.Config
) -> Callable[[Any], KernelInterface]:
    """In place of @triton.autotune: launches with the config that the tables hold for the template `name`.

    `key` maps each shape key to the kernel's argument that holds it, or lists those that are named alike. A tensor
    stands for its dtype. A launch that passes any of the kernel's knobs itself, as a template's does, is left alone.
    """
    if isinstance(key, str):
        raise TypeError(f"key is the string {key!r}: give a list of names")
    if isinstance(default, triton.Config):
        if default.pre_hook:
            raise ValueError("default has a pre_hook, which a table cannot hold: do its work before the launch")
        default = default.all_kwargs()
    arguments = dict(key) if isinstance(key, Mapping) else {each: each for each in key}
    return lambda kernel: _Pinned(kernel, name, arguments, dict(default))


class _Pinned(KernelInterface):
    def __init__(self, fn: Any, name: str, key: dict[str, str], default: Config) -> None:
        if not isinstance(fn, KernelInterface):
            raise TypeError("put @pinned above @triton.jit")
        self.fn, self.arg_names = fn, list(fn.arg_names)
        if unknown := set(key.values()) - set(self.arg_names):
            raise ValueError(f"the kernel has no argument {', '.join(sorted(unknown))}: mend `key`")
        self._name, self._key, self._default = name, key, default
        self._knobs = frozenset(default) - {*launch_options.LAUNCH_OPTIONS}
        self._first_knob = min(map(self.arg_names.index, self._knobs & {*self.arg_names}), default=len(self.arg_names))
        self._number = len(_all)
        _all.append(self)
        self._places = [self.arg_names.index(argument) for argument in key.values()]

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > self._first_knob or not self._knobs.isdisjoint(kwargs):
            return self.fn.run(*args, **kwargs)
        return self.fn.run(*args, **self.config_for(args, kwargs) | kwargs)

    def config_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config:
        key: list[Any] = [self, _device_of(args, kwargs)]
        for place in self._places:
            value = args[place] if place < len(args) else self._named(kwargs, place)
            key.append(value if type(value) is int else _key_value(value))
        if torch.compiler.is_compiling():
            return dict(_while_tracing(self._number, *map(dispatch.concrete, key[1:])))
        choice = lookup.choices.get(cached := tuple(key)) or self.choose(cached)
        choice.count += 1
        if choice.count >= choice.due:
            lookup.settle(choice)
        return choice.config

    def _named(self, kwargs: dict[str, Any], place: int) -> Any:
        if (name := self.arg_names[place]) not in kwargs:
            raise TypeError(f"{name} is part of the kernel's shape key: pass it")
        return kwargs[name]

    def choose(self, key: tuple[Any, ...]) -> lookup.Choice:
        hardware = hardware_of(key[1])
        values = (ALL_NAMES.get(x, str(x).removeprefix("torch.")) if isinstance(x, torch.dtype) else x for x in key[2:])

        def spelled(config: Config) -> Config:
            return launch_options.to_triton(launch_options.normalize(config, hardware), triton.__version__)

        def usable(row: Row) -> Config | None:
            known = row.config.keys() <= {*self.arg_names, *self._knobs, *launch_options.LAUNCH_OPTIONS}
            return spelled(self._default | row.config) if known else None

        shape = dict(zip(self._key, values, strict=True))
        return lookup.choose(
            key, self._name, shape, hardware, lambda: self._index(hardware), spelled(self._default), usable
        )

    def _index(self, hardware: Hardware) -> Index:
        if (key := (self, hardware.name)) not in lookup.indexes:
            rows: list[tuple[Shape, Row]] = []
            for table, found in tables.rows_for(self._name, hardware.name, None):
                keyed = [(self._own_key(row, table.setups[row.kernel, row.device]), row) for row in found]
                rows += [(shape, row) for shape, row in keyed if shape is not None]
                if found and all(shape is None for shape, _ in keyed):
                    tables.warn_once(
                        table, self._name, f"keys {self._name} by {', '.join(found[0].shape)}, and @pinned by "
                        f"{', '.join(self._key)}, so no row can match: mend `key`.",
                    )  # fmt: skip
            # Nothing is known of a user's kernel, so a row is lent only where export has checked that.
            lookup.indexes[key] = Index(rows, lambda row: [name for name in row.near or () if name in self._key])
        return lookup.indexes[key]

    def _own_key(self, row: Row, setup: dict[str, Any]) -> Shape | None:
        """The row's shape in the decorator's keys, if each of its other keys has the value that goes without saying."""
        shape = setup["defaults"] | row.shape
        implied = setup["defaults"] | {name: shape[other] for name, other in setup["same_as"].items() if other in shape}
        others = shape.items() - {(name, shape.get(name)) for name in self._key}
        if self._key.keys() <= shape.keys() and others <= implied.items():
            return {name: shape[name] for name in self._key}
        return None


def _key_value(value: Any) -> Any:
    tensor = getattr(value, "base", value) if hasattr(value, "block_shape") else value
    return tensor.dtype if hasattr(tensor, "data_ptr") else value


# Tracing can pass only constants out, so it names a kernel by its place here.
_all: list[_Pinned] = []


def _while_tracing(number: int, *key: Any) -> tuple[tuple[str, Any], ...]:
    choice = _all[number].choose((_all[number], *key))
    choice.count += 1
    return tuple(choice.config.items())


# As torch.compiler.assume_constant_result does, which would import the whole compiler.
vars(_while_tracing)["_dynamo_marked_constant"] = True


def _device_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    for x in args:
        if isinstance(x, torch.Tensor):
            return x.device
    tensors = (getattr(x, "base", x) for x in (*args, *kwargs.values()))
    return next((x.device for x in tensors if isinstance(x, torch.Tensor)), torch.get_default_device())
