"""What tuning bought on each shape, and how far that is from the device's limit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tuner_db import Finalist, Study, format_kv


def row(study: Study) -> dict[str, Any]:
    best, default = study.best, study.default
    return {
        "kernel": study.setup.kernel,
        "shape": format_kv(study.short_shape),
        "device": study.setup.device,
        "versions": f"Triton {study.setup.triton}, driver {study.setup.driver}, template {study.setup.template}",
        "marks": study.marks,
        "best": timed(best),
        "default": timed(default),
        "gain": ratio(default, best) if best and default else None,
        "peers": _peers(study),
        "rates": _rates(study),
        "config": format_kv(best.config) if best else "",
        "counts": study.counts,
    }


def with_ceilings(studies: Sequence[Study]) -> list[Study]:
    """Ceilings are stored with the kernel whose search measured them, but hold for every kernel on that device."""

    def card(study: Study) -> tuple[str, str]:
        return study.setup.device, study.setup.variant

    known = {card(study): study.ceilings for study in sorted(studies, key=lambda s: not s.stale) if study.ceilings}
    return [replace(study, ceilings=study.ceilings or known.get(card(study))) for study in studies]


def timed(finalist: Finalist | None) -> list[float] | None:
    return [finalist.us, finalist.low_us, finalist.high_us] if finalist else None


def ratio(theirs: Finalist, ours: Finalist) -> dict[str, Any]:
    """Their time over ours, with the widest interval that the two allow. It is `real` if that leaves out 1."""
    low, high = (1.0, 1.0) if theirs is ours else (theirs.low_us / ours.high_us, theirs.high_us / ours.low_us)
    return {"value": theirs.us / ours.us, "low": low, "high": high, "real": not low <= 1 <= high}


def _peers(study: Study) -> list[dict[str, Any]]:
    """Fastest first. A race that an earlier winner ran says nothing of today's."""
    race, best = study.peer_times, study.best
    if not (race and best and race.ours.config == best.config):
        return []
    # A copy is a floor and computes nothing, so it never stands in for the fastest peer where there is another.
    ranked = sorted(race.peers.items(), key=lambda peer: (peer[0] == "copy", peer[1].us))
    return [
        {"name": name, "time": timed(peer), "ours": timed(race.ours), "ratio": ratio(peer, race.ours)}
        for name, peer in ranked
    ]


def _rates(study: Study) -> dict[str, Any] | None:
    if not (study.best and study.work and min(study.work.values()) > 0):
        return None
    flops, moved, rates = study.work["flops"], study.work["bytes"], study.rates(study.best.us)
    share = max(rates[name] / limits[name] for name in rates) if (limits := study.limits) else None
    roof = {"ceilings": limits, "ceilings_8bit": study.has_8bit_ceiling}
    return rates | roof | {"flops": flops, "intensity": flops / moved, "share": share}
