"""A shape's search space: the knobs' values on a device, and which of their combinations are legal."""

import collections
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tuner.errors import BadInput, unknown_name
from tuner.search.options import MAX_KNOBS
from tuner.template_checks import MAX_VALUES
from tuner_db import canonical
from tuner_kernels import Hardware, Template
from tuner_kernels.runtime import launch_options
from tuner_kernels.runtime.knob_rules import KnobRules
from tuner_kernels.template import Config, Shape, Value
from tuner_kernels.version import knob_rules_of

# A larger space is searched through a random sample of this size.
MAX_CONFIGS = 200_000
_MAX_SET_VALUES = 10_000
# If a smaller share of the sample is legal, the legal configs around the default are added.
_MIN_LEGAL_SHARE = 0.005

_COUNT_OPTIONS = set(launch_options.LAUNCH_OPTIONS) - {launch_options.GRF_MODE}
_WORDS: dict[str, Value] = {"true": True, "false": False, "none": None}


Point = tuple[int, ...]  # a config, as the index of each knob's value


@dataclass(frozen=True, eq=False)
class Candidates:
    """A space's legal configs as arrays, one row each, which is how samplers read them."""

    knobs: dict[str, list[Value]]
    points: np.ndarray  # [configs, knobs]
    costs: np.ndarray  # the cost model's estimates, or all ones

    @classmethod
    def of(cls, knobs: dict[str, list[Value]], configs: Sequence[Config], costs: Sequence[float]) -> Self:
        """Build the arrays from configs and their estimated costs."""
        # Stored knob by knob, which is how samplers read them.
        points = np.empty((len(configs), len(knobs)), dtype=np.intp, order="F")
        for column, (name, values) in zip(points.T, knobs.items(), strict=True):
            indices = {value: index for index, value in enumerate(values)}
            column[:] = [indices[config[name]] for config in configs]
        return cls(knobs, points, np.array(costs))

    def __len__(self) -> int:
        return len(self.points)

    @functools.cached_property
    def has_cost_model(self) -> bool:
        """Whether there is a cost model that tells these configs apart."""
        return bool(self.costs.min() < self.costs.max())

    def config(self, point: Iterable[int]) -> Config:
        """Return the config at a point."""
        return {name: values[index] for (name, values), index in zip(self.knobs.items(), point, strict=True)}

    def point(self, config: Config) -> Point | None:
        """Return a config's point, or None if it has other knobs or values."""
        if config.keys() != self.knobs.keys():
            return None
        try:
            return tuple(values.index(config[name]) for name, values in self.knobs.items())
        except ValueError:
            return None

    def row(self, point: Point | None) -> int | None:
        """Return a point's row, or None if it is not legal."""
        return self._rows.get(point)

    def mask(self, configs: Iterable[Config]) -> np.ndarray:
        """Return a boolean array that is true in the rows of these configs."""
        mask = np.zeros(len(self), dtype=bool)
        mask[[row for config in configs if (row := self.row(self.point(config))) is not None]] = True
        return mask

    @functools.cached_property
    def _rows(self) -> dict[Point | None, int]:
        return {tuple(point): row for row, point in enumerate(self.points.tolist())}


@dataclass(frozen=True)
class SearchSpace:
    """The configs that a search of one shape on one device may try."""

    knobs: dict[str, list[Value]]
    default: Config
    picks: list[Config]  # legal, and worth trying first
    sampled: bool  # whether it is too large to list in full
    allows: Callable[[Config], bool]  # also for stored configs outside today's values
    cost: Callable[[Config, Shape], float]  # for any shape
    # This takes up to a second, so it is put off until the shape is searched, or done in a worker.
    list_candidates: Callable[[], Candidates]
    initial_configs: list[Config] | None = None  # what a search is likely to try first, if a worker has found that

    @functools.cached_property
    def candidates(self) -> Candidates:
        return self.list_candidates()

    @property
    def legal(self) -> list[Config]:
        return list(map(self.candidates.config, self.candidates.points.tolist()))


def cost_of(template: Template, hardware: Hardware, config: Config, shape: Shape) -> float:
    """Return the cost model's estimate for a config, or 1 if the template has no cost model."""
    return float(template.cost(config, shape, hardware)) if template.cost else 1.0


def parse_value(knob: str, text: str, like: Iterable[Value]) -> Value:
    """Convert a knob's value from text, to the type of its existing values `like`."""
    like = list(like)
    for value in like:
        if str(value).lower() == text.lower():
            return value
    kinds = {type(value) for value in like}
    if text.lower() in _WORDS and type(_WORDS[text.lower()]) in kinds:
        return _WORDS[text.lower()]
    if kinds == {bool} and text in ("0", "1"):
        return text == "1"
    for kind in (int, float, str):
        if kind in kinds or kinds == {type(None)}:
            try:
                value = kind(text)
            except ValueError:
                continue
            # This refuses nan too, which equals no stored value.
            if isinstance(value, str) or abs(value) < 2**63:
                return value
    raise BadInput(f"{knob} cannot be {text!r}: give values like {', '.join(map(str, like))}")


def parse_knob(template: Template, knob: str, text: str, like: Iterable[Value]) -> Value:
    """Convert a knob's value from text. A built-in's words, as in SPLIT_K=tail, are accepted on every shape."""
    possible = knob_rules_of(template).knobs.get(knob)
    return text.lower() if possible and possible.accepts(text.lower()) else parse_value(knob, text, like)


def parse_settings(
    template: Template, settings: Mapping[str, Sequence[str]], knobs: Mapping[str, Sequence[Value]], hardware: Hardware
) -> dict[str, list[Value]]:
    """Convert the texts of `--set` to values, under the knobs' exact names."""
    names, parsed = {name.lower(): name for name in knobs}, {}
    for given, texts in settings.items():
        if (name := names.get(str(given).lower())) is None:
            raise unknown_name("knob", str(given), knobs)
        if len(texts) > _MAX_SET_VALUES:
            raise BadInput(f"--set {name} is over the limit of {_MAX_SET_VALUES:,} values: list fewer")
        is_grf_mode = name == launch_options.GRF_MODE
        values = texts if is_grf_mode else [parse_knob(template, name, text, knobs[name]) for text in texts]
        parsed[name] = [normalize({name: value}, hardware)[name] for value in values]
        for value in parsed[name]:
            if problem := _rules_of(template).problem({name: value}):
                raise BadInput(problem)
    return parsed


def _rules_of(template: Template) -> KnobRules:
    # A copy of a built-in may add knobs of its own.
    return replace(knob_rules_of(template), complete=False)


def build(template: Template, shape: Shape, hardware: Hardware, settings: Mapping[str, Sequence[str]]) -> SearchSpace:
    """Build a template's space for a shape and a device. `settings` replaces some knobs' values, as `--set` does."""
    knobs = {name: list(values) for name, values in template.space_for(shape, hardware).items()}
    default = normalize(template.default_for(shape, hardware), hardware)
    if not hardware.grf_modes:
        knobs.pop(launch_options.GRF_MODE, None)
    if missing := knobs.keys() - default.keys():
        raise BadInput(f"the default of template {template.name} lacks {', '.join(sorted(missing))}: add it")
    # A knob that only the default names is held at that value.
    knobs |= {name: [value] for name, value in default.items() if name not in knobs}
    rules = _rules_of(template)
    knobs |= parse_settings(template, settings, knobs, hardware)
    if len(knobs) > MAX_KNOBS or sum(map(len, knobs.values())) > MAX_VALUES:
        raise BadInput(f"the space is over the limit of {MAX_KNOBS} knobs, or {MAX_VALUES:,} values in all: narrow it")
    for name, values in knobs.items():
        values = [normalize({name: value}, hardware)[name] for value in values]
        if not values or not all(isinstance(value, Value) for value in (*values, default[name])):
            raise BadInput(f"knob {name} of template {template.name} needs a list of numbers, strings, bools or None")
        if name in _COUNT_OPTIONS and not all(value is None or isinstance(value, int) for value in values):
            raise BadInput(f"knob {name} of template {template.name} needs whole numbers: fix its values")
        if len({(type(value), value) for value in values}) > len(set(values)):
            raise BadInput(
                f"knob {name} of template {template.name} has equal values of different types, such as 1, 1.0 and "
                "True: keep one, or name them with strings"
            )
        if name in rules.knobs:
            for problem in filter(None, (rules.problem({name: value}) for value in values)):
                raise BadInput(problem)
        knobs[name] = ordered(values)

    def allowed(config: Config) -> bool:
        return (
            config.keys() == knobs.keys()
            and launch_options.allows(config, hardware)
            and template.allows(config, shape, hardware)
        )

    def allows(config: Config) -> bool:
        # A config from a table or a database may have values that were not checked above.
        return (within(knobs, config) or not rules.problem(config)) and allowed(config)

    sampled = math.prod(map(len, knobs.values())) > MAX_CONFIGS
    cost = functools.partial(cost_of, template, hardware)

    def legal() -> Iterator[Config]:
        if sampled:
            return _sample_legal(knobs, default, allowed)
        return filter(allowed, (dict(zip(knobs, row, strict=True)) for row in itertools.product(*knobs.values())))

    def list_candidates() -> Candidates:
        configs = list(legal())
        return Candidates.of(knobs, configs, [cost(config, shape) for config in configs])

    if next(legal(), None) is None:
        raise BadInput(f"no config of {template.name} is legal for this shape on {hardware.name}: widen it with --set")
    if not allowed(default):
        raise BadInput(f"the default of template {template.name} is not legal for this shape: make it one that is")
    picks = [
        default | normalize(pick, hardware) for pick in (template.picks(shape, hardware) if template.picks else ())
    ]
    picks = [pick for pick in picks if within(knobs, pick) and allowed(pick)]
    return SearchSpace(knobs, {name: default[name] for name in knobs}, picks, sampled, allows, cost, list_candidates)


def distinct(configs: Iterable[Config]) -> list[Config]:
    """Return the configs without repeats, in order."""
    return list({canonical(config): config for config in configs}.values())


def within(knobs: Mapping[str, Sequence[Value]], config: Config) -> bool:
    """Return whether a config has exactly these knobs, each at one of its listed values."""
    return config.keys() == knobs.keys() and all(config[name] in values for name, values in knobs.items())


def normalize(config: Config, hardware: Hardware) -> Config:
    """Return a config with its launch options in their stored form, and without those that the device lacks."""
    try:
        return launch_options.normalize(config, hardware)
    except ValueError as error:
        raise BadInput(str(error)) from error


def ordered(values: list[Value]) -> list[Value]:
    """Return a knob's distinct values: the numbers in ascending order, and then the others."""
    unique = list(dict.fromkeys(values))
    numbers = [value for value in unique if isinstance(value, int | float)]
    return [*sorted(numbers), *(value for value in unique if not isinstance(value, int | float))]


def _sample_legal(
    knobs: dict[str, list[Value]], default: Config, allowed: Callable[[Config], bool]
) -> Iterator[Config]:
    """Yield the legal configs in a random sample of the space, and more from around the default if those are few."""
    rng, found = random.Random(0), 0
    sample = dict.fromkeys(zip(*(rng.choices(values, k=MAX_CONFIGS) for values in knobs.values()), strict=True))
    for config in filter(allowed, (dict(zip(knobs, row, strict=True)) for row in sample)):
        found += 1
        yield config
    if found >= _MIN_LEGAL_SHARE * MAX_CONFIGS:
        return
    # A breadth-first search through legal configs, changing one knob at a time.
    start = tuple(default[name] if default[name] in values else values[0] for name, values in knobs.items())
    queue, seen = collections.deque([start]), {start}
    while queue:
        row = queue.popleft()
        if not allowed(config := dict(zip(knobs, row, strict=True))):
            continue
        if row not in sample:
            yield config
        for index, values in enumerate(knobs.values() if len(seen) < MAX_CONFIGS else ()):
            new = [each for value in values if (each := (*row[:index], value, *row[index + 1 :])) not in seen]
            seen.update(new)
            queue.extend(new)
