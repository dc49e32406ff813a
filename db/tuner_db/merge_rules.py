"""For each table, how a merge combines two rows that describe the same thing.

Each rule is commutative, associative and idempotent, so merges can run in any order and be repeated. For that reason
no rule prefers the target's row, and ties are broken by content.
"""

import json
from typing import Any

Row = dict[str, Any]

# The more severe status wins. A timeout is retried under a longer limit, so it must not replace a permanent failure.
_SEVERITY = {"ok": 0, "timeout": 1, "invalid": 2, "crash": 2, "wrong": 3}


def as_json(value: Any) -> str:
    """Returns JSON text for comparing values. Unlike `==`, it sees the order of keys, and NaN equals NaN."""
    return json.dumps(value)


def setup(a: Row, b: Row) -> Row:
    """Keeps the setup that was searched last, with the higher of each measured peak rate."""
    latest = max(a, b, key=lambda row: (row["searched_at"], as_json(row["key_rules"])))
    return latest | {"ceilings": _max_by_key(a["ceilings"], b["ceilings"])}


def study(a: Row, b: Row) -> Row:
    """Keeps the shape with more keys, since one may predate a key, and the newer peer times."""
    peer_times = (row["race"] for row in (a, b) if row["race"])
    return {
        "shape": max(a["shape"], b["shape"], key=lambda shape: (len(shape), as_json(shape))),
        "work": _max_by_key(a["work"], b["work"]),
        "race": max(peer_times, key=lambda times: (times.get("finished_at", 0), as_json(times)), default=None),
    }


def trial(a: Row, b: Row) -> Row:
    """Keeps the trial with the more severe status, or else the newer one, and combines their neighbor checks."""
    kept = max(a, b, key=_trial_rank)
    if as_json(a["facts"]) == as_json(b["facts"]):
        return kept
    metadata = _run_metadata(kept)
    # Two copies of the same run, which have each had different metadata added since.
    if _trial_rank(a) == _trial_rank(b) and as_json(_run_metadata(a)) != as_json(_run_metadata(b)):
        metadata = dict(sorted([*_run_metadata(a).items(), *_run_metadata(b).items()], key=as_json))
    return kept | {"facts": metadata | _neighbor_checks(a["facts"], b["facts"])}


def rebenchmark(a: Row, b: Row) -> Row:
    """Keeps the re-benchmark that considered the newer trials."""
    return max(a, b, key=lambda row: (row["seen_until"], row["reach"] is not None, as_json(row)))


def screened(a: Row, b: Row) -> Row:
    """Keeps the screening result that has an error, if either has."""
    return max(a, b, key=lambda row: (bool(row["error"]), as_json(row)))


def workload(a: Row, b: Row) -> Row:
    """Keeps the call counts that were searched last."""
    return max(a, b, key=lambda row: (row["searched_at"], as_json(row["calls"])))


def _trial_rank(row: Row) -> tuple[Any, ...]:
    limit_s = (row["timeout_s"] or 0) if row["status"] == "timeout" else 0
    return _SEVERITY[row["status"]], limit_s, row["finished_at"], as_json(row | {"facts": None})


def _run_metadata(row: Row) -> Row:
    return {name: value for name, value in row["facts"].items() if name not in ("near", "near_fault")}


def _neighbor_checks(a: Row, b: Row) -> Row:
    """Combines two checks of a config on nearby shapes. The stricter one holds, whichever trial is kept."""
    merged: Row = {}
    if nears := [metadata["near"] for metadata in (a, b) if metadata.get("near") is not None]:
        merged["near"] = nears[0] if nears[0] == nears[-1] else sorted(set(nears[0]) & set(nears[-1]))
    if faults := [metadata["near_fault"] for metadata in (a, b) if metadata.get("near_fault") is not None]:
        merged["near_fault"] = max(faults)
    return merged


def _max_by_key(a: Row | None, b: Row | None) -> Row | None:
    if a is None or b is None or as_json(a) == as_json(b):
        return b if a is None else a
    return {name: max(each[name] for each in (a, b) if name in each) for name in sorted(a | b)}
