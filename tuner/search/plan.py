"""Checks a search's shapes before any time is spent on them, and divides `--time` among them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tuner.backends.base import DeviceInfo
from tuner.benchmark.accuracy import tensors_in
from tuner.benchmark.compile_worker import meta_inputs
from tuner.errors import BadInput
from tuner.search import space
from tuner.search.options import SearchOptions
from tuner.template_checks import checked
from tuner.templates import TemplateSpec
from tuner.workloads.sources import Entry
from tuner_db import canonical, format_kv
from tuner_kernels.template import Shape, Template

# Past these, one launch in the interpreter takes minutes.
_MAX_INTERPRETER_ELEMENTS = 2**21
_MAX_INTERPRETER_FLOPS = 2**30
# About where a data-centre GPU turns from memory-bound to compute-bound. Only the ratios of costs matter.
_FLOPS_PER_BYTE = 200
# This much of the time is split evenly, so that the rarest shape is searched too.
_EVEN_SHARE = 0.25


@dataclass(frozen=True)
class KernelPlan:
    """One kernel's distinct shapes, each with its share of the whole search's time."""

    spec: TemplateSpec
    template: Template
    shapes: list[Shape]
    time_shares: list[float]

    def label(self, shape: Shape) -> str:
        """Return the kernel's name with a shape, for messages."""
        return f"{self.template.name} {_label(self.template, shape)}"

    def order(self, options: SearchOptions) -> list[int]:
        """Return the shapes' indices in the order of searching."""
        indices = list(range(len(self.shapes)))
        # The first shape pays for the compiles that later ones reuse, so it should be the one with most time.
        return sorted(indices, key=lambda index: -self.time_shares[index]) if options.time_s else indices

    def spaces(self, info: DeviceInfo, options: SearchOptions) -> list[space.SearchSpace]:
        """Return each shape's search space on a device. Raise BadInput if a shape or an option does not suit it."""
        for shape in self.shapes:
            check_fits(self.template, shape, info.hardware.name, info.memory_bytes)
        spaces = [space.build(self.template, shape, info.hardware, options.settings) for shape in self.shapes]
        if options.exhaustive and any(each.sampled for each in spaces):
            raise BadInput(f"the space has over {space.MAX_CONFIGS:,} configs: narrow it with --set, or use --trials")
        return spaces


def plan_kernels(entries: Sequence[Entry], options: SearchOptions, timing: str) -> list[KernelPlan]:
    """Group shapes by kernel. A shape's share of the time follows its call count times its cost."""
    by_kernel: dict[TemplateSpec, dict[str, tuple[Entry, float]]] = {}
    for entry in entries:
        if timing == "interpreter":
            check_interpretable(entry.template, entry.shape)
        weight = entry.count * (roofline_cost(entry.template, entry.shape) if options.time_s else 1)
        own, key = by_kernel.setdefault(entry.kernel, {}), canonical(entry.shape)
        own[key] = entry, weight + (own[key][1] if key in own else 0)
    weights = [weight for own in by_kernel.values() for _, weight in own.values()]
    even, scale = _EVEN_SHARE / len(weights), (1 - _EVEN_SHARE) / sum(weights)
    return [
        KernelPlan(
            spec=spec,
            template=next(iter(own.values()))[0].template,
            shapes=[entry.shape for entry, _ in own.values()],
            time_shares=[even + scale * weight for _, weight in own.values()],
        )
        for spec, own in by_kernel.items()
    ]


def deadline_of_next(deadline: float, shares: Sequence[float], devices: int = 1) -> float:
    """Return when the first of the remaining tasks must end. Time that earlier ones saved or overran is shared."""
    now = time.monotonic()
    return now + (deadline - now) * min(devices * shares[0] / sum(shares), 1)


def check_interpretable(template: Template, shape: Shape) -> None:
    """Raise BadInput for a shape that is too large for Triton's interpreter."""
    elements, _ = _input_size(template, shape)
    if elements > _MAX_INTERPRETER_ELEMENTS or (template.flops and template.flops(shape) > _MAX_INTERPRETER_FLOPS):
        example = f", such as {format_kv(template.example)}" if template.example else ""
        raise BadInput(
            f"{_label(template, shape)} is too large for Triton's interpreter: use a GPU, or a smaller shape{example}"
        )


def check_fits(template: Template, shape: Shape, device: str, memory_bytes: int) -> None:
    """Raise BadInput for a shape that cannot be tuned in that much device memory."""
    # The inputs are kept twice, so that they can be restored.
    _, input_bytes = _input_size(template, shape)
    needed = input_bytes + max(input_bytes, template.bytes(shape) if template.bytes else 0)
    if needed > memory_bytes:
        raise BadInput(
            f"{_label(template, shape)} cannot fit {device}: tuning it needs over {needed / 2**30:,.1f} GiB, "
            f"and the device has {memory_bytes / 2**30:,.1f}; use a smaller shape"
        )


def roofline_cost(template: Template, shape: Shape) -> float:
    """Estimate a call's time in units that all templates share, which those of `Template.cost` are not."""
    flops = template.flops(shape) if template.flops else 0
    return max(flops, _FLOPS_PER_BYTE * template.bytes(shape) if template.bytes else 0, 1)


def _label(template: Template, shape: Mapping[str, object]) -> str:
    return format_kv({name: value for name, value in shape.items() if not template.keys[name].sample})


def _input_size(template: Template, shape: Shape) -> tuple[int, int]:
    """Return the inputs' elements and bytes, or zeros for a template that cannot make them without a device."""
    try:
        inputs = tensors_in(meta_inputs(checked(template, "inputs"), shape))
    except BadInput as error:
        # An exit would also end the compile workers.
        if isinstance(error.__cause__, SystemExit):
            raise
        if "overflow" in str(error).lower():
            raise BadInput(f"{_label(template, shape)} cannot fit any device: use a smaller shape") from error
        return 0, 0
    return sum(x.numel() for x in inputs), sum(x.numel() * x.element_size() for x in inputs)
