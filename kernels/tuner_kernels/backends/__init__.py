"""All that differs between vendors at run time, one module each."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tuner_kernels.backends import amd, intel, interpreter, nvidia
from tuner_kernels.backends.plan import Plan, Vendor
from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config, Shape, Space

BACKENDS: dict[str, Vendor] = {"xpu": intel, "cuda": nvidia, "hip": amd, "cpu": interpreter}


@functools.cache
def hardware_of(device: torch.device) -> Hardware:
    # ROCm's torch calls its devices "cuda", and meta tensors, which only ever compile, need no real figures.
    backend = {"cuda": "hip" if torch.version.hip else "cuda", "meta": "cpu"}.get(device.type, device.type)
    if backend not in BACKENDS:
        raise ValueError(f"tensors on {device} are not supported: use an xpu or cuda device")
    return BACKENDS[backend].describe(device.index or 0)


def allows_tf32(device: torch.device) -> bool:
    """Whether torch's own fp32 products may use TF32 on this device."""
    hardware = hardware_of(device)
    return BACKENDS[hardware.backend].allows_tf32(hardware)


@dataclass(frozen=True)
class Planner:
    """A built-in template's space, default, picks and legality, from its own rule and the vendor's plan."""

    family: str
    rule: Callable[[Config, Shape, Hardware], bool]
    cost: Callable[[Config, Shape, Hardware], float]
    # Knobs that are the same for every vendor. The first value of each is its default.
    more_knobs: Callable[[Shape, Hardware], Space] = lambda shape, hardware: {}

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("space", "default", "legal", "picks", "cost")}

    def space(self, shape: Shape, hardware: Hardware) -> Space:
        plan = self._plan(hardware)
        return {**plan.space, **plan.narrowed(shape, hardware), **self.more_knobs(shape, hardware)}

    def legal(self, config: Config, shape: Shape, hardware: Hardware) -> bool:
        loadable = hardware.descriptors or config["LOADS"] == "pointers"
        return loadable and self.rule(config, shape, hardware) and self._plan(hardware).fits(config, shape, hardware)

    def picks(self, shape: Shape, hardware: Hardware) -> list[Config]:
        return list(self._picks(shape, hardware))

    def default(self, shape: Shape, hardware: Hardware) -> Config:
        plan = self._plan(hardware)
        picks = (pick for pick in self._picks(shape, hardware) if plan.may_be_default(pick, shape, hardware))
        return min(picks, key=lambda pick: self.cost(pick, shape, hardware)) if plan.default_by_cost else next(picks)

    def _picks(self, shape: Shape, hardware: Hardware) -> Iterator[Config]:
        more = {name: values[0] for name, values in self.more_knobs(shape, hardware).items()}
        picks = (config | more for config in self._plan(hardware).picks(shape, hardware))
        return (config for config in picks if self.legal(config, shape, hardware))

    def _plan(self, hardware: Hardware) -> Plan:
        return BACKENDS[hardware.backend].plan(self.family, hardware)
