"""A search request, its checks, and how its time is shared among its shapes."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tuner import templates
from tuner.backends.base import DeviceInfo
from tuner.errors import BadInput
from tuner.search import limits, space
from tuner.search.budget import EFFORTS, Budget
from tuner.workloads import shapes
from tuner.workloads.sources import Entry
from tuner_db import canonical
from tuner_kernels import Template
from tuner_kernels.template import Shape

_INTERPRETER_TRIALS = 8
# About where a data-centre GPU turns from memory-bound to compute-bound. Only the ratios of costs matter.
_FLOPS_PER_BYTE = 200
# This much of the time is split evenly, so that the rarest shape is searched too.
_EVEN_SHARE = 0.25


@dataclass(frozen=True)
class Request:
    kernel: str
    shapes: Sequence[str | Shape]
    db: str
    trials: int | None = None
    time_s: float | None = None  # for all shapes together
    timeout_s: float = 60.0
    exhaustive: bool = False
    settings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    retry: str | None = None
    seed: int = 0
    effort: str | None = None
    sampler: str = "guided"
    peers: bool = False
    counts: Sequence[int] = ()  # how often each shape is called; once, if not given


@dataclass(frozen=True)
class Plan:
    """A request that has passed the checks that need no worker."""

    request: Request
    template: Template
    shapes: list[Shape]
    weights: list[float]


def requests_for(entries: Sequence[Entry], **options: Any) -> list[Request]:
    """One for each kernel."""
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.kernel, []).append(entry)
    return [
        Request(kernel, [entry.shape for entry in group], counts=[entry.count for entry in group], **options)
        for kernel, group in groups.items()
    ]


def planned(request: Request, timing: str) -> Plan:
    template = templates.load(request.kernel)
    wanted: dict[str, Shape] = {}
    counts: Counter[str] = Counter()
    for given, count in zip(request.shapes, request.counts or [1] * len(request.shapes), strict=True):
        shape = shapes.parse(template, given) if isinstance(given, str) else given
        wanted[canonical(shape)] = shape
        counts[canonical(shape)] += count
    if timing == "interpreter":
        for shape in wanted.values():
            limits.check_interpretable(template, shape)
    weights = [counts[key] * (_cost(template, shape) if request.time_s else 1) for key, shape in wanted.items()]
    return Plan(request, template, list(wanted.values()), weights)


def spaces_of(plan: Plan, info: DeviceInfo) -> list[space.SearchSpace]:
    for shape in plan.shapes:
        limits.check_fits(plan.template, shape, info.hardware.name, info.memory_bytes)
    spaces = [space.build(plan.template, shape, info.hardware, plan.request.settings) for shape in plan.shapes]
    if plan.request.exhaustive and any(each.sampled for each in spaces):
        raise BadInput(f"the space has over {space.MOST_CONFIGS:,} configs: narrow it with --set, or use --trials")
    return spaces


def _cost(template: Template, shape: Shape) -> float:
    """A roofline, since the units of `Template.cost` differ between templates. With no figures, all cost the same."""
    flops = template.flops(shape) if template.flops else 0
    return max(flops, _FLOPS_PER_BYTE * template.bytes(shape) if template.bytes else 0, 1)


def shares_of(weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [_EVEN_SHARE / len(weights) + (1 - _EVEN_SHARE) * weight / total for weight in weights]


def turn_ends(deadline: float, shares: Sequence[float], devices: int = 1) -> float:
    """When the first of these must end. What earlier turns left over, or overran, is spread over the rest."""
    now = time.monotonic()
    return now + (deadline - now) * min(devices * shares[0] / sum(shares), 1)


def budget_of(request: Request, timing: str) -> Budget:
    """With no limit given, a search runs at normal effort."""
    if request.effort and request.exhaustive:
        raise BadInput("--effort stops a search early, and --exhaustive tries everything: drop one")
    trials, effort = request.trials or math.inf, request.effort
    if not (request.trials or request.time_s or request.exhaustive or effort):
        trials, effort = (trials, "normal") if timing == "device" else (_INTERPRETER_TRIALS, None)
    deadline = time.monotonic() + (request.time_s or math.inf)
    return Budget(
        trials, deadline, request.timeout_s, request.retry, request.seed,
        effort=EFFORTS[effort] if effort else None, sampler=request.sampler,
    )  # fmt: skip
