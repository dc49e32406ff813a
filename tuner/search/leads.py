"""What earlier work says about where a search should look."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tuner.search import neighbours
from tuner.search.space import SearchSpace
from tuner.search.surrogate import Evidence
from tuner_db import Screened, Screening, Setup, Study, canonical
from tuner_kernels.template import Config, Shape

# A small spill is often the price of the fastest config. Intel's driver draws the same line.
_HEAVY_SPILL_BYTES = 1000

Screenings = Sequence[tuple[Screening, list[Screened]]]


@dataclass(frozen=True)
class Leads:
    first: list[Config] = field(default_factory=list)  # tried right after the default
    spill_free: list[Config] = field(default_factory=list)  # fill the first half of the budget
    last: list[Config] = field(default_factory=list)  # tried only when nothing else is left
    neighbours: list[Evidence] = field(default_factory=list)


def gather(
    setup: Setup,
    shape: Shape,
    space: SearchSpace,
    earlier: Sequence[Study],
    screenings: Screenings = (),
) -> Leads:
    near = neighbours.nearest(setup, shape, earlier)
    winners = [neighbours.translated(s.best.config, space) for _, s in near if s.shape == shape and s.best]
    return Leads(winners, *_screened(setup, shape, space, screenings), neighbours.evidence(space, near))


def _screened(
    setup: Setup, shape: Shape, space: SearchSpace, screenings: Screenings
) -> tuple[list[Config], list[Config]]:
    """The configs that the nearest screening found spill-free, and those that it found hopeless."""
    if not screenings:
        return [], []

    def distance(entry: tuple[Screening, list[Screened]]) -> tuple[int, bool, bool]:
        screening = entry[0]
        differences = sum(screening.shape.get(name) != value for name, value in shape.items())
        return differences, screening.template != setup.template, screening.compiler != setup.triton

    nearest = min(reversed(screenings), key=distance)
    entries = nearest[1]
    clean = [each.config for each in entries if not each.error and each.kernel_metadata["spills"] == 0]
    if not any(distance(nearest)):
        heavy = [each.config for each in entries if each.error or each.kernel_metadata["spills"] > _HEAVY_SPILL_BYTES]
        return clean, heavy

    # Another compiler's figures rule nothing out. They carry over to values of the knobs that it held fixed.
    varied = [name for name in space.knobs if len({each.config.get(name) for each in entries}) > 1]

    def likeness(config: Config) -> str:
        return canonical({name: config.get(name) for name in varied})

    liked = set(map(likeness, clean))
    return [config for config in space.legal if likeness(config) in liked], []
