"""Readies a job's next shapes on cores that the current one leaves idle."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future

from tuner.errors import TunerError
from tuner.measure.bench import Bench
from tuner.search import agenda, space
from tuner.search.budget import Budget
from tuner.search.candidates import Candidates
from tuner.search.space import SearchSpace
from tuner_kernels.template import Shape

_SHAPES_AHEAD = 4


class Lookahead:
    def __init__(
        self, bench: Bench, shapes: Sequence[tuple[Shape, SearchSpace]], settings: Mapping[str, Sequence[str]],
        budget: Budget, is_new: Callable[[Shape], bool],
    ) -> None:  # fmt: skip
        self._bench, self._shapes, self._settings, self._budget, self._is_new = bench, shapes, settings, budget, is_new
        self._surveys: dict[int, Future[Candidates]] = {}
        self._next = 0  # the first shape that is neither begun nor being readied
        self._lock = threading.Lock()

    def begin(self, index: int) -> SearchSpace:
        """That shape's space, surveyed. It is a copy, so that its arrays go when its search ends."""
        own = self._shapes[index][1]
        with self._lock:
            self._next, ready = max(self._next, index + 1), self._surveys.pop(index, None)
        candidates = ready.result() if ready else own.survey()
        with self._lock:
            while self._next < min(index + 1 + _SHAPES_AHEAD, len(self._shapes)):
                survey = self._surveys.setdefault(self._next, Future())
                threading.Thread(target=self._prepare, args=(survey, *self._shapes[self._next]), daemon=True).start()
                self._next += 1
        return dataclasses.replace(own, survey=lambda: candidates)

    def _prepare(self, survey: Future[Candidates], shape: Shape, configs: SearchSpace) -> None:
        bench = self._bench
        try:
            survey.set_result(bench.pool.ask("apply", space.survey, shape, bench.info.hardware, self._settings))
        except Exception as error:
            survey.set_exception(error)
            return
        if self._is_new(shape):
            # Whatever fails here fails again in its turn, where it is reported.
            with contextlib.suppress(TunerError):
                bench.builds.ahead(
                    shape, agenda.opening(dataclasses.replace(configs, survey=survey.result), self._budget)
                )
