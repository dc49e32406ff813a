"""Spreads a search's shapes over its devices.

Kernels are searched one after another. Each device takes a shape from a queue, tunes it, and re-benchmarks
the top configs. GPUs of the same model share a queue, so each shape is searched once for each GPU model.
"""

import dataclasses
import logging
import os
import queue
import threading
from collections.abc import Sequence

from tuner import backends
from tuner.backends.base import TIMERS
from tuner.benchmark.consensus import ConsensusTemplate
from tuner.benchmark.early_start import SpareWorkers
from tuner.benchmark.interface import DeviceSession, Executor
from tuner.benchmark.local import LocalExecutor
from tuner.errors import BadInput
from tuner.results import SearchResult
from tuner.search import call_counts, loop, rebenchmark, vote, warm_start
from tuner.search.options import Budget, ProgressFactory, SearchOptions, check_choice, no_progress
from tuner.search.plan import KernelPlan, deadline_of_next, plan_kernels
from tuner.search.precompile import Lookahead, precompile_kernels
from tuner.search.space import SearchSpace
from tuner.templates import TemplateSpec
from tuner.workloads import shapes
from tuner.workloads.sources import Entry
from tuner_db import Outcome, Setup, Store, Study, StudySummary
from tuner_kernels.template import Shape, Template

log = logging.getLogger(__name__)


def choose_executor(
    device: str, ray: str | None = None, timer: str | None = None, spare: SpareWorkers | None = None
) -> Executor:
    """Return the executor that the options `--device`, `--ray` and `--timer` name."""
    check_choice("timer", timer, TIMERS)
    if ray is None:
        return LocalExecutor(backends.choose_devices(device, timer), spare=spare or SpareWorkers())
    # Ray prints the messages that it has held back as repeats when the process ends, into the results.
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0"}
    try:
        from tuner.benchmark.ray import RayExecutor
    except ModuleNotFoundError as error:
        raise BadInput(f"--ray needs {error.name}: run `pip install 'triton-tuner[ray]'`") from error
    return RayExecutor(ray, device, timer)


def run_search(
    entries: Sequence[Entry],
    options: SearchOptions,
    executor: Executor,
    db: str,
    progress: ProgressFactory = no_progress,
) -> list[SearchResult]:
    """Search every shape on every model of device, and return the results by kernel, model and shape."""
    budget = options.budget(executor.timing)
    plans = plan_kernels(entries, options, executor.timing)
    results: list[SearchResult] = []
    max_trials = budget.trials * sum(len(plan.shapes) for plan in plans)
    with (
        Store(db, create=True) as store,
        executor.keeping_workers(plans[0].spec, options.timeout_s, max_trials) as kept,
    ):
        for index in range(len(plans)):
            deadline = deadline_of_next(budget.deadline, [sum(plan.time_shares) for plan in plans[index:]])
            own_budget = dataclasses.replace(budget, deadline=deadline)
            # The later kernels are prepared once, while the first is searched.
            scheduled, counted = ([plans[index]], ()) if index else (plans, entries)
            queues = ShapeScheduler(scheduled, options, own_budget, store, progress, counted).run(kept)
            results += [result for each in queues for result in each.results()]
            budget = dataclasses.replace(budget, deadline=budget.deadline + max(each.waited_s for each in queues))
    return results


class ShapeScheduler:
    """Searches the shapes of `plans[0]`, with a thread for each device.

    It also builds the other plans' search spaces, so that a mistake in one is reported before any tuning starts,
    and begins compiling the configs that their searches start with. It stores the call counts of `counted`
    for each model of device.
    """

    def __init__(
        self,
        plans: Sequence[KernelPlan],
        options: SearchOptions,
        budget: Budget,
        store: Store,
        progress: ProgressFactory,
        counted: Sequence[Entry] = (),
    ) -> None:
        self._plan, *self._later_plans = plans
        self._counted = counted
        self._options, self._budget, self._store, self._progress = options, budget, store, progress
        self._queues: dict[str, ShapeQueue] = {}  # by device model
        self._opened: set[DeviceSession] = set()
        self._lock = threading.Lock()
        self._thread_exits: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run(self, executor: Executor) -> list["ShapeQueue"]:
        """Return each model's queue once all its shapes are done. An error on any device ends the search."""
        plan, threads = self._plan, []
        try:
            with executor.sessions(plan.spec, self._options.timeout_s, len(plan.shapes), self._budget.trials) as groups:
                for session in (session for group in groups for session in group):
                    threads.append(threading.Thread(target=self._run_device, args=(session,), daemon=True))
                    threads[-1].start()
                while not self._finished(groups):
                    if error := self._thread_exits.get():
                        raise error
        finally:
            for thread in threads:
                thread.join()
        return [self._queues[model] for model in sorted(self._queues)]

    def _finished(self, groups: Sequence[Sequence[DeviceSession]]) -> bool:
        # A session that is still waiting for its device is not needed once others of its model have done the work.
        with self._lock:
            return all(map(self._opened.intersection, groups)) and all(each.done for each in self._queues.values())

    def _run_device(self, session: DeviceSession) -> None:
        try:
            with session:
                shape_queue = self._queue_for(session)
                if shape_queue.setup == session.setup:
                    shape_queue.work(session, self._progress)
                else:
                    # Their results would make each other's stale.
                    difference = _describe_changes(shape_queue.setup, session.setup)
                    log.warning("Left out %s, which differs from others of its model: %s.", session.label, difference)
        except BaseException as error:
            self._thread_exits.put(error)
        else:
            self._thread_exits.put(None)

    def _queue_for(self, session: DeviceSession) -> "ShapeQueue":
        with self._lock:
            if (model := session.setup.device) not in self._queues:
                # A later kernel's bad input must not wait for this one's search.
                for plan in self._later_plans:
                    plan.spaces(session.info, self._options)
                self._queues[model] = ShapeQueue(self._plan, self._options, self._budget, self._store, session)
                call_counts.record(self._store, self._counted, model, session.info.hardware)
                if names := [plan.template.name for plan in self._later_plans]:
                    stored = self._store.summaries(*names, counted=False)
                    searched = {study.setup.kernel for study in stored if study.setup.device == model}
                    precompile_kernels(session, self._later_plans, self._options, self._budget, searched)
            self._opened.add(session)
            return self._queues[model]


class ShapeQueue:
    """One kernel's shapes for one model of device, and their results. Each device of that model calls `work`."""

    def __init__(
        self, plan: KernelPlan, options: SearchOptions, budget: Budget, store: Store, first: DeviceSession
    ) -> None:
        self._plan, self._options, self._store, self.setup = plan, options, store, first.setup
        self._budget = dataclasses.replace(budget, check_version=first.check_version)
        hardware, name = first.info.hardware, plan.template.name
        earlier = store.summaries(name, counted=False)
        _warn_of_stale_results(earlier, self.setup)
        self._studies = {study.id: study for study in earlier}
        self._screenings = store.screenings(name, f"{hardware.backend}:{hardware.arch}")

        self._order = plan.order(options)
        spaces = plan.spaces(first.info, options)
        self._tasks = [(plan.shapes[index], spaces[index]) for index in self._order]
        self._time_shares = [plan.time_shares[index] for index in self._order]
        self._lookahead = None
        if precompiler := first.precompiler:
            searched = [study.shape for study in earlier if study.setup == self.setup and study.rebenchmark]
            self._lookahead = Lookahead(precompiler, self._tasks, hardware, options.settings, self._budget, searched)

        self._lock = threading.Lock()
        self._taken = self._devices = 0
        self.waited_s = 0.0  # for other searches to free a device, which is not taken from this search's time
        self._results: dict[int, SearchResult | None] = {}  # None for a shape whose configs have no majority

    @property
    def done(self) -> bool:
        return len(self._results) == len(self._tasks)

    def results(self) -> list[SearchResult]:
        """Return the results in the order in which the shapes were given."""
        found = [result for index in sorted(self._results) if (result := self._results[index])]
        # Peak rates are measured with the first shape, and on another device a later one may end before that.
        first = self._results[self._order[0]]
        ceilings = first.study.ceilings if first else None
        return [each.with_study(dataclasses.replace(each.study, ceilings=ceilings)) for each in found]

    def work(self, session: DeviceSession, progress: ProgressFactory) -> None:
        """Search shapes on this device until the queue is empty."""
        waited_s = session.lock_device()
        with self._lock:
            if not self._devices:
                self._budget = dataclasses.replace(self._budget, deadline=self._budget.deadline + waited_s)
                self.waited_s = waited_s
            self._devices += 1
        while True:
            with self._lock:
                if (position := self._taken) == len(self._tasks):
                    return
                self._taken += 1
            self._results[self._order[position]] = self._search(session, position, progress)

    def _search(self, session: DeviceSession, position: int, progress: ProgressFactory) -> SearchResult | None:
        store, (shape, space) = self._store, self._tasks[position]
        deadline = deadline_of_next(self._budget.deadline, self._time_shares[position:], self._devices)
        budget = dataclasses.replace(self._budget, deadline=deadline)
        # Either is a copy, so that the arrays which it caches are freed when its search ends.
        space = self._lookahead.start(position) if self._lookahead else dataclasses.replace(space)
        majority = self._vote(session, shape, space, budget, progress)
        if majority.dispute:
            log.warning("Left %s to its own autotuner: %s", self._plan.label(shape), majority.dispute)
            return None
        study_id = begin_study(store, self.setup, self._plan.template, self._plan.spec, shape)
        for config, outcome in majority.trials:
            store.record(study_id, config, outcome, retried=True)
        if majority.trials and majority.reference is None:
            return SearchResult.of(store.study(study_id), space.default, len(majority.trials))
        update = progress(store.summary(study_id, counted=False).title)
        similar = warm_start.similar_studies(self.setup, shape, list(self._studies.values()))
        with_trials = [each if isinstance(each, Study) else store.study(each.id) for _, each in similar]
        hints = warm_start.gather(self.setup, shape, space, with_trials, self._screenings)
        benchmarker = session.benchmarker(shape, budget.seed, majority.reference)

        measured = len(majority.trials) + loop.search_shape(store, study_id, space, benchmarker, budget, hints, update)

        if self._options.peers:
            if position == 0 and not self.setup.interpreted:
                store.record_ceilings(self.setup, dataclasses.asdict(session.measure_peak_rates()))
            rebenchmark.compare_with_peers(store, benchmarker, store.study(study_id))
        elif self._options.ratios and not self.setup.interpreted and _lacks_peer_times(study := store.study(study_id)):
            rebenchmark.compare_with_peers(store, benchmarker, study)
        self._studies[study_id] = study = store.study(study_id)
        return SearchResult.of(study, space.default, measured)

    def _vote(
        self, session: DeviceSession, shape: Shape, space: SearchSpace, budget: Budget, progress: ProgressFactory
    ) -> vote.Majority:
        """Find the reference config of a captured kernel. A template with its own reference needs none."""
        if not isinstance(template := self._plan.template, ConsensusTemplate):
            return vote.Majority()
        study_id = next((s.id for s in self._studies.values() if (s.setup, s.shape) == (self.setup, shape)), None)
        trials, limit = [] if study_id is None else self._store.study(study_id).trials, self._options.trials
        if majority := vote.resumed(trials, space, budget, limit):
            return majority
        majority = vote.run(session, template, shape, space, budget, limit, progress(self._plan.label(shape)))
        if majority.dispute and study_id is not None:
            # The winner of an earlier, smaller vote must not be exported.
            for trial in (trial for trial in trials if trial.outcome.status == "ok"):
                self._store.record(study_id, trial.config, Outcome("wrong", "run", majority.dispute), retried=True)
        return majority


def _lacks_peer_times(study: Study) -> bool:
    return study.best is not None and (study.peer_times is None or study.peer_times.ours.config != study.best.config)


def begin_study(store: Store, setup: Setup, template: Template, spec: TemplateSpec, shape: Shape) -> int:
    """Return the id of a shape's study, creating it if needed.

    It also stores the template's shape-key defaults, FLOPs and bytes, so that export and reports need not load it.
    """
    study_id = store.begin_study(setup, shapes.key_rules(template) | {"source": str(spec)}, shape)
    if template.flops and template.bytes:
        store.record_work(study_id, {"flops": float(template.flops(shape)), "bytes": float(template.bytes(shape))})
    return study_id


def _describe_changes(before: Setup, now: Setup) -> str:
    old, new = dataclasses.asdict(before), dataclasses.asdict(now)
    return ", ".join(f"{name} {old[name]} to {new[name]}" for name in new if old[name] != new[name])


def _warn_of_stale_results(earlier: list[StudySummary], setup: Setup) -> None:
    if outdated := [s for s in earlier if not s.stale and s.setup.device == setup.device and s.setup != setup]:
        log.warning(
            "Changed since the last search: %s. The results for %d stored shape(s) are now stale, and will not be "
            "exported: search each again to update it.",
            _describe_changes(outdated[0].setup, setup),
            len(outdated),
        )
