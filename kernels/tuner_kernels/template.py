"""`Template`, which describes a kernel to the tuner: its shapes, knobs, inputs, launch and reference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tuner_kernels.hardware import Hardware

Value = int | float | str | bool | None
Config = dict[str, Any]  # a value for each knob, such as {"BLOCK_M": 64, "num_warps": 4}
Shape = dict[str, Any]  # a value for each shape key, such as {"m": 1024, "dtype": "bf16"}
Space = Mapping[str, Sequence[Value]]  # the values to search for each knob

_SAMPLED_END_ROWS = 128
_SAMPLED_RANDOM_ROWS = 256


@dataclass(frozen=True)
class Key:
    """Describes one key of a template's shapes. With neither `default` nor `same_as`, the key is required."""

    type: type
    default: Value = None
    # Where the value comes from if it is left out: another key, or a shorthand that several keys share.
    same_as: str | None = None
    choices: Sequence[Value] = ()
    # Integers without a minimum are sizes, and must be positive.
    minimum: float | None = None
    # It only shapes the search's random inputs. It is stored with the study, but table lookup ignores it.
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
    # Known good configs, which a search tries right after the default.
    picks: Callable[[Shape, Hardware], Sequence[Config]] | None = None
    cost: Callable[[Config, Shape, Hardware], float] | None = None
    host_knobs: Sequence[str] = ()
    sample: Callable[..., tuple[Sequence[Any], Callable[[Any], Any]]] | None = None
    tolerance: float | None = None
    # The positions of inputs that are workspaces, which a config may write anywhere.
    scratch: Sequence[int] = ()
    flops: Callable[[Shape], float] | None = None
    bytes: Callable[[Shape], float] | None = None
    # Baselines, such as the vendor's library, to compare speed against.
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
        if not (isinstance(self.scratch, Sequence) and all(type(at) is int and at >= 0 for at in self.scratch)):
            raise TypeError(f"template {self.name}: `scratch` must list positions of inputs, such as [0, 2]")
        if len({name.lower() for name in self.shape}) < len(self.shape):
            raise ValueError(f"template {self.name}: shape keys must differ by more than letter case")

    @property
    def keys(self) -> dict[str, Key]:
        """Return every shape key as a `Key`."""
        return {name: key if isinstance(key, Key) else Key(key) for name, key in self.shape.items()}

    @property
    def sizes(self) -> list[str]:
        """Return the size keys: those in which a shape may differ from the nearest row of a table."""
        plain = {name: key for name, key in self.keys.items() if not (key.choices or key.sample or key.exact)}
        return [name for name, key in plain.items() if key.type is int and key.minimum is None]

    def space_for(self, shape: Shape, hardware: Hardware) -> Space:
        """Return the search space for a shape on a device."""
        return self.space(shape, hardware) if callable(self.space) else self.space

    def default_for(self, shape: Shape, hardware: Hardware) -> Config:
        """Return a copy of the default config for a shape on a device."""
        return dict(self.default(shape, hardware) if callable(self.default) else self.default)

    def allows(self, config: Config, shape: Shape, hardware: Hardware) -> bool:
        """Return whether a config is legal for a shape on a device."""
        return self.legal is None or bool(self.legal(config, shape, hardware))


def sampled_rows(count: int, device: torch.device) -> torch.Tensor:
    """Choose the rows that a template's `sample` checks, when a reference for all `count` rows would cost too much.

    They are both ends, where masks and ragged tiles go wrong, and random rows between them.
    """
    first, last = torch.arange(min(_SAMPLED_END_ROWS, count)), torch.arange(max(count - _SAMPLED_END_ROWS, 0), count)
    return torch.cat([first, last, torch.randint(count, (_SAMPLED_RANDOM_ROWS,))]).unique().to(device)
