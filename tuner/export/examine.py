"""The part of an export that needs a device. What it finds goes into the database."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from concurrent.futures import as_completed

from tuner import backends, templates
from tuner.backends.base import Device
from tuner.export import fewer, nearby, picks
from tuner.export.picks import Pick
from tuner.measure.bench import Bench, alone
from tuner.search.loop import Progress
from tuner_db import Store, canonical
from tuner_kernels import Template
from tuner_kernels.registry import TEMPLATES

log = logging.getLogger(__name__)

_TIMEOUT_S = 120
_MOST_CROSSED = 64


def run(db: str, spec: str, device: Device, max_configs: int | None, watch: Callable[[str], Progress]) -> None:
    """`spec` names a template as `search` takes it."""
    if ":" not in spec and spec not in TEMPLATES:
        log.warning("The rows of %s are not checked on other shapes: pass --kernel FILE.py:NAME.", spec)
        return
    template = templates.load(spec)
    with Store(db) as store:
        setups = {study.setup for study in store.studies(template.name) if not study.stale}
        # New times are stored beside the search's, so they must come from its timer. Models may differ in that.
        for timer in sorted({setup.timer for setup in setups if setup.timing == device.timing}):
            with alone(spec, backends.with_timer(device, timer), _TIMEOUT_S) as bench:
                if _check_rows(store, bench, template, max_configs, watch):
                    return
    log.warning("No row of %s was measured with this device and these versions, so none is checked.", spec)


def _check_rows(
    store: Store, bench: Bench, template: Template, max_configs: int | None, watch: Callable[[str], Progress]
) -> bool:
    """Checks the rows that were measured under the bench's setup, and returns whether there are any."""

    def current() -> list[Pick]:
        return picks.winners([study for study in store.studies(template.name) if study.setup == bench.setup], True)

    if not (chosen := current()):
        return False
    if max_configs and len({canonical(pick.trial.device_knobs) for pick in chosen}) > max_configs:
        _cross(store, bench, template, chosen, watch(f"{template.name} winners on each other's shapes"))
        chosen = [pick for cut in fewer.cuts(current(), max_configs) for pick in cut.kept]
    unchecked = [pick for pick in chosen if "near" not in pick.trial.outcome.kernel_metadata]
    checks = [nearby.Check(bench, template, pick.study.key, pick.trial.config) for pick in unchecked]
    progress = watch(f"{template.name} rows on odd shapes")
    for done, (pick, check) in enumerate(zip(unchecked, checks, strict=True), 1):
        near, fault = check.verdict()
        store.add_metadata(pick.study.id, pick.trial.config, {"near": near, "near_fault": fault})
        progress(done, len(checks), math.inf)
    return True


def _cross(store: Store, bench: Bench, template: Template, chosen: list[Pick], progress: Progress) -> None:
    """Tries every shape's finalists on the other shapes."""
    votes: Counter[str] = Counter()
    leaders = {}
    for pick in chosen:
        for finalist in pick.study.rebenchmark.finalists if pick.study.rebenchmark else ():
            if (trial := pick.study.trial(finalist.config)) and trial.outcome.us:
                leaders[name := canonical(trial.device_knobs)] = trial
                votes[name] += len(chosen) if trial is pick.trial else 1
    for done, pick in enumerate(chosen, 1):
        study, track, flying = pick.study, bench.track(pick.study.shape, seed=0), {}
        tried = {canonical(trial.device_knobs) for trial in study.trials}
        for name, _ in votes.most_common(_MOST_CROSSED):
            # Host-side knobs follow the shape, so its own winner's are preferred.
            versions = (pick.trial.config | leaders[name].device_knobs, leaders[name].config)
            legal = [config for config in versions if template.allows(config, study.shape, bench.info.hardware)]
            if legal and name not in tried and not study.trial(legal[0]):
                flying[track.submit(legal[0])] = legal[0]
        for future in as_completed(flying):
            store.record(study.id, flying[future], future.result())
        progress(done, len(chosen), math.inf)
