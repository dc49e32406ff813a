"""A space's legal configs as arrays, which is how samplers see them."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tuner_kernels.template import Config, Value

Point = tuple[int, ...]  # for each knob, the index of its value


@dataclass(frozen=True, eq=False)
class Candidates:
    knobs: dict[str, list[Value]]
    points: np.ndarray  # [configs, knobs]
    costs: np.ndarray  # the cost model's estimates, or all ones

    @classmethod
    def of(cls, knobs: dict[str, list[Value]], configs: Sequence[Config], costs: Sequence[float]) -> Self:
        # Stored knob by knob, which is how samplers read them.
        points = np.empty((len(configs), len(knobs)), dtype=np.intp, order="F")
        for column, (name, values) in zip(points.T, knobs.items(), strict=True):
            indices = {value: index for index, value in enumerate(values)}
            column[:] = [indices[config[name]] for config in configs]
        return cls(knobs, points, np.array(costs))

    def __len__(self) -> int:
        return len(self.points)

    @functools.cached_property
    def modelled(self) -> bool:
        """Whether there is a cost model that tells these configs apart."""
        return bool(self.costs.min() < self.costs.max())

    def config(self, point: Iterable[int]) -> Config:
        return {name: values[index] for (name, values), index in zip(self.knobs.items(), point, strict=True)}

    def point(self, config: Config) -> Point | None:
        """None for a config with other knobs or values."""
        if config.keys() != self.knobs.keys():
            return None
        try:
            return tuple(values.index(config[name]) for name, values in self.knobs.items())
        except ValueError:
            return None

    def row(self, point: Point | None) -> int | None:
        """None for a point that is not legal."""
        return self._rows.get(point)

    def mask(self, configs: Iterable[Config]) -> np.ndarray:
        mask = np.zeros(len(self), dtype=bool)
        mask[[row for config in configs if (row := self.row(self.point(config))) is not None]] = True
        return mask

    @functools.cached_property
    def _rows(self) -> dict[Point | None, int]:
        return {tuple(point): row for row, point in enumerate(self.points.tolist())}
