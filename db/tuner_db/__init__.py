"""The results store. It is internal to the tuner: the database's format is kept, these names are not."""

from tuner_db.errors import StoreError
from tuner_db.locations import shown
from tuner_db.merging import merge
from tuner_db.records import (
    STATUSES,
    Final,
    Finalist,
    Outcome,
    Race,
    Screened,
    Screening,
    Setup,
    Status,
    Study,
    Trial,
)
from tuner_db.store import Store
from tuner_db.texts import canonical, gist, literal, spelled, triton_config

__all__ = [
    "STATUSES",
    "Final",
    "Finalist",
    "Outcome",
    "Race",
    "Screened",
    "Screening",
    "Setup",
    "Status",
    "Store",
    "StoreError",
    "Study",
    "Trial",
    "canonical",
    "gist",
    "literal",
    "merge",
    "shown",
    "spelled",
    "triton_config",
]
