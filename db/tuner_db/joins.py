"""Makes one row of two that describe the same thing.

Each rule is commutative, associative and idempotent, so neither the order of merges nor a repeat matters. That is why
none asks which row is the target's, and why ties are broken by content.
"""

import json
from typing import Any

Row = dict[str, Any]

# A timeout is tried again under a longer limit, so it must not take the place of a failure that is final.
_GRAVITY = {"ok": 0, "timeout": 1, "invalid": 2, "crash": 2, "wrong": 3}


def text(value: Any) -> str:
    """Unlike ==, it tells apart orders of keys, and takes NaN for itself."""
    return json.dumps(value)


def setup(a: Row, b: Row) -> Row:
    latest = max(a, b, key=lambda row: (row["searched_at"], text(row["key_rules"])))
    return latest | {"ceilings": _greatest(a["ceilings"], b["ceilings"])}


def study(a: Row, b: Row) -> Row:
    races = (row["race"] for row in (a, b) if row["race"])
    return {
        # One may be from before a key was added.
        "shape": max(a["shape"], b["shape"], key=lambda shape: (len(shape), text(shape))),
        "work": _greatest(a["work"], b["work"]),
        "race": max(races, key=lambda race: (race.get("finished_at", 0), text(race)), default=None),
    }


def trial(a: Row, b: Row) -> Row:
    kept = max(a, b, key=_rank)
    if text(a["facts"]) == text(b["facts"]):
        return kept
    facts = _of_the_run(kept)
    # Two copies of one run, to which different facts have been added since.
    if _rank(a) == _rank(b) and text(_of_the_run(a)) != text(_of_the_run(b)):
        facts = dict(sorted([*_of_the_run(a).items(), *_of_the_run(b).items()], key=text))
    return kept | {"facts": facts | _lending(a["facts"], b["facts"])}


def final(a: Row, b: Row) -> Row:
    return max(a, b, key=lambda row: (row["seen_until"], row["reach"] is not None, text(row)))


def compile_fact(a: Row, b: Row) -> Row:
    return max(a, b, key=lambda row: (bool(row["error"]), text(row)))


def _rank(row: Row) -> tuple[Any, ...]:
    limit_s = (row["timeout_s"] or 0) if row["status"] == "timeout" else 0
    return _GRAVITY[row["status"]], limit_s, row["finished_at"], text(row | {"facts": None})


def _of_the_run(row: Row) -> Row:
    return {name: value for name, value in row["facts"].items() if name not in ("near", "near_fault")}


def _lending(a: Row, b: Row) -> Row:
    """How a config fared on nearby shapes outlives the run that it was noted on, and the warier verdict holds."""
    joined: Row = {}
    if nears := [facts["near"] for facts in (a, b) if facts.get("near") is not None]:
        joined["near"] = nears[0] if nears[0] == nears[-1] else sorted(set(nears[0]) & set(nears[-1]))
    if faults := [facts["near_fault"] for facts in (a, b) if facts.get("near_fault") is not None]:
        joined["near_fault"] = max(faults)
    return joined


def _greatest(a: Row | None, b: Row | None) -> Row | None:
    if a is None or b is None or text(a) == text(b):
        return b if a is None else a
    return {name: max(each[name] for each in (a, b) if name in each) for name in sorted(a | b)}
