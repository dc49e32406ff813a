"""`tuner bench`: tunes a suite's shapes, then times each winner beside its peers."""

import statistics
import tempfile
from collections import defaultdict
from typing import Any

from tuner.backends.base import Device
from tuner.benchmark.local import LocalExecutor
from tuner.errors import BadInput, TunerError, unknown_name
from tuner.search.options import ProgressFactory, SearchOptions
from tuner.search.scheduler import run_search
from tuner.workloads import mixed_suite
from tuner.workloads.sources import Sources, gather
from tuner.workloads.suites import random_suites, suites
from tuner_db import Study, format_kv


def run(
    name: str,
    device: Device,
    progress: ProgressFactory,
    db: str,
    effort: str | None = None,
    trials: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Run a suite, and return what `tuner bench --json` prints."""
    mixed = {"mixed": (f"{mixed_suite.__file__}:TEMPLATE", mixed_suite.SHAPES)}
    if name not in (known := suites() | random_suites(seed) | mixed):
        raise unknown_name("suite", name, known)
    if device.timing != "device":
        raise BadInput("a benchmark needs a GPU, since interpreter times say nothing about one: see `tuner devices`")
    entries, options = gather(Sources(*known[name])), SearchOptions(effort=effort, trials=trials, peers=True)
    with tempfile.TemporaryDirectory() as scratch:
        # Its times depend on the tables in use, and it has no config to export, so it is not stored.
        db = f"{scratch}/tuner.db" if name in mixed else db
        studies = [result.study for result in run_search(entries, options, LocalExecutor([device]), db, progress)]
    if failed := [study for study in studies if study.best is None]:
        raise TunerError(f"no correct config for {failed[0].title}: see `tuner best`")
    rows = list(map(_row, studies))
    setup = studies[0].setup
    versions = {"triton": setup.triton, "driver": setup.driver}
    head = {"suite": name, "device": setup.device, "versions": versions, "ceilings": studies[0].limits}
    return head | {"results": rows, **_geomeans(rows)}


def _row(study: Study) -> dict[str, Any]:
    assert study.work and study.limits and study.peer_times
    us = study.peer_times.ours.us
    rates, ceilings = study.rates(us), study.limits
    shares = {"compute": rates["tflops"] / ceilings["tflops"], "memory": rates["gb_per_s"] / ceilings["gb_per_s"]}
    bound = max(shares, key=lambda limit: shares[limit])
    return {
        "kernel": study.setup.kernel,
        "shape": study.key,
        "label": format_kv(study.short_shape),
        "config": study.peer_times.ours.config,
        "us": us,
        **rates,
        "bound": bound,
        "share_of_ceiling": shares[bound],
        "peers": {name: {"us": peer.us, "ratio": peer.us / us} for name, peer in study.peer_times.peers.items()},
    }


def _geomeans(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the mean ratio to each peer. Those that did not run on every shape are listed apart."""
    ratios = defaultdict(list)
    for each in rows:
        for name, peer in each["peers"].items():
            ratios[name].append(peer["ratio"])
    means = {name: {"ratio": statistics.geometric_mean(each), "shapes": len(each)} for name, each in ratios.items()}
    return {
        "geomean": {name: mean["ratio"] for name, mean in means.items() if mean["shapes"] == len(rows)},
        "partial_geomean": {name: mean for name, mean in means.items() if mean["shapes"] < len(rows)},
    }
