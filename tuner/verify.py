"""A whole `tuner verify`: checks and times a table's rows again, on this device with today's versions."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner import backends, templates
from tuner.backends.base import Device
from tuner.errors import BadInput
from tuner.export import nearby
from tuner.measure.bench import Bench, alone
from tuner.search import crew, final, job, space
from tuner.search.loop import Progress
from tuner.workloads import shapes
from tuner_db import Outcome, Rebenchmark, Store, format_kv, redact_url, summarize_error
from tuner_kernels import Template
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.runtime import table as tables
from tuner_kernels.runtime.table import Row
from tuner_kernels.template import Config, Shape

log = logging.getLogger(__name__)

_TIMEOUT_S = 120
# A table spells these out even where the template leaves them to Triton.
_OPTIONS = {"num_warps", "num_stages", "grf_mode"}


@dataclass(frozen=True)
class Request:
    table: Path
    db: str
    kernels: Sequence[str] = ()
    slack: float = 0.1
    retune: bool = False


@dataclass(frozen=True)
class Verdict:
    row: Row
    status: str  # "ok", "wrong", "regressed" or "skipped"
    reason: str = ""
    us: float | None = None
    default_us: float | None = None

    @property
    def failed(self) -> bool:
        return self.status in ("wrong", "regressed")


def run(request: Request, device: Device, watch: Callable[[str], Progress]) -> list[Verdict]:
    try:
        table = tables.read(request.table)
    except (OSError, ValueError) as error:
        raise BadInput(
            f"cannot read {request.table} ({error.strerror})" if isinstance(error, OSError) else str(error)
        ) from error
    specs = {name: name for name in TEMPLATES} | {templates.load(spec).name: spec for spec in request.kernels}
    verdicts: list[Verdict] = []
    for name in dict.fromkeys(row.kernel for row in table.rows):
        own = [row for row in table.rows if row.kernel == name]
        if name in specs:
            timers = {row.device: table.setups[name, row.device].get("timer") for row in own}
            verdicts += _kernel(request, specs[name], own, timers, device, watch)
        else:
            verdicts += [Verdict(row, "skipped", "its template is unknown: pass --kernel FILE.py:NAME") for row in own]
    if all(verdict.status == "skipped" for verdict in verdicts):
        raise BadInput(f"no row can be verified: {verdicts[0].reason if verdicts else 'the table is empty'}")
    if request.retune and (skipped := sum(verdict.status == "skipped" for verdict in verdicts)):
        log.warning(
            "%d skipped row(s) were not stored: an export has them only if %s did already.",
            skipped,
            redact_url(request.db),
        )
    return verdicts


def _kernel(
    request: Request,
    spec: str,
    rows: list[Row],
    timers: Mapping[str, str | None],
    device: Device,
    watch: Callable[[str], Progress],
) -> list[Verdict]:
    """Verifies one kernel's rows. `timers` gives the timer that each device model's rows were measured with."""
    template, verdicts = templates.load(spec), []
    if device.timer is None and len(stored := set(timers.values())) == 1:
        device = backends.with_timer(device, stored.pop())
    with alone(spec, device, _TIMEOUT_S) as bench:
        model = bench.setup.device
        here = (model, tables.alias_of(model))
        same_timer = timers.get(model) in (None, bench.setup.timer)
        if not same_timer:
            log.warning("The table's times for %s are from another timer, and are not compared.", template.name)
        judges = [_Judge(bench, template, row) for row in rows if row.device in here]
        progress = watch(template.name)
        for done, judge in enumerate(judges, 1):
            verdicts.append(verdict := judge.verdict(request.slack, same_timer))
            if request.retune and verdict.status == "ok":
                judge.store_in(request.db, spec)
            progress(done, len(judges), math.inf)
    if request.retune and (failed := [j.shape for j, v in zip(judges, verdicts, strict=True) if v.failed and j.shape]):
        job.run(job.Request(spec, list(map(format_kv, failed)), request.db, retry="all"), device, watch)
    for judge in judges if request.retune else ():
        judge.store_near(request.db, spec)
    elsewhere = (row for row in rows if row.device not in here)
    return verdicts + [Verdict(row, "skipped", f"it is for {row.device}, and this is {model}") for row in elsewhere]


class _Judge:
    """One row. Its compiles start at once, so that all rows' run side by side."""

    def __init__(self, bench: Bench, template: Template, row: Row) -> None:
        self._bench, self._template, self._row = bench, template, row
        self.shape: Shape | None = None
        self._near = None if row.near is None else list(row.near)
        try:
            self.shape = shape = shapes.complete(template, row.shape | row.sample)
            configs = space.build(template, shape, bench.info.hardware, {})
            self._configs = [self._config(configs), configs.default]
        except BadInput as error:
            self._fault = str(error)
            return
        self._fault, self._track = "", bench.track(shape, seed=0)
        if self._configs[0] == configs.default:
            self._configs.pop()
        self._default, self._trials = configs.default, list(map(self._track.submit, self._configs))
        lent = template.name in TEMPLATES if row.near is None else row.near
        self._nearby = nearby.Check(bench, template, row.shape, self._configs[0]) if lent else None

    def verdict(self, slack: float, same_timer: bool) -> Verdict:
        row = self._row
        if self._fault:
            return Verdict(row, "wrong", self._fault)
        own, *others = (trial.result() for trial in self._trials)
        if own.status != "ok":
            return Verdict(row, "wrong", f"{own.status}: {summarize_error(own.message)}")
        self._near, fault = self._nearby.verdict() if self._nearby else (self._near, "")
        if fault:
            return Verdict(row, "wrong", f"it is lent to other shapes, and is {fault}")
        racing = self._configs if all(other.status == "ok" for other in others) else self._configs[:1]
        if isinstance(times := self._track.race(racing), Outcome):
            return Verdict(row, "wrong", f"{times.status}: {summarize_error(times.message)}")
        self._finalists = [final.summary(config, each) for config, each in zip(racing, times, strict=True)]
        us = self._finalists[0].us
        default_us = self._finalists[-1].us if racing[-1] == self._default else None
        slower = []
        # A row may have been exported slower than the default, to share a config.
        if default_us and us > (1 + slack) * default_us / min(row.gain or 1, 1):
            slower.append(f"{us / default_us - 1:.0%} slower than the default")
        if same_timer and row.us and row.device == self._bench.setup.device and us > (1 + slack) * row.us:
            slower.append(f"{us / row.us - 1:.0%} slower than the table says")
        reason = "" if self._bench.setup.interpreted else " and ".join(slower)
        return Verdict(row, "regressed" if reason else "ok", reason, us, default_us)

    def store_in(self, db: str, source: str) -> None:
        """A row that holds is stored as its shape's result, so that the next export is a whole table."""
        assert self.shape is not None
        with Store(db, create=True) as store:
            study_id = crew.begin_study(store, self._bench.setup, self._template, source, self.shape)
            if store.study(study_id).best is None:
                for config, trial in zip(self._configs, self._trials, strict=True):
                    store.record(study_id, config, trial.result())
                seen_until = store.study(study_id).trials[-1].finished_at
                store.record_rebenchmark(study_id, Rebenchmark(self._finalists, self._default, seen_until))

    def store_near(self, db: str, source: str) -> None:
        """Whether the config may be lent must outlive the table, since it may well win again."""
        if self.shape and not self._fault and self._near is not None:
            with Store(db) as store:
                study_id = crew.begin_study(store, self._bench.setup, self._template, source, self.shape)
                if store.study(study_id).trial(self._configs[0]):
                    store.add_metadata(study_id, self._configs[0], {"near": self._near})

    def _config(self, configs: space.SearchSpace) -> Config:
        knobs = self._row.knobs
        if strange := knobs.keys() - configs.default.keys() - _OPTIONS:
            raise BadInput(f"the template has no knob {', '.join(sorted(strange))}")
        config = {name: knobs.get(name, value) for name, value in configs.default.items()}
        if not configs.allows(config):
            raise BadInput("the template does not allow its config")
        return config
