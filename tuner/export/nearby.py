"""Checks a row's config on awkward shapes around its own, since lookup will lend it to them."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

from tuner.errors import BadInput
from tuner.measure.bench import Bench
from tuner.search import limits
from tuner.workloads import shapes
from tuner_db import Outcome, canonical, format_kv, summarize_error
from tuner_kernels import Template
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime.lookup import MAX_FACTOR
from tuner_kernels.template import Config, Shape

# A step that keeps a size aligned for descriptors, and still cuts a tile.
_ALIGNED = 16


def _largest(size: int) -> Iterable[int]:
    return (MAX_FACTOR * size - step for step in (1, _ALIGNED, 0))


class Check:
    """Starts at once, so that the checks of many rows compile side by side."""

    def __init__(self, bench: Bench, template: Template, key: Shape, config: Config) -> None:
        self._bench, self._template, self._key, self._config = bench, template, key, config
        # The ops ask a built-in template what is legal. Nobody asks a user's, so its config must hold everywhere.
        self._built_in = template.name in TEMPLATES
        larger = [self._moved([name], _largest) for name in template.sizes]
        # A limit on a product of sizes shows only when they grow together. For a built-in that is `legal`'s job.
        corner = None if self._built_in else self._moved(template.sizes, _largest)
        self._sizes = [name for name in template.sizes if self._built_in or (corner and corner[name] != key[name])]
        odd = self._moved(self._sizes, lambda size: (size + 1, size + _ALIGNED))
        smaller = self._moved(self._sizes, lambda size: (size // MAX_FACTOR + step for step in (1, _ALIGNED, 0)))
        distinct = {canonical(shape): shape for shape in (odd, smaller, *larger, corner) if shape}
        self._trials = [(shape, self._start(shape)) for shape in distinct.values()]

    def verdict(self) -> tuple[list[str], str]:
        """The keys along which the config may be lent, and if none then why."""
        for shape, trial in self._trials:
            try:
                outcome = trial.result()
            except BadInput as error:
                outcome = Outcome("invalid", "run", str(error))
            if outcome.status != "ok":
                where = format_kv({name: shape[name] for name in self._template.sizes})
                return [], f"{outcome.status} on {where}: {summarize_error(outcome.message)}"
        return self._sizes, ""

    def _start(self, shape: Shape) -> Future[Outcome]:
        if not self._template.allows(self._config, shape, self._bench.info.hardware):
            refused: Future[Outcome] = Future()
            refused.set_result(Outcome("invalid", "compile", "the template does not allow it there"))
            return refused
        track = self._bench.track(shape, seed=0)
        # Against a best of nothing, a config is timed only once.
        track.best_us = 0.0
        return track.submit(self._config)

    def _moved(self, names: Sequence[str], values: Callable[[int], Iterable[int]]) -> Shape | None:
        """The shape with each of these sizes at the first of its values that makes sense. None if none moved."""
        key, moved = self._key, None
        for name in names:
            for value in values(key[name]):
                if value != key[name] and (shape := self._sensible(key | {name: value})):
                    key, moved = key | {name: value}, shape
                    break
        return moved

    def _sensible(self, key: Shape) -> Shape | None:
        template, info = self._template, self._bench.info
        try:
            shape = shapes.complete(template, key)
            limits.check_fits(template, shape, info.hardware.name, info.memory_bytes // 4)
            if self._bench.setup.interpreted:
                limits.check_interpretable(template, shape)
        except BadInput:
            return None
        return shape if not self._built_in or template.allows(self._config, shape, info.hardware) else None
