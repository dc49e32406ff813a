"""The results store. It is internal to the tuner: the database's format is kept, these names are not."""

from tuner_db.engine import StoreError
from tuner_db.records import (
    STATUSES,
    Final,
    Finalist,
    Outcome,
    Screened,
    Screening,
    Setup,
    Status,
    Study,
    Trial,
    canonical,
    spelled,
)
from tuner_db.store import Store

__all__ = [
    "STATUSES",
    "Final",
    "Finalist",
    "Outcome",
    "Screened",
    "Screening",
    "Setup",
    "Status",
    "Store",
    "StoreError",
    "Study",
    "Trial",
    "canonical",
    "spelled",
]
