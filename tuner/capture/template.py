"""Turns the launches of a capture into templates, one for each kernel, with a shape for each key."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from tuner.benchmark.consensus import ConsensusTemplate, kernel_arguments
from tuner.capture import configs, snapshot
from tuner.capture import folder as captures
from tuner.capture.folder import Launch
from tuner.errors import BadInput
from tuner.search.space import distinct
from tuner.templates import TemplateSource
from tuner_db import canonical
from tuner_kernels import Hardware, Key
from tuner_kernels.runtime import identity, launch_options
from tuner_kernels.runtime.launch_options import GRF_MODE
from tuner_kernels.template import Config, Shape, Space

# Two captures of one key may have inputs of different sizes. This sample key keeps their results apart.
_SIZE_KEY = "captured_bytes"
_LONE_CONFIG_VOTERS = 3


@dataclass(frozen=True, eq=False)
class CapturedKernel(TemplateSource):
    """The template spec of one kernel of a capture."""

    name: str
    folders: Sequence[str]  # of its launches
    settings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    widen: bool = False
    # For `verify`, whose rows may come from a search with any options.
    any_recorded: bool = False

    def __str__(self) -> str:
        return self.name

    def load(self) -> ConsensusTemplate:
        """Build the template. The kernel's code is not loaded until it is launched."""
        found = [captures.read_launch(Path(folder)) for folder in self.folders]
        launches = {canonical(shape_of(launch)): launch for launch in found}

        @functools.cache
        def configs_of(key: str, hardware: Hardware) -> _Configs:
            return _configs(self, launches[key], hardware)

        def legal(config: Config, shape: Shape, hardware: Hardware) -> bool:
            return canonical(config) in configs_of(canonical(shape), hardware).legal

        return ConsensusTemplate(
            name=self.name,
            version=found[0].version,
            shape={name: Key(str, exact=True) for name in found[0].shape} | {_SIZE_KEY: Key(int, sample=True)},
            shapes=list(map(shape_of, found)),
            space=lambda shape, hardware: configs_of(canonical(shape), hardware).space,
            default=lambda shape, hardware: configs_of(canonical(shape), hardware).default,
            picks=lambda shape, hardware: configs_of(canonical(shape), hardware).voters,
            legal=legal,
            inputs=lambda shape, device: _inputs(launches[canonical(shape)], device),
            input_names=lambda shape: [storage.name for storage in launches[canonical(shape)].storages],
            is_listed=lambda shape, config: configs.is_among(config, launches[canonical(shape)].listed),
            own_configs=lambda shape, hardware: configs_of(canonical(shape), hardware).own,
            launch=_launch,
            # Every input is compared with the reference config's, so none needs another check for stray writes.
            scratch=range(max(len(launch.storages) for launch in found)),
            uses_dot=found[0].uses_dot,
        )


def by_kernel(launches: Sequence[Launch]) -> dict[str, list[Launch]]:
    """Group launches under the names that a table gives their kernels."""
    groups: dict[tuple[str, str], list[Launch]] = defaultdict(list)
    for launch in launches:
        if launch.python != Launch.python:
            raise BadInput(f"the capture is from Python {launch.python}: run tuner with the same Python as the program")
        groups[launch.kernel, launch.version].append(launch)
    names = [name for name, _ in groups]
    return {
        name if names.count(name) == 1 else identity.unique_name(name, version): group
        for (name, version), group in groups.items()
    }


def shape_of(launch: Launch) -> Shape:
    """Return the shape under which a launch's results are stored."""
    return launch.shape | {_SIZE_KEY: launch.nbytes}


@dataclass(frozen=True)
class _Configs:
    """One launch's configs on one device. Each has every knob, which is None where the library's config lacks it."""

    default: Config
    own: list[Config]  # those that the program itself chooses from
    voters: list[Config]
    space: Space
    legal: frozenset[str]  # as `canonical` writes them


def _configs(kernel: CapturedKernel, launch: Launch, hardware: Hardware) -> _Configs:
    settings = configs.own_settings(launch.listed, kernel.settings)
    if not (chosen := _runnable(configs.expand(launch.listed, settings, widen=False), launch, hardware)):
        raise BadInput(
            f"{kernel.name} has no config with the values of --set: its pruning refuses them, or they are new and "
            "`tuner capture` needs the same --set"
        )
    wanted = launch.recorded if kernel.any_recorded else configs.expand(launch.listed, settings, kernel.widen)
    searched = _runnable(wanted, launch, hardware)
    own = _runnable(launch.listed, launch, hardware)
    default = (own or chosen)[0]
    voters = _varied_first(chosen)
    if voters == [default]:
        # A lone config is compared with itself at other numbers of warps.
        same_stages = (each for each in searched if each.get("num_stages") == default.get("num_stages"))
        voters = distinct([default, *same_stages])[:_LONE_CONFIG_VOTERS]

    names = dict.fromkeys(name for each in (default, *chosen, *searched) for name in each if name != GRF_MODE)
    modes = _searched_grf_modes(kernel, hardware)
    has_mode = hardware.grf_modes and (modes or any(GRF_MODE in each for each in launch.listed))

    def complete(config: Config, mode: str = "") -> Config:
        knobs = {name: config.get(name, 1 if name == "num_ctas" else None) for name in names}
        if has_mode:
            knobs[GRF_MODE] = mode or launch_options.stored_grf_mode(config.get(GRF_MODE))
        return knobs

    default, voters = complete(default), distinct(map(complete, voters))
    legal = [default, *voters, *(complete(each, mode) for each in searched for mode in modes or [""])]
    space: Space = {name: list(dict.fromkeys(each[name] for each in legal)) for name in default}
    return _Configs(default, list(map(complete, own)), voters, space, frozenset(map(canonical, legal)))


def _runnable(wanted: Sequence[Config], launch: Launch, hardware: Hardware) -> list[Config]:
    """Return the configs whose grid was recorded, and whose warps the device allows."""
    recorded = set(map(configs.recorded_key, launch.recorded))
    fitting = (each for each in wanted if (each.get("num_warps") or 1) <= hardware.max_warps)
    return [each for each in fitting if configs.recorded_key(each) in recorded]


def _searched_grf_modes(kernel: CapturedKernel, hardware: Hardware) -> Sequence[str]:
    """Return the modes that `--set` names, or with `--widen` all of the device's."""
    for name, texts in kernel.settings.items():
        if name.lower() == GRF_MODE:
            return list(map(launch_options.stored_grf_mode, texts))
    return hardware.grf_modes if kernel.widen else ()


def _varied_first(listed: Sequence[Config]) -> list[Config]:
    """Order configs so that each block size comes once before any comes again, in case only the first few can vote."""
    seen: dict[str, int] = defaultdict(int)

    def repeats(config: Config) -> int:
        seen[key := kernel_arguments(config)] += 1
        return seen[key]

    return sorted(listed, key=repeats)


def _inputs(launch: Launch, device: torch.device) -> tuple[Any, ...]:
    storages = snapshot.load_storages(launch, device)
    return (*storages, functools.cache(lambda: snapshot.load_call(launch, storages, device)))


def _launch(config: Config, *inputs: Any) -> list[Tensor]:
    *storages, load_call = inputs
    call: snapshot.KernelCall = load_call()
    variant = call.variants[configs.recorded_key(config)]
    arguments = {name: value for name, value in (call.arguments | variant.arguments).items() if name != GRF_MODE}
    if GRF_MODE in config:
        arguments[GRF_MODE] = config[GRF_MODE]
    if variant.pre_hook:
        variant.pre_hook(arguments)
    if storages:
        # Descriptors that a kernel makes on the device need scratch memory.
        triton.set_allocator(lambda size, _align, _stream: storages[0].new_empty(size, dtype=torch.int8))
    call.kernel.run(grid=variant.grid, warmup=False, **arguments)
    return storages
