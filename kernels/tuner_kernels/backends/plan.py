"""A vendor's way to tune one family of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config, Shape, Space, Value


@dataclass(frozen=True)
class Plan:
    space: Space
    # Configs known to be good, best first. The default is one of them, so the last must fit anywhere.
    picks: Callable[[Shape, Hardware], Sequence[Config]]
    fits: Callable[[Config, Shape, Hardware], bool]
    # The knobs that have fewer values worth a trial on this shape.
    narrowed: Callable[[Shape, Hardware], Space] = lambda shape, hardware: {}
    may_be_default: Callable[[Config, Shape, Hardware], bool] = lambda config, shape, hardware: True
    # The default is the first pick that may be. Where the cost model was checked on real cards, it is the cheapest.
    default_by_cost: bool = False


class Core(NamedTuple):
    """One of the device's cores as a config finds it, for cost models. Rates are for each clock."""

    flops: float  # of 16-bit products
    memory_bytes: float  # its share of the memory bus
    lanes: int  # in a warp
    team: int  # warps that share one read of a product's operands
    buffers: int  # stages held in shared memory
    registers: int  # 32-bit words in all
    fewest_registers: int  # that a thread is given
    most_registers: int


class Vendor(Protocol):
    """What each module beside this one provides."""

    def describe(self, index: int) -> Hardware: ...

    def allows_tf32(self, hardware: Hardware) -> bool: ...

    def core(self, config: Config, hardware: Hardware) -> Core: ...

    def plan(self, family: str, hardware: Hardware) -> Plan: ...


def configs(space: Space, *rows: Sequence[Value]) -> list[Config]:
    """Configs from rows of values in the order of the space's knobs."""
    return [dict(zip(space, row, strict=True)) for row in rows]
