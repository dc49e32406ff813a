"""The configs that a search may try."""

import contextlib
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tuner.errors import BadInput, describe_error, unknown_name
from tuner.search.candidates import Candidates
from tuner_kernels import Hardware, Template
from tuner_kernels.runtime import launch_options
from tuner_kernels.template import Config, Shape, Value

# A larger space is searched through a random sample of this size.
MOST_CONFIGS = 200_000

_WORDS: dict[str, Value] = {"true": True, "false": False, "none": None}


@dataclass(frozen=True)
class SearchSpace:
    knobs: dict[str, list[Value]]
    default: Config
    picks: list[Config]  # legal, and worth trying first
    sampled: bool
    allows: Callable[[Config], bool]  # also for stored configs outside today's values
    cost: Callable[[Config, Shape], float]  # for any shape
    # Takes up to a second, so it waits until the shape's turn, or runs in a worker.
    survey: Callable[[], Candidates]

    @functools.cached_property
    def candidates(self) -> Candidates:
        return self.survey()

    @property
    def legal(self) -> list[Config]:
        return list(map(self.candidates.config, self.candidates.points.tolist()))


def build(template: Template, shape: Shape, hardware: Hardware, settings: Mapping[str, Sequence[str]]) -> SearchSpace:
    """`settings` replaces the values of some knobs, as `--set` spells them."""
    with _blamed(template):
        return _build(template, shape, hardware, settings)


def survey(template: Template, shape: Shape, hardware: Hardware, settings: Mapping[str, Sequence[str]]) -> Candidates:
    return build(template, shape, hardware, settings).survey()


def cost_of(template: Template, hardware: Hardware, config: Config, shape: Shape) -> float:
    try:
        estimate = float(template.cost(config, shape, hardware)) if template.cost else 1.0
    except Exception as error:
        raise BadInput(f"`cost` of template {template.name} failed ({describe_error(error)}): mend it") from error
    if not estimate > 0:
        raise BadInput(f"`cost` of template {template.name} gives {estimate} for {config}: make it positive")
    return estimate


@contextlib.contextmanager
def _blamed(template: Template) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(
            f"the space of template {template.name} cannot be built ({describe_error(error)}): mend it"
        ) from error


def parse_value(knob: str, text: str, like: Iterable[Value]) -> Value:
    """Text as a value of the kind that the knob already has."""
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
                return kind(text)
            except ValueError:
                continue
    raise BadInput(f"{knob} cannot be {text!r}: give values like {', '.join(map(str, like))}")


def _build(template: Template, shape: Shape, hardware: Hardware, settings: Mapping[str, Sequence[str]]) -> SearchSpace:
    knobs = {name: list(values) for name, values in template.space_for(shape, hardware).items()}
    default = stored(template.default_for(shape, hardware), hardware)
    if not hardware.grf_modes:
        knobs.pop(launch_options.GRF_MODE, None)
    if missing := knobs.keys() - default.keys():
        raise BadInput(f"the default of template {template.name} lacks {', '.join(sorted(missing))}: add it")
    # A knob that only the default names is held at that value.
    knobs |= {name: [value] for name, value in default.items() if name not in knobs}
    names = {name.lower(): name for name in knobs}
    for given, texts in settings.items():
        if given.lower() not in names:
            raise unknown_name("knob", given, knobs)
        name = names[given.lower()]
        knobs[name] = (
            list(texts) if name == launch_options.GRF_MODE else [parse_value(name, text, knobs[name]) for text in texts]
        )
    for name, values in knobs.items():
        values = [stored({name: value}, hardware)[name] for value in values]
        if not values or not all(isinstance(value, Value) for value in (*values, default[name])):
            raise BadInput(f"knob {name} of template {template.name} needs a list of numbers, strings, bools or None")
        knobs[name] = ordered(values)

    def allowed(config: Config) -> bool:
        return (
            config.keys() == knobs.keys()
            and launch_options.allows(config, hardware)
            and template.allows(config, shape, hardware)
        )

    sampled = math.prod(map(len, knobs.values())) > MOST_CONFIGS
    cost = functools.partial(cost_of, template, hardware)

    def legal() -> Iterator[Config]:
        rows = _sample(list(knobs.values())) if sampled else itertools.product(*knobs.values())
        return filter(allowed, (dict(zip(knobs, row, strict=True)) for row in rows))

    def survey() -> Candidates:
        with _blamed(template):
            configs = list(legal())
        return Candidates.of(knobs, configs, [cost(config, shape) for config in configs])

    if next(legal(), None) is None:
        raise BadInput(f"no config of {template.name} is legal for this shape on {hardware.name}: widen it with --set")
    if not allowed(default):
        raise BadInput(f"the default of template {template.name} is not legal for this shape: make it one that is")
    picks = [default | stored(pick, hardware) for pick in (template.picks(shape, hardware) if template.picks else ())]
    picks = [pick for pick in picks if within(knobs, pick) and allowed(pick)]
    return SearchSpace(knobs, {name: default[name] for name in knobs}, picks, sampled, allowed, cost, survey)


def within(knobs: Mapping[str, Sequence[Value]], config: Config) -> bool:
    return config.keys() == knobs.keys() and all(config[name] in values for name, values in knobs.items())


def stored(config: Config, hardware: Hardware) -> Config:
    try:
        return launch_options.normalize(config, hardware)
    except ValueError as error:
        raise BadInput(str(error)) from error


def ordered(values: list[Value]) -> list[Value]:
    unique = list(dict.fromkeys(values))
    numbers = [value for value in unique if isinstance(value, int | float)]
    return [*sorted(numbers), *(value for value in unique if not isinstance(value, int | float))]


def _sample(values: list[list[Value]]) -> Iterable[tuple[Value, ...]]:
    chance = random.Random(0)
    return dict.fromkeys(zip(*(chance.choices(options, k=MOST_CONFIGS) for options in values), strict=True))
