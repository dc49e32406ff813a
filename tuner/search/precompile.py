"""Prepares the next shapes and kernels of a search on compile workers that the current shape leaves idle."""

import contextlib
import dataclasses
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future

from tuner.benchmark.consensus import ConsensusTemplate
from tuner.benchmark.interface import DeviceSession, Precompiler
from tuner.errors import TunerError
from tuner.search import vote
from tuner.search.loop import initial_configs
from tuner.search.options import Budget, SearchOptions
from tuner.search.plan import KernelPlan
from tuner.search.space import Candidates, SearchSpace, build, distinct
from tuner_kernels import Hardware
from tuner_kernels.template import Config, Shape, Template

_SHAPES_AHEAD = 4


def precompile_kernels(
    session: DeviceSession,
    plans: Sequence[KernelPlan],
    options: SearchOptions,
    budget: Budget,
    searched: Collection[str],
) -> None:
    """Compile, in the background, the configs that the searches of later kernels will begin with.

    Those are all the voters of a kernel with no reference. For another, they are its first shape's initial configs,
    unless its name is among the `searched`.
    """

    def precompile(plan: KernelPlan, precompiler: Precompiler) -> None:
        if isinstance(plan.template, ConsensusTemplate):
            for shape, space in zip(plan.shapes, plan.spaces(session.info, options), strict=True):
                precompiler.precompile(shape, vote.voters(space, options.trials))
        elif plan.template.name not in searched:
            shape = plan.shapes[plan.order(options)[0]]
            _, configs = precompiler.apply(_plan, shape, session.info.hardware, options.settings, _for_worker(budget))
            precompiler.precompile(shape, configs, due=True)

    def work() -> None:
        for plan in plans:
            if precompiler := session.precompiler_of(plan.spec):
                # Whatever fails here fails again in the kernel's own search, which reports it.
                with contextlib.suppress(TunerError):
                    precompile(plan, precompiler)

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
        self._settings, self._budget, self._searched = settings, _for_worker(budget), searched
        self._plans: dict[int, Future[tuple[Candidates, list[Config]]]] = {}
        self._next = 0  # the first task that is neither started nor being prepared
        self._lock = threading.Lock()

    def start(self, position: int) -> SearchSpace:
        """Return a copy of that task's space with its configs listed, and begin preparing the tasks after it."""
        shape, space = self._tasks[position]
        with self._lock:
            self._next, prepared = max(self._next, position + 1), self._plans.pop(position, None)
        if prepared:
            candidates, initial = prepared.result()
        else:
            if shape not in self._searched:
                # The search is sure to try these, so they compile while the others are listed.
                seeds = distinct([space.default, *space.picks])
                seeds = seeds[: int(min(self._budget.trials, len(seeds)))]
                threading.Thread(target=self._precompile, args=(shape, seeds, True), daemon=True).start()
            candidates, initial = space.list_candidates(), None
        with self._lock:
            while self._next < min(position + 1 + _SHAPES_AHEAD, len(self._tasks)):
                future = self._plans.setdefault(self._next, Future())
                threading.Thread(target=self._prepare, args=(future, self._tasks[self._next][0]), daemon=True).start()
                self._next += 1
        return dataclasses.replace(space, list_candidates=lambda: candidates, initial_configs=initial)

    def _prepare(self, future: Future[tuple[Candidates, list[Config]]], shape: Shape) -> None:
        try:
            future.set_result(self._precompiler.apply(_plan, shape, self._hardware, self._settings, self._budget))
        except Exception as error:
            future.set_exception(error)
            return
        if shape not in self._searched:
            self._precompile(shape, future.result()[1], False)

    def _precompile(self, shape: Shape, configs: Sequence[Config], due: bool) -> None:
        # Whatever fails here fails again in the shape's own search, which reports it.
        with contextlib.suppress(TunerError):
            self._precompiler.precompile(shape, configs, due)


def _plan(
    template: Template, shape: Shape, hardware: Hardware, settings: Mapping[str, Sequence[str]], budget: Budget
) -> tuple[Candidates, list[Config]]:
    """Return a shape's legal configs, and those that its search is likely to try first. It runs in a worker."""
    space = build(template, shape, hardware, settings)
    return space.candidates, initial_configs(space, budget)


def _for_worker(budget: Budget) -> Budget:
    """Return a budget without a user's sampler, which is not asked in advance and may not be picklable."""
    return budget if isinstance(budget.sampler, str) else dataclasses.replace(budget, sampler="guided")
