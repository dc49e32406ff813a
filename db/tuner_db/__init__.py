"""The results database, on SQLite or PostgreSQL. Its stored format is stable, but these Python names are internal.

records     the dataclasses that are written and read: start here
store       `Store`, which writes and reads them
reading     how it reads studies without holding up writers, with `totals` for their trial counts
jobs        the server's job queue
merging     `tuner db merge`, with `merge_rules` for conflicts
schema      the tables, with `migrations/` for their history
connection  opening a database, migrating it and running transactions
dialects    what differs between SQLite and PostgreSQL
location    parsing the `--db` path or URL
"""

import importlib
from typing import TYPE_CHECKING, Any

from tuner_db.errors import StoreError
from tuner_db.formatting import canonical, format_kv, summarize_error
from tuner_db.records import (
    STATUSES,
    Finalist,
    KernelMetadata,
    Outcome,
    PeerTimes,
    Rebenchmark,
    Screened,
    Screening,
    Setup,
    ShapeCalls,
    Status,
    Study,
    StudySummary,
    Trial,
    TrialTime,
    Workload,
    WorkloadKind,
)

if TYPE_CHECKING:
    from tuner_db.location import redact_url
    from tuner_db.merging import merge
    from tuner_db.store import Store
else:

    def __getattr__(name: str) -> Any:
        # These import SQLAlchemy, which would slow the start of every worker, though a worker needs only the records.
        if module := {"Store": "store", "merge": "merging", "redact_url": "location"}.get(name):
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "STATUSES",
    "Finalist",
    "KernelMetadata",
    "Outcome",
    "PeerTimes",
    "Rebenchmark",
    "Screened",
    "Screening",
    "Setup",
    "ShapeCalls",
    "Status",
    "Store",
    "StoreError",
    "Study",
    "StudySummary",
    "Trial",
    "TrialTime",
    "Workload",
    "WorkloadKind",
    "canonical",
    "format_kv",
    "merge",
    "redact_url",
    "summarize_error",
]
