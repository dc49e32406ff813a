"""Times a winner beside the template's peers."""

import logging

from tuner.fleet.base import Track
from tuner.search.final import summary
from tuner_db import PeerTimes, Store, Study, summarize_error

log = logging.getLogger(__name__)


def race(store: Store, track: Track, study: Study) -> None:
    if best := study.best:
        ours, theirs, failed = track.compare(best.config)
        for peer, reason in failed.items():
            log.warning("%s did not run on %s: %s", peer, study.title, summarize_error(reason))
        timed = sorted(((name, summary({}, times)) for name, times in theirs.items()), key=lambda peer: -peer[1].us)
        # "Peer/variant" names are one peer, which counts at its best.
        fastest = {name.partition("/")[0]: peer for name, peer in timed}
        store.record_peer_times(study.id, PeerTimes(summary(best.config, ours), dict(sorted(fastest.items()))))
