"""Builds a built-in template's space, default, picks and legality check from its kernel's config sets.

A kernel has one generic `ConfigSet`, which runs on any device, and may override it for some backends.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import launch_options
from tuner_kernels.runtime.knob_rules import LAUNCH_OPTION_RULES, KnobRules
from tuner_kernels.template import Config, Shape, Space

Rule = Callable[[Config, Shape, Hardware], bool]


def _always(config: Config, shape: Shape, hardware: Hardware) -> bool:
    return True


def _no_knobs(shape: Shape, hardware: Hardware) -> Space:
    return {}


@dataclass(frozen=True, kw_only=True)
class ConfigSet:
    """One kernel's search space and known good configs, for one backend or for any."""

    space: Space
    # Known good configs, best first. The default is one of them, so the last must be legal for every shape.
    picks: Callable[[Shape, Hardware], Sequence[Config]]
    # Whether a config fits the device's shared memory and registers.
    fits: Rule = _always
    # Shorter lists of values for some knobs, where the others are not worth trying on this shape.
    prune: Callable[[Shape, Hardware], Space] = _no_knobs
    # The default is the first legal pick that passes this rule or, with `default_by_cost`, the cheapest such pick.
    may_be_default: Rule = _always
    # Set it only where the cost model has been checked on real cards.
    default_by_cost: bool = False


@dataclass(frozen=True, kw_only=True)
class KernelConfigs:
    """A template's config sets, with the rules that hold on every backend."""

    generic: ConfigSet
    # By backend name, such as "cuda".
    overrides: Mapping[str, ConfigSet] = field(default_factory=dict)
    # The values that the knobs can ever take, on any shape and device.
    knob_rules: KnobRules = LAUNCH_OPTION_RULES
    # Whether the kernel can run this shape with this config.
    supports: Rule = _always
    cost: Callable[[Config, Shape, Hardware], float] | None = None
    # Knobs that are added to every backend's space. A pick that leaves one out gets its first value.
    shared_knobs: Callable[[Shape, Hardware], Space] = _no_knobs

    def template_fields(self) -> dict[str, Any]:
        """Return `space`, `default`, `legal`, `picks`, `cost` and `knob_rules`, as arguments for a BuiltinTemplate."""
        return {name: getattr(self, name) for name in ("space", "default", "legal", "picks", "cost", "knob_rules")}

    def config_set(self, hardware: Hardware) -> ConfigSet:
        """Return the backend's own config set, or else the generic one."""
        return self.overrides.get(hardware.backend, self.generic)

    def unpruned_space(self, hardware: Hardware) -> Space:
        """Return the config set's space, with the launch options that this device adds to every kernel."""
        return {**self.config_set(hardware).space, **launch_options.device_space(hardware)}

    def space(self, shape: Shape, hardware: Hardware) -> Space:
        """Return each knob's values for a search of this shape."""
        pruned = self.config_set(hardware).prune(shape, hardware)
        return {**self.unpruned_space(hardware), **pruned, **self.shared_knobs(shape, hardware)}

    def legal(self, config: Config, shape: Shape, hardware: Hardware) -> bool:
        """Return whether the kernel supports the config on this shape, and the device can run it."""
        return (
            (hardware.descriptors or config.get("LOADS", "pointers") == "pointers")
            and self.supports(config, shape, hardware)
            and launch_options.allows(config, hardware)
            and self.config_set(hardware).fits(config, shape, hardware)
        )

    def picks(self, shape: Shape, hardware: Hardware) -> list[Config]:
        """Return the known good configs that are legal for this shape, best first."""
        return list(self._legal_picks(shape, hardware))

    def default(self, shape: Shape, hardware: Hardware) -> Config:
        """Return the config that runs when no table has one for this shape."""
        config_set, cost = self.config_set(hardware), self.cost
        picks = (p for p in self._legal_picks(shape, hardware) if config_set.may_be_default(p, shape, hardware))
        if cost and config_set.default_by_cost:
            return min(picks, key=lambda pick: cost(pick, shape, hardware))
        return next(picks)

    def _legal_picks(self, shape: Shape, hardware: Hardware) -> Iterator[Config]:
        knobs, device_defaults = self.unpruned_space(hardware), launch_options.device_defaults(hardware)
        shared = {name: values[0] for name, values in self.shared_knobs(shape, hardware).items()}
        for pick in self.config_set(hardware).picks(shape, hardware):
            values = device_defaults | shared | pick
            # Every config lists its knobs in the space's order.
            config = {name: values[name] for name in knobs} | {name: values[name] for name in shared}
            if self.legal(config, shape, hardware):
                yield config
