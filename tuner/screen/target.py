"""What screening needs of a vendor."""

import functools
from dataclasses import dataclass, fields
from typing import Any, Protocol

from tuner_kernels import Hardware


@dataclass(frozen=True)
class Usage:
    shared: int  # bytes
    regs: int
    spills: int  # bytes
    matrix_unit: bool
    block_loads: bool | None = None  # whether the main loop uses Intel's 2D block loads


FIGURES = tuple(field.name for field in fields(Usage))


class Target(Protocol):
    """Made in the parent and sent to each worker, where `open` and `build` run."""

    hardware: Hardware
    compiler: str  # with its version

    def open(self) -> None: ...

    def build(self, kernel: Any, launch: functools.partial[Any]) -> Usage:
        """Compiles one intercepted launch."""
