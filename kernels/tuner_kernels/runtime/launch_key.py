"""Computes a launch's cache key, which tells apart whatever `identity.launch_shape` does, in far less time."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from tuner_kernels.common.math import INTERPRETED
from tuner_kernels.runtime import identity

_dtype = operator.attrgetter("dtype")


class LaunchKeys:
    """Makes the keys of one kernel's launches."""

    def __init__(self, kernel: Any) -> None:
        self._arg_names, self._key_names = kernel.arg_names, identity.key_names(kernel)
        self._signatures: dict[Hashable, _Signature] = {}

    def key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Return a key that is equal for launches of this kernel with the same device, key arguments and dtypes."""
        values = (*args, *kwargs.values())
        # `map` and the getters keep the loops over the arguments out of Python.
        types = (*kwargs, *map(type, values))
        if (signature := self._signatures.get(types)) is None:
            names = [*self._arg_names[: len(args)], *kwargs]
            signature = self._signatures.setdefault(types, _Signature(names, values, self._key_names))
        device = device_of(values) if signature.tensor is None else values[signature.tensor].device
        key = (signature, device, signature.plain_keys(values), *map(_dtype, signature.tensors(values)))
        return (*key, *signature.compound_keys(values)) if signature.compound else key


class _Signature:
    """Where the tensors and the key arguments are, in launches that pass the same types in the same order."""

    def __init__(self, names: Sequence[str], values: Sequence[Any], key_names: Sequence[str]) -> None:
        arguments = [(at, name, x) for at, (name, x) in enumerate(zip(names, values, strict=False)) if name != "grid"]
        self.tensor = next((at for at, _, x in arguments if isinstance(x, torch.Tensor)), None)
        self.tensors = _getter([at for at, _, x in arguments if hasattr(x, "data_ptr")])
        keys = [(at, x) for at, name, x in arguments if name in key_names and not hasattr(x, "data_ptr")]
        plain = [at for at, x in keys if isinstance(x, Hashable) and not isinstance(x, tuple)]
        self.plain_keys = _getter(plain)
        self._other_keys = [at for at, _ in keys if at not in plain]
        self._containers = [at for at, _, x in arguments if isinstance(x, tuple) or hasattr(x, "block_shape")]
        self.compound = bool(self._other_keys or self._containers)

    def compound_keys(self, values: Sequence[Any]) -> list[Any]:
        """Return what the key needs of tuples, lists and tensor descriptors."""
        dtypes = [dtype for at in self._containers for dtype in identity.dtypes_in(values[at])]
        return dtypes + [identity.shape_value(values[at]) for at in self._other_keys]


def _getter(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return a function that picks the values at these positions, as a tuple even if there is one or none."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def device_of(values: Sequence[Any]) -> torch.device:
    """Return the device of a launch's first tensor. With none, as in a warm-up, Triton uses the current device."""
    for value in values:
        for each in value if isinstance(value, tuple) else (value,):
            if isinstance(tensor := getattr(each, "base", each), torch.Tensor):
                return tensor.device
    if INTERPRETED or not (accelerator := torch.accelerator.current_accelerator(check_available=True)):
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())
