"""Prepares the next shapes and kernels of a search on compile workers that the current shape leaves idle."""

import contextlib
import dataclasses
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from tuner.benchmark.consensus import ConsensusTemplate
from tuner.benchmark.interface import DeviceSession, Precompiler
from tuner.errors import TunerError
from tuner.search import vote
from tuner.search.loop import initial_configs
from tuner.search.options import Budget, SearchOptions
from tuner.search.plan import KernelPlan
from tuner.search.space import Candidates, SearchSpace, list_candidates
from tuner_kernels import Hardware
from tuner_kernels.template import Shape

_SHAPES_AHEAD = 4


def precompile_voters(session: DeviceSession, plans: Sequence[KernelPlan], options: SearchOptions) -> None:
    """Compile, in the background, the configs that later kernels with no reference are sure to run."""

    def work() -> None:
        for plan in plans:
            if isinstance(plan.template, ConsensusTemplate) and (precompiler := session.precompiler_of(plan.spec)):
                for shape, space in zip(plan.shapes, plan.spaces(session.info, options), strict=True):
                    precompiler.precompile(shape, vote.voters(space, options.trials))

    threading.Thread(target=work, daemon=True).start()


class Lookahead:
    """Lists the legal configs of the next few shapes, and compiles those that their searches are likely to try."""

    def __init__(
        self,
        precompiler: Precompiler,
        tasks: Sequence[tuple[Shape, SearchSpace]],
        hardware: Hardware,
        settings: Mapping[str, Sequence[str]],
        budget: Budget,
        searched: Sequence[Shape],
    ) -> None:
        """`tasks` are in the order of searching. Nothing is compiled for the shapes that were `searched` before."""
        self._precompiler, self._tasks, self._hardware = precompiler, tasks, hardware
        self._settings, self._budget, self._searched = settings, budget, searched
        self._candidates: dict[int, Future[Candidates]] = {}
        self._next = 0  # the first task that is neither started nor being prepared
        self._lock = threading.Lock()

    def start(self, position: int) -> SearchSpace:
        """Return a copy of that task's space with its configs listed, and begin preparing the tasks after it."""
        space = self._tasks[position][1]
        with self._lock:
            self._next, prepared = max(self._next, position + 1), self._candidates.pop(position, None)
        candidates = prepared.result() if prepared else space.list_candidates()
        with self._lock:
            while self._next < min(position + 1 + _SHAPES_AHEAD, len(self._tasks)):
                future = self._candidates.setdefault(self._next, Future())
                threading.Thread(target=self._prepare, args=(future, *self._tasks[self._next]), daemon=True).start()
                self._next += 1
        return dataclasses.replace(space, list_candidates=lambda: candidates)

    def _prepare(self, future: Future[Candidates], shape: Shape, space: SearchSpace) -> None:
        try:
            future.set_result(self._precompiler.apply(list_candidates, shape, self._hardware, self._settings))
        except Exception as error:
            future.set_exception(error)
            return
        if shape not in self._searched:
            # Whatever fails here fails again in the shape's own search, which reports it.
            with contextlib.suppress(TunerError):
                listed = dataclasses.replace(space, list_candidates=future.result)
                self._precompiler.precompile(shape, initial_configs(listed, self._budget))
