"""The part of an export that needs a device: checks each row on shapes near its own, and stores what it finds.

At run time a row also serves nearby shapes that have none, so its config must be correct there too. A row whose config
has not had a winner's stress test gets that here.
"""

import heapq
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, as_completed

from tuner import backends, templates
from tuner.backends.base import Device
from tuner.benchmark.interface import DeviceSession
from tuner.benchmark.local import SharedWorkers
from tuner.errors import BadInput
from tuner.search import rebenchmark, space
from tuner.search.options import Budget, Progress, ProgressFactory, no_progress
from tuner.search.plan import check_fits, check_interpretable
from tuner.tables import select
from tuner.tables.select import Selection
from tuner.templates import TemplateSpec
from tuner.workloads import shapes
from tuner_db import Outcome, Store, canonical, format_kv, summarize_error
from tuner_kernels.runtime.row_index import MAX_FACTOR
from tuner_kernels.template import Config, Shape, Template
from tuner_kernels.version import is_builtin_result

log = logging.getLogger(__name__)

TIMEOUT_S = 120
_MAX_CROSS_TIMED = 64
# A size that moves by this much stays aligned for descriptors, and still ends in a partial tile.
_ALIGNED_STEP = 16


def validate_rows(
    db: str,
    spec: TemplateSpec,
    device: Device,
    workers: SharedWorkers,
    max_configs: int | None,
    progress: ProgressFactory = no_progress,
) -> None:
    """Check the rows of one kernel that were measured on this device."""
    # A bare name can be loaded only if it is a built-in's, and the stored versions say whether it is.
    given = None if isinstance(spec, str) and ":" not in spec else templates.load(spec)
    with Store(db) as store:
        studies = store.summaries(given.name if given else str(spec), counted=False)
        setups = {study.setup for study in studies if not study.stale}
        if not (given or any(is_builtin_result(setup.kernel, setup.template) for setup in setups)):
            log.warning("The rows of %s are not checked on nearby shapes: pass --kernel FILE.py:NAME.", spec)
            return
        template = given or templates.load(spec)
        # New times are stored beside the search's, so they must come from its timer. Models may differ in that.
        for timer in sorted({setup.timer for setup in setups if setup.timing == device.timing}):
            with workers.session(spec, backends.with_timer(device, timer)) as session:
                if _validate_with(store, session, template, max_configs, progress):
                    return
    log.warning("No row of %s was measured with this device and these versions, so none is checked.", spec)


class NeighborShapeCheck:
    """Checks one config on awkward shapes around its own: odd sizes, about a quarter, and nearly four times.

    Its trials start on construction, so that those of many rows compile in parallel.
    """

    def __init__(self, session: DeviceSession, template: Template, key: Shape, config: Config) -> None:
        self._session, self._template, self._key, self._config = session, template, key, config
        # The ops ask a built-in template what is legal. Nothing asks a user's, so its config must work everywhere.
        self._built_in = templates.is_built_in(template)
        each_larger = [self._resized([name], _largest_sizes) for name in template.sizes]
        # A limit on a product of sizes shows only when they grow together. For a built-in, `legal` covers that.
        all_larger = None if self._built_in else self._resized(template.sizes, _largest_sizes)
        self._sizes = [
            name for name in template.sizes if self._built_in or (all_larger and all_larger[name] != key[name])
        ]
        odd = self._resized(self._sizes, lambda size: (size + 1, size + _ALIGNED_STEP))
        smaller = self._resized(self._sizes, lambda size: (size // MAX_FACTOR + step for step in (1, _ALIGNED_STEP, 0)))
        distinct = {canonical(shape): shape for shape in (odd, smaller, *each_larger, all_larger) if shape}
        self._trials = [(shape, self._start(shape)) for shape in distinct.values()]

    def result(self) -> tuple[list[str], str]:
        """Wait for the trials. Return the sizes along which the config is safe, or none and the first failure."""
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
        if not self._template.allows(self._config, shape, self._session.info.hardware):
            refused: Future[Outcome] = Future()
            refused.set_result(Outcome("invalid", "compile", "the template does not allow it there"))
            return refused
        # Only correctness matters here, so skip the repeat timings.
        return self._session.benchmarker(shape, seed=0).submit(self._config, best_us=0.0)

    def _resized(self, names: Sequence[str], sizes: Callable[[int], Iterable[int]]) -> Shape | None:
        """Return the shape with each named key at the first of its new `sizes` that is usable, or None if none is."""
        key, resized = self._key, None
        for name in names:
            for size in sizes(key[name]):
                if size != key[name] and (shape := self._usable_shape(key | {name: size})):
                    key, resized = key | {name: size}, shape
                    break
        return resized

    def _usable_shape(self, key: Shape) -> Shape | None:
        template, info = self._template, self._session.info
        try:
            shape = shapes.complete(template, key)
            check_fits(template, shape, info.hardware.name, info.memory_bytes // 4)
            if self._session.setup.interpreted:
                check_interpretable(template, shape)
        except BadInput:
            return None
        return shape if not self._built_in or template.allows(self._config, shape, info.hardware) else None


def _largest_sizes(size: int) -> Iterable[int]:
    return (MAX_FACTOR * size - step for step in (1, _ALIGNED_STEP, 0))


def _validate_with(
    store: Store, session: DeviceSession, template: Template, max_configs: int | None, progress: ProgressFactory
) -> bool:
    """Check the rows that were measured under the session's setup, and return whether there are any."""

    def winners() -> list[Selection]:
        studies = [study for study in store.summaries(template.name, counted=False) if study.setup == session.setup]
        return select.winners(studies, allow_interpreter=True)

    if not (selected := winners()):
        return False
    if max_configs and len({canonical(row.trial.device_knobs) for row in selected}) > max_configs:
        _cross_time(store, session, template, selected, progress(f"{template.name} winners on each other's shapes"))
    while True:
        selected = winners()
        if max_configs:
            selected = [row for each in select.limit_configs(store, selected, max_configs) for row in each.kept]
        if not (untested := [row for row in selected if not row.trial.stress_tested]):
            break
        _stress_test(store, session, template, untested, progress(f"{template.name} rows on many launches"))
    unchecked = [row for row in selected if "near" not in row.trial.outcome.kernel_metadata]
    checks = [NeighborShapeCheck(session, template, row.study.key, row.trial.config) for row in unchecked]
    update = progress(f"{template.name} rows on nearby shapes")
    for done, (row, check) in enumerate(zip(unchecked, checks, strict=True), 1):
        safe_sizes, failure = check.result()
        store.add_metadata(row.study.id, row.trial.config, {"near": safe_sizes, "near_fault": failure})
        update(done, len(checks), math.inf)
    return True


def _stress_test(
    store: Store, session: DeviceSession, template: Template, rows: list[Selection], progress: Progress
) -> None:
    """Stress-test the rows' configs, and store the outcomes. A shape whose winner fails gets a new one."""
    benchmarkers = [session.benchmarker(row.study.shape, seed=0) for row in rows]
    # Running a trial first lets the configs compile in parallel.
    trials = [each.submit(row.trial.config, best_us=0.0) for each, row in zip(benchmarkers, rows, strict=True)]
    for done, (row, benchmarker, trial) in enumerate(zip(rows, benchmarkers, trials, strict=True), 1):
        study, config = row.study, row.trial.config
        if (outcome := trial.result()).status == "ok":
            outcome = rebenchmark.stress_test(store, study.id, benchmarker, config)
        else:
            store.record(study.id, config, outcome)
        if outcome.status != "ok":
            log.warning("%s is %s on %s: %s", format_kv(config), outcome.status, study.title, outcome.message)
            if study.best and study.best.config == config:
                configs = space.build(template, study.shape, session.info.hardware, {})
                rebenchmark.choose_winner(store, store.study(study.id), configs, benchmarker, Budget(), row.us)
        progress(done, len(rows), math.inf)


def _cross_time(
    store: Store, session: DeviceSession, template: Template, selected: list[Selection], progress: Progress
) -> None:
    """Time every shape's finalists on the other shapes, so that `--max-configs` can choose among them."""
    votes: Counter[str] = Counter()
    finalists = {}
    for row in selected:
        for finalist in row.study.rebenchmark.finalists if row.study.rebenchmark else ():
            if (trial := row.study.trial(finalist.config)) and trial.outcome.us:
                finalists[key := canonical(trial.device_knobs)] = trial
                votes[key] += len(selected) if trial is row.trial else 1
    for done, row in enumerate(selected, 1):
        study, benchmarker, pending = store.study(row.study.id), session.benchmarker(row.study.shape, seed=0), {}
        tried = {canonical(trial.device_knobs) for trial in study.trials}
        for key in heapq.nlargest(_MAX_CROSS_TIMED, votes, key=votes.__getitem__):
            # Host-side knobs depend on the shape, so those of its own winner are preferred.
            variants = (row.trial.config | finalists[key].device_knobs, finalists[key].config)
            legal = [config for config in variants if template.allows(config, study.shape, session.info.hardware)]
            if legal and key not in tried and not study.trial(legal[0]):
                pending[benchmarker.submit(legal[0])] = legal[0]
        for future in as_completed(pending):
            store.record(study.id, pending[future], future.result())
        progress(done, len(selected), math.inf)
