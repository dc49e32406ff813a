"""A whole `tuner bench`: tunes a suite's shapes, then times each winner beside its peers."""

import dataclasses
import logging
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tuner import results
from tuner.devices.base import Device
from tuner.errors import BadInput, TunerError, unknown
from tuner.measure.ceilings import Ceilings
from tuner.search import job, loop
from tuner_db import Study, spelled
from tuner_kernels import Template
from tuner_kernels.suites import suites

log = logging.getLogger(__name__)


def run(name: str, device: Device, watch: Callable[[str], loop.Progress], **options: Any) -> dict[str, Any]:
    """`options` are those of a search."""
    if name not in (known := suites()):
        raise unknown("suite", name, known)
    if device.timing != "device":
        raise BadInput("a benchmark needs a GPU, since interpreter times say nothing about one: see `tuner devices`")
    request = job.Request(*known[name], **options)
    with job.started(request, device) as running:
        studies = [result.study for result in running.search(watch)]
        ceilings = running.bench.ceilings()
        rows = []
        for study in studies:
            if study.best is None:
                raise TunerError(f"no correct config for {study.title}: see `tuner best`")
            ours, peers, failed = running.bench.track(study.shape, request.seed).compare(study.best.config)
            for peer, reason in failed.items():
                log.warning("%s did not run on %s: %s", peer, study.title, results.gist(reason))
            rows.append(row(running.template, study, ours, peers, ceilings))
    setup = studies[0].setup
    versions = {"triton": setup.triton, "driver": setup.driver}
    head = {"suite": name, "device": setup.device, "versions": versions, "ceilings": dataclasses.asdict(ceilings)}
    return head | {"results": rows, "geomean": geomeans(rows)}


def row(template: Template, study: Study, us: float, peers: dict[str, float], ceilings: Ceilings) -> dict[str, Any]:
    assert template.flops and template.bytes and study.best
    tflops, gb_per_s = template.flops(study.shape) / us / 1e6, template.bytes(study.shape) / us / 1e3
    shares = {"compute": tflops / ceilings.tflops, "memory": gb_per_s / ceilings.gb_per_s}
    bound = max(shares, key=lambda limit: shares[limit])
    # "Peer/variant" names are one peer, which counts at its best.
    fastest = {name.partition("/")[0]: time for name, time in sorted(peers.items(), key=lambda peer: -peer[1])}
    return {
        "kernel": template.name,
        "shape": study.key,
        "label": spelled(study.short_shape),
        "config": study.best.config,
        "us": us,
        "tflops": tflops,
        "gb_per_s": gb_per_s,
        "bound": bound,
        "share_of_ceiling": shares[bound],
        "peers": {name: {"us": time, "ratio": time / us} for name, time in sorted(fastest.items())},
    }


def geomeans(rows: list[dict[str, Any]]) -> dict[str, float]:
    """Only of peers that ran on every shape."""
    ratios = defaultdict(list)
    for each in rows:
        for name, peer in each["peers"].items():
            ratios[name].append(peer["ratio"])
    return {name: statistics.geometric_mean(values) for name, values in ratios.items() if len(values) == len(rows)}
