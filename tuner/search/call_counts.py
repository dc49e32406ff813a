"""Stores how often a program, a model or a file calls each searched shape, so that reports can weigh the shapes."""

from collections import defaultdict
from collections.abc import Sequence

from tuner.benchmark.consensus import ConsensusTemplate
from tuner.workloads.sources import Entry, WorkloadName
from tuner_db import ShapeCalls, Store, Workload
from tuner_kernels import Hardware


def record(store: Store, entries: Sequence[Entry], device: str, hardware: Hardware) -> None:
    """Store the workloads that the entries came from, for one model of device."""
    calls: dict[WorkloadName, list[ShapeCalls]] = defaultdict(list)
    for entry in entries:
        template, own, version = entry.template, [], ""
        if isinstance(template, ConsensusTemplate):
            own, version = template.own_configs(entry.shape, hardware), template.version
        for workload, count in entry.workloads.items():
            calls[workload].append(ShapeCalls(template.name, entry.shape, count, own, version))
    for (kind, name), found in calls.items():
        # A file with no counts is only a list of shapes.
        if kind != "file" or any(each.count > 1 for each in found):
            store.record_workload(Workload(kind, name, device, found))
