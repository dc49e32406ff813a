"""`tuner verify`: checks and times a table's rows again, on this device and with the installed versions."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner import backends, templates
from tuner.backends.base import Device
from tuner.benchmark.consensus import ConsensusTemplate
from tuner.benchmark.early_start import SpareWorkers
from tuner.benchmark.interface import DeviceSession
from tuner.benchmark.local import LocalExecutor, SharedWorkers
from tuner.errors import BadInput
from tuner.results import VerifyResult
from tuner.search import rebenchmark, scheduler, space, vote
from tuner.search.options import Budget, ProgressFactory, SearchOptions, no_progress
from tuner.tables.validate import TIMEOUT_S, NeighborShapeCheck
from tuner.templates import TemplateSpec
from tuner.workloads import shapes
from tuner.workloads.sources import Entry
from tuner_db import Outcome, Rebenchmark, Store, redact_url, summarize_error
from tuner_kernels.runtime import launch_options
from tuner_kernels.runtime.table import alias_of
from tuner_kernels.runtime.table_file import Row, Table, read
from tuner_kernels.template import Config, Shape, Template
from tuner_kernels.version import is_builtin_result

log = logging.getLogger(__name__)

# A table states these even where the template leaves them to Triton.
_ALWAYS_PINNED = {"num_warps", "num_stages", launch_options.GRF_MODE}


@dataclass(frozen=True)
class VerifyOptions:
    """The options of `tuner verify`."""

    db: str
    kernels: Sequence[TemplateSpec] = ()  # users' templates
    slack: float = 0.1  # the slowdown allowed, as a share
    retune: bool = False
    strict: bool = False  # whether a skipped row fails


def verify_table(
    path: Path,
    options: VerifyOptions,
    device: Device,
    progress: ProgressFactory = no_progress,
    spare: SpareWorkers | None = None,
) -> list[VerifyResult]:
    """Return a result for each row of a table. Raise BadInput if no row can be verified here."""
    try:
        table = read(path)
    except (OSError, ValueError) as error:
        raise BadInput(
            f"cannot read {path} ({error.strerror})" if isinstance(error, OSError) else str(error)
        ) from error
    specs: dict[str, TemplateSpec] = {
        name: name for (name, _), setup in table.setups.items() if is_builtin_result(name, setup["template"])
    }
    specs |= {templates.load(spec).name: spec for spec in options.kernels}
    results: list[VerifyResult] = []
    with SharedWorkers(TIMEOUT_S, spare) as workers:
        for name in dict.fromkeys(row.kernel for row in table.rows):
            rows = [row for row in table.rows if row.kernel == name]
            if name in specs:
                results += _verify_kernel(table, rows, specs[name], options, device, workers, progress)
            else:
                reason = f"the template of {name} is unknown: pass --kernel FILE.py:NAME, or --capture"
                results += [_result(row, device.timing, "skipped", reason) for row in rows]
    skipped = sum(result.status == "skipped" for result in results)
    if skipped == len(results):
        raise BadInput(f"no row can be verified: {results[0].reason if results else 'the table is empty'}")
    if options.retune and skipped:
        db = redact_url(options.db)
        log.warning("%d skipped row(s) were not stored: an export has them only if %s did already.", skipped, db)
    _warn_of_unjudged_times(results)
    return [dataclasses.replace(result, strict=options.strict) for result in results]


def _warn_of_unjudged_times(results: list[VerifyResult]) -> None:
    """Warn of rows that are ok only because their time had nothing to be compared with."""
    if not (unjudged := sum(result.status == "ok" and not result.compared_with for result in results)):
        return
    cause = (
        "they ran in the interpreter"
        if results[0].timing == "interpreter"
        else "the table has no time from this device and timer, and the default config is their own or does not run"
    )
    lead = "Some times were not judged" if any(each.compared_with for each in results) else "No times were judged"
    log.warning("%s: %d row(s) were checked only for correctness, since %s.", lead, unjudged, cause)


def _verify_kernel(
    table: Table,
    rows: list[Row],
    spec: TemplateSpec,
    options: VerifyOptions,
    device: Device,
    workers: SharedWorkers,
    progress: ProgressFactory,
) -> list[VerifyResult]:
    template, results, skipped = templates.load(spec), [], []
    timers: Mapping[str, str | None] = {row.device: table.setups[row.kernel, row.device].get("timer") for row in rows}
    if device.timer is None and len(stored := set(timers.values())) == 1:
        device = backends.with_timer(device, stored.pop())
    with workers.session(spec, device) as session:
        model = session.setup.device
        models_here = (model, alias_of(model))
        same_timer = timers.get(model) in (None, session.setup.timer)
        if not same_timer:
            log.warning("The table's times for %s are from another timer, and are not compared.", template.name)
        verifiers = []
        for row in (row for row in rows if row.device in models_here):
            try:
                verifiers.append(RowVerifier(session, template, row))
            except _CannotVerify as error:
                skipped.append(_result(row, device.timing, "skipped", str(error)))
        update = progress(template.name)
        for done, verifier in enumerate(verifiers, 1):
            result = verifier.result(options.slack, same_timer)
            if options.retune and result.status == "ok":
                verifier.store_as_winner(options.db, spec)
            elif result.status == "ok" and _is_unpinned(template, table.setups[result.kernel, result.device]):
                reason = "the kernel's source has changed, so pinning does not use this row"
                result = dataclasses.replace(result, status="regressed", reason=reason)
            results.append(result)
            update(done, len(verifiers), math.inf)
    if options.retune:
        failed = [each.shape for each, result in zip(verifiers, results, strict=True) if result.failed and each.shape]
        if entries := [Entry(spec, template, shape, 1) for shape in failed]:
            # On these workers the search would count the rows' binaries as its own, and stop too early.
            workers.close()
            scheduler.run_search(entries, SearchOptions(retry="all"), LocalExecutor([device]), options.db, progress)
        for verifier in verifiers:
            verifier.store_safe_sizes(options.db, spec)
    return (
        results
        + skipped
        + [
            _result(row, device.timing, "skipped", f"it is for {row.device}, and this is {model}")
            for row in rows
            if row.device not in models_here
        ]
    )


class _CannotVerify(Exception):
    """A row of a captured kernel has no inputs or no reference."""


class RowVerifier:
    """Verifies one row. Its trials start on construction, so that those of all rows compile in parallel."""

    def __init__(self, session: DeviceSession, template: Template, row: Row) -> None:
        self._session, self._template, self._row = session, template, row
        self.shape: Shape | None = None
        self._safe_sizes = None if row.near is None else list(row.near)
        self._error = ""
        try:
            self.shape = shape = _shape_of(template, row)
            search_space = space.build(template, shape, session.info.hardware, {})
            self._config, self._default = self._config_in(search_space), search_space.default
        except BadInput as error:
            self._error = str(error)
            return
        self._configs = [self._config] if self._config == self._default else [self._config, self._default]
        majority = None
        if isinstance(template, ConsensusTemplate):
            majority = vote.run(session, template, shape, search_space, Budget())
        if majority and majority.dispute:
            raise _CannotVerify(majority.dispute)
        if majority and majority.reference is None:
            self._error = f"no config runs ({_describe_failure(majority.trials[0][1])})"
            return
        self._benchmarker = session.benchmarker(shape, 0, majority.reference if majority else None)
        self._trials = [self._benchmarker.submit(config) for config in self._configs]
        serves_others = templates.is_built_in(template) if row.near is None else row.near
        self._neighbors = NeighborShapeCheck(session, template, row.shape, self._config) if serves_others else None

    def result(self, slack: float, same_timer: bool) -> VerifyResult:
        """Wait for the checks, then time the row's config beside the default."""
        row, setup = self._row, self._session.setup
        if error := self._error or self._check():
            return _result(row, setup.timing, "wrong", error)
        default_works = all(trial.result().status == "ok" for trial in self._trials)
        configs = self._configs if default_works else [self._config]
        if isinstance(times := self._benchmarker.time_interleaved(configs), Outcome):
            return _result(row, setup.timing, "wrong", _describe_failure(times))
        if (stressed := self._benchmarker.stress_test(self._config)).status != "ok":
            return _result(row, setup.timing, "wrong", _describe_failure(stressed))
        self._finalists = [rebenchmark.summarize(config, each) for config, each in zip(configs, times, strict=True)]
        us = self._finalists[0].us
        default_us = self._finalists[-1].us if configs[-1] == self._default else None
        slower, compared_with = [], []
        if default_us and len(configs) > 1 and not setup.interpreted:
            compared_with.append("default")
            # With --max-configs, a row may have been slower than the default when it was exported.
            if us > (1 + slack) * default_us / min(row.gain or 1, 1):
                slower.append(f"{us / default_us - 1:.0%} slower than the default")
        if same_timer and row.us and row.device == setup.device and not setup.interpreted:
            compared_with.append("table")
            if us > (1 + slack) * row.us:
                slower.append(f"{us / row.us - 1:.0%} slower than the table says")
        result = _result(row, setup.timing, "regressed" if slower else "ok", " and ".join(slower), us, default_us)
        return dataclasses.replace(result, compared_with=compared_with)

    def store_as_winner(self, db: str, spec: TemplateSpec) -> None:
        """Store a row that passed as its shape's result, so that the next export is a whole table."""
        assert self.shape is not None
        with Store(db, create=True) as store:
            study_id = scheduler.begin_study(store, self._session.setup, self._template, spec, self.shape)
            if store.study(study_id).best is None:
                for config, trial in zip(self._configs, self._trials, strict=True):
                    store.record(study_id, config, trial.result())
                store.add_metadata(study_id, self._config, {"stress_tested": True})
                seen_until = store.study(study_id).trials[-1].finished_at
                store.record_rebenchmark(study_id, Rebenchmark(self._finalists, self._default, seen_until))

    def store_safe_sizes(self, db: str, spec: TemplateSpec) -> None:
        """Store whether the config may serve nearby shapes, since it may well win a new search again."""
        if self.shape and not self._error and self._safe_sizes is not None:
            with Store(db) as store:
                study_id = scheduler.begin_study(store, self._session.setup, self._template, spec, self.shape)
                if store.study(study_id).trial(self._config):
                    store.add_metadata(study_id, self._config, {"near": self._safe_sizes})

    def _check(self) -> str:
        """Wait for the config's trials on its own and nearby shapes, and describe the first failure, if any."""
        own, *_ = [trial.result() for trial in self._trials]
        if own.status != "ok":
            return _describe_failure(own)
        if self._neighbors:
            self._safe_sizes, failure = self._neighbors.result()
            if failure:
                return f"it also serves nearby shapes, and is {failure}"
        return ""

    def _config_in(self, search_space: space.SearchSpace) -> Config:
        knobs = self._row.knobs
        if unknown := knobs.keys() - search_space.default.keys() - _ALWAYS_PINNED:
            raise BadInput(f"the template has no knob {', '.join(sorted(unknown))}")
        config = {name: knobs.get(name, value) for name, value in search_space.default.items()}
        if not search_space.allows(config):
            raise BadInput("the template does not allow its config")
        return config


def _is_unpinned(template: Template, setup: Mapping[str, object]) -> bool:
    """Return whether a captured kernel's rows are of another version. A template's rows serve all the same."""
    return isinstance(template, ConsensusTemplate) and setup["template"] != template.version


def _shape_of(template: Template, row: Row) -> Shape:
    if not isinstance(template, ConsensusTemplate):
        return shapes.complete(template, row.shape | row.sample)
    if found := next((shape for shape in template.shapes if row.shape.items() <= shape.items()), None):
        return found
    raise _CannotVerify("the capture has no launch with its key")


def _describe_failure(outcome: Outcome) -> str:
    return f"{outcome.status}: {summarize_error(outcome.message)}"


def _result(
    row: Row, timing: str, status: str, reason: str, us: float | None = None, default_us: float | None = None
) -> VerifyResult:
    return VerifyResult(row.kernel, row.device, row.shape, status, reason, us, row.us, default_us, timing)
