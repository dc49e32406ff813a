"""Chooses a table row for a launch of a captured kernel, and turns it into a Config that its library accepts."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import triton
from triton.runtime import Autotuner
from triton.runtime.errors import AutotunerError

from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import identity, launch_options, lookup, row_checks
from tuner_kernels.runtime import table as tables
from tuner_kernels.runtime.launch_options import GRF_MODE, LAUNCH_OPTIONS
from tuner_kernels.runtime.row_index import RowIndex
from tuner_kernels.runtime.table_file import Row
from tuner_kernels.template import Config, Shape


class CapturedRows:
    """The tables' rows for one autotuner, or one jit function that has none."""

    def __init__(self, kernel: Any) -> None:
        self.kernel, self.name = kernel, identity.kernel_name(kernel)

    def index(self, hardware: Hardware) -> RowIndex:
        """Return the rows for this device that match the kernel's source and can run. Warn of the others."""
        with lookup.choices_lock:
            if (key := (self, hardware.name)) not in lookup.indexes:
                rows = self._usable_rows(hardware) if self.name in captured_kernels() else ()
                lookup.indexes[key] = RowIndex(((row.shape, row) for row in rows), lambda row: ())
            return lookup.indexes[key]

    def find(
        self, shape: Shape, hardware: Hardware, args: Sequence[Any], kwargs: dict[str, Any], nearest: bool
    ) -> tuple[str, triton.Config | None]:
        """Return the value for `Choice.served`, and the Config to launch with or None."""
        index = self.index(hardware)
        exact = index.exact(shape)
        if not isinstance(self.kernel, Autotuner):
            return ("exact", _overrides(self._knobs(exact, hardware))) if exact else ("no row", None)
        if exact and (config := self._accepted(self._knobs(exact, hardware), args, kwargs)):
            return "exact", config
        if nearest and len(self.kernel.configs) > 1:
            for row in _by_distance(index, shape):
                if config := self._accepted(self._knobs(row, hardware), args, kwargs):
                    return "near", config
        return "illegal" if exact else "no row", None

    def pruned(self, configs: Sequence[triton.Config], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Return what the library's pruning leaves of these configs. Triton does not prune a single config."""
        if len(configs) == 1:
            return list(configs)
        # Use a copy, since another thread may be using the autotuner. Drop `perf_model`, so that an estimate cannot
        # prune a config that was measured.
        autotuner = copy.copy(self.kernel)
        autotuner.configs, autotuner.perf_model = list(configs), None
        autotuner.nargs = dict(zip(autotuner.arg_names, args, strict=False))
        return list(autotuner.prune_configs(dict(kwargs)))

    def _accepted(self, knobs: Config, args: Sequence[Any], kwargs: dict[str, Any]) -> triton.Config | None:
        """Return the Config with these knobs, or None if the library's pruning rejects it."""
        listed = self.kernel.configs
        if not (kept := self.pruned(listed, args, kwargs)):
            return None
        if not identity.differing_knobs(knobs, similar := identity.closest_config(knobs, kept)):
            return similar
        # A config from outside the list is judged in the place of the listed one that it is most like.
        replaced, config = identity.closest_config(knobs, listed), identity.config_with(knobs, [*kept, *listed])
        try:
            judged = self.pruned([config if each is replaced else each for each in listed], args, kwargs)
        except AutotunerError:
            return None
        if found := [each for each in judged if not identity.differing_knobs(knobs, each)]:
            return found[0]
        # A prune function that builds its own configs may ignore its input. Then a row is accepted if it differs only
        # in launch options.
        builds_configs = not any(similar is each for each in listed)
        ignores_input = builds_configs and [*map(identity.knobs_of, judged)] == [*map(identity.knobs_of, kept)]
        unlisted = identity.differing_knobs(knobs, replaced)
        only_options = identity.differing_knobs(knobs, similar) <= {*LAUNCH_OPTIONS}
        return config if ignores_input and unlisted and only_options else None

    def _knobs(self, row: Row, hardware: Hardware) -> Config:
        knobs = {name: value for name, value in row.knobs.items() if value is not None}
        # The interpreter has no GRF modes, but runs a library's configs that name one.
        listed = any(GRF_MODE in config.kwargs for config in getattr(self.kernel, "configs", ()))
        return knobs if listed and not hardware.grf_modes else launch_options.normalize(knobs, hardware)

    def _usable_rows(self, hardware: Hardware) -> Iterator[Row]:
        version = identity.kernel_version(self.kernel)
        names = self.name, identity.unique_name(self.name, version)
        listed = [identity.knobs_of(config) for config in getattr(self.kernel, "configs", ())]
        rules = row_checks.rules_for(self.kernel, [name for knobs in listed for name in knobs])
        needed = {name for knobs in listed[:1] for name in knobs if all(name in other for other in listed)}

        def problem(row: Row) -> str | None:
            knobs = {name: value for name, value in row.knobs.items() if value is not None}
            if missing := needed - {*knobs, *LAUNCH_OPTIONS}:
                return f"it has no {', '.join(sorted(missing))}"
            return rules.problem(knobs) or row_checks.device_problem(knobs, hardware)

        for table, rows in tables.rows_for_source(names, hardware.name, version):
            for name in {row.kernel for row in rows}:
                row_checks.warn_of_bad_rows(table, name, hardware, problem)
            yield from (row for row in rows if not problem(row))


def captured_kernels() -> frozenset[str]:
    """Return the names of the kernels for which some table may have captured rows. Those start with a module."""
    names = (kernel for table in tables.users_tables() for kernel, _ in table.setups)
    return frozenset(name.partition("@")[0] for name in names if "." in name)


def _overrides(knobs: Config) -> triton.Config:
    """Return a Config that states only these knobs."""
    return identity.config_with(knobs, [triton.Config({}, num_warps=None, num_stages=None, num_ctas=None)])


def _by_distance(index: RowIndex, shape: Shape) -> list[Row]:
    """Return each config's nearest row among those that differ from the shape only in sizes, nearest first."""

    def sizes(of: Shape) -> dict[str, float]:
        return {name: math.log2(value) for name, value in sorted(of.items()) if type(value) is int and value > 0}

    wanted = sizes(shape)
    others = {name: value for name, value in shape.items() if name not in wanted}
    found = []
    for row in index.rows():
        if others.items() <= row.shape.items() and (point := sizes(row.shape)).keys() == wanted.keys():
            # A tie goes to the larger shape, as it does for the ops.
            found.append((round(math.dist(wanted.values(), point.values()), 9), -sum(point.values()), row))
    nearest: dict[tuple[int, int], Row] = {}
    for *_, row in sorted(found, key=lambda each: each[:2]):
        nearest.setdefault(row.knobs_id, row)
    return list(nearest.values())
