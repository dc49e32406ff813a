"""The text of `tuner kernels` and `tuner devices`. This module imports torch, so only those two commands import it."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from tuner import templates
from tuner.backends import available_devices, choose_device
from tuner.workloads import shapes
from tuner_db import format_kv
from tuner_kernels import Hardware, Key, Template
from tuner_kernels.backends import hardware_of


def kernels(specs: Sequence[str], device: str) -> Iterator[str]:
    """Yields the lines that describe some templates, or every built-in, with its knobs on the device."""
    hardware = hardware_of(torch.device(choose_device(device).label))
    for template in [templates.load(spec) for spec in specs] or templates.BUILT_IN.values():
        yield template.name
        yield "  shape keys"
        yield from _aligned({name: _describe_key(key) for name, key in template.keys.items()})
        if template.short_form:
            yield f"  short form    {' x '.join(template.short_form)}"
        if template.example:
            yield f"  example       {format_kv(template.example)}"
        yield f"  knobs on {hardware.name}"
        yield from _knob_lines(template, hardware)
        yield ""


def devices() -> Iterator[str]:
    """Yields one line for each device."""
    for device in available_devices():
        if device.timing == "interpreter":
            yield f"{device.label:<8}Triton's interpreter: checks configs, and its times say nothing about a GPU"
        else:
            card = hardware_of(torch.device(device.label))
            yield f"{device.label:<8}{card.name} ({card.backend}:{card.arch}, {card.cores} cores)"


def _describe_key(key: Key) -> str:
    kind = " | ".join(map(str, key.choices)) or key.type.__name__
    if key.sample:
        return f"{kind} (for the sample inputs only)"
    if key.same_as:
        return f"{kind} (default: the same as {key.same_as})"
    return kind if key.default is None else f"{kind} (default: {key.default})"


def _knob_lines(template: Template, hardware: Hardware) -> Iterator[str]:
    if callable(template.space) and not template.example:
        yield "    these depend on the shape"
        return
    shape = shapes.complete(template, template.example) if template.example else {}
    space = template.space_for(shape, hardware)
    yield from _aligned({name: ", ".join(map(str, values)) for name, values in space.items()})


def _aligned(texts: Mapping[str, str]) -> Iterator[str]:
    """Yields a line for each name, with the texts in one column after the longest name."""
    width = max([10, *map(len, texts)])
    return (f"    {name:<{width}}  {text}" for name, text in texts.items())
