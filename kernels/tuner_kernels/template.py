"""The one object that tells the tuner all it must know about a kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tuner_kernels.hardware import Hardware

Value = int | float | str | bool | None
Config = dict[str, Any]
Shape = dict[str, Any]
Space = Mapping[str, Sequence[Value]]


@dataclass(frozen=True)
class Key:
    """One entry of a shape key. With neither `default` nor `same_as` it is required."""

    type: type
    default: Value = None
    # The name whose value stands in when this one is left out: another key, or a shorthand that several share.
    same_as: str | None = None
    choices: Sequence[Value] = ()
    # Integers without a minimum are sizes, and must be positive.
    minimum: float | None = None
    # Only the sample inputs need it. It is stored with the study, and is no part of a table's key.
    sample: bool = False
    # A size that a table's row must match exactly, such as a head size.
    exact: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class Template:
    """A kernel with its shape keys, knobs, inputs and reference. docs/templates.md describes each field."""

    name: str
    shape: Mapping[str, type | Key]
    space: Space | Callable[[Shape, Hardware], Space]
    default: Config | Callable[[Shape, Hardware], Config]
    inputs: Callable[[Shape, torch.device], Sequence[Any]]
    launch: Callable[..., Any]
    reference: Callable[..., Any]

    short_form: Sequence[str] = ()
    example: Shape | None = None
    derive: Callable[[Shape], Shape] | None = None
    check_shape: Callable[[Shape], None] | None = None
    legal: Callable[[Config, Shape, Hardware], bool] | None = None
    picks: Callable[[Shape, Hardware], Sequence[Config]] | None = None
    cost: Callable[[Config, Shape, Hardware], float] | None = None
    host_knobs: Sequence[str] = ()
    sample: Callable[..., tuple[Sequence[Any], Callable[[Any], Any]]] | None = None
    tolerance: float | None = None
    flops: Callable[[Shape], float] | None = None
    bytes: Callable[[Shape], float] | None = None
    peers: Callable[..., Mapping[str, Callable[[], Any]]] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name):
            raise ValueError("a template's name must be a non-empty string")
        for field in ("inputs", "launch", "reference"):
            if not callable(getattr(self, field)):
                raise TypeError(f"template {self.name}: `{field}` must be a function")
        for name, key in self.keys.items():
            if key.type not in (int, float, bool, str):
                raise TypeError(f"template {self.name}: shape key {name} must be int, float, bool or str")
        if len({name.lower() for name in self.shape}) < len(self.shape):
            raise ValueError(f"template {self.name}: shape keys must differ by more than letter case")

    @property
    def keys(self) -> dict[str, Key]:
        return {name: key if isinstance(key, Key) else Key(key) for name, key in self.shape.items()}

    @property
    def sizes(self) -> list[str]:
        """The keys along which a table's row may be lent to other shapes."""
        plain = {name: key for name, key in self.keys.items() if not (key.choices or key.sample or key.exact)}
        return [name for name, key in plain.items() if key.type is int and key.minimum is None]

    def space_for(self, shape: Shape, hardware: Hardware) -> Space:
        return self.space(shape, hardware) if callable(self.space) else self.space

    def default_for(self, shape: Shape, hardware: Hardware) -> Config:
        return dict(self.default(shape, hardware) if callable(self.default) else self.default)

    def allows(self, config: Config, shape: Shape, hardware: Hardware) -> bool:
        return self.legal is None or bool(self.legal(config, shape, hardware))
