"""Measures what winners are judged against: the template's peers, and the device's ceilings."""

import dataclasses
import logging
from collections.abc import Sequence

from tuner.measure.bench import Bench
from tuner.search.final import summary
from tuner_db import Race, Store, Study, gist

log = logging.getLogger(__name__)


def measure(store: Store, bench: Bench, studies: Sequence[Study], seed: int) -> None:
    if not bench.setup.interpreted:
        store.record_ceilings(bench.setup, dataclasses.asdict(bench.ceilings()))
    for study in studies:
        if best := study.best:
            ours, theirs, failed = bench.track(study.shape, seed).compare(best.config)
            for peer, reason in failed.items():
                log.warning("%s did not run on %s: %s", peer, study.title, gist(reason))
            timed = sorted(((name, summary({}, times)) for name, times in theirs.items()), key=lambda peer: -peer[1].us)
            # "Peer/variant" names are one peer, which counts at its best.
            fastest = {name.partition("/")[0]: peer for name, peer in timed}
            store.record_race(study.id, Race(summary(best.config, ours), dict(sorted(fastest.items()))))
