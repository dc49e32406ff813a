"""Each shape's summary: its speedup over the default and the baselines, and its share of the device's peak."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tuner_db import Finalist, StudySummary, format_kv


def row(study: StudySummary) -> dict[str, Any]:
    """Returns a study's row of the summary, as JSON data."""
    best, default = study.best, study.default
    return {
        "kernel": study.setup.kernel,
        "shape": format_kv(study.short_shape),
        "device": study.setup.device,
        "versions": f"Triton {study.setup.triton}, driver {study.setup.driver}, template {study.setup.template}",
        "marks": study.marks,
        "best": time_interval(best),
        "default": time_interval(default),
        "gain": ratio(default, best) if best and default else None,
        "peers": peers(study),
        "rates": _rates(study),
        "config": format_kv(best.config) if best else "",
        "counts": study.counts,
    }


def with_ceilings(studies: Sequence[StudySummary]) -> list[StudySummary]:
    """Gives each study the highest peak rates that were measured on its device.

    Every kernel's search measures the peaks, and they differ by several percent. A rate from a stale setup is used only
    if no current setup has measured that rate.
    """
    measured: dict[tuple[str, str], dict[str, tuple[bool, float]]] = defaultdict(dict)
    for study in studies:
        known = measured[study.setup.device, study.setup.variant]
        for name, rate in (study.ceilings or {}).items():
            if rate:
                known[name] = max(known.get(name, (False, 0.0)), (not study.stale, rate))
    peaks = {device: {name: rate for name, (_, rate) in known.items()} for device, known in measured.items()}
    return [replace(study, ceilings=peaks[study.setup.device, study.setup.variant] or None) for study in studies]


def time_interval(finalist: Finalist | None) -> list[float] | None:
    """Returns `[median, low, high]` in microseconds, or None if there is no time."""
    return [finalist.us, finalist.low_us, finalist.high_us] if finalist else None


def ratio(theirs: Finalist, ours: Finalist) -> dict[str, Any]:
    """Returns their time divided by ours, with a conservative interval. It is `significant` if that excludes 1."""
    low, high = (1.0, 1.0) if theirs is ours else (theirs.low_us / ours.high_us, theirs.high_us / ours.low_us)
    return {"value": theirs.us / ours.us, "low": low, "high": high, "significant": not low <= 1 <= high}


def peers(study: StudySummary) -> list[dict[str, Any]]:
    """Returns the peers' times, if they were measured beside the current winner. The fastest baseline is first."""
    measured, best = study.peer_times, study.best
    if not (measured and best and measured.ours.config == best.config):
        return []
    ranked = sorted(measured.peers.items(), key=lambda peer: (not is_baseline(peer[0]), peer[1].us))
    return [
        {
            "name": name,
            "is_baseline": is_baseline(name),
            "time": time_interval(peer),
            "ours": time_interval(measured.ours),
            "ratio": ratio(peer, measured.ours),
        }
        for name, peer in ranked
    ]


def fastest_baseline(study: StudySummary) -> dict[str, Any] | None:
    """Returns the entry of `peers` for the fastest baseline, or None if no peer is a baseline."""
    return next((each for each in peers(study) if each["is_baseline"]), None)


def is_baseline(peer: str) -> bool:
    """Returns whether a peer is another library's kernel for the same work."""
    # "copy" computes nothing and is only a lower bound. A name such as "tuner, bf16 cache" is one of our own kernels.
    return peer != "copy" and not peer.startswith("tuner,")


def _rates(study: StudySummary) -> dict[str, Any] | None:
    """Returns the winner's throughput, its arithmetic intensity, and its `share` of the compute or memory peak."""
    if not (study.best and study.work and min(study.work.values()) > 0):
        return None
    flops, bytes_moved, rates = study.work["flops"], study.work["bytes"], study.rates(study.best.us)
    share = max(rates[name] / limits[name] for name in rates) if (limits := study.limits) else None
    peaks = {"ceilings": limits, "peak": study.peak_dtype}
    return rates | peaks | {"flops": flops, "intensity": flops / bytes_moved, "share": share}
