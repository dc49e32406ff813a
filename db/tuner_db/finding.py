"""Finds one shape's studies without reading any trial."""

from typing import Any

import sqlalchemy as sa

from tuner_db.engine import Database
from tuner_db.models import SetupRow, StudyRow
from tuner_db.store import current_setups
from tuner_db.texts import canonical


def current_studies(database: Database, kernel: str, key: dict[str, Any]) -> list[int]:
    """The ids of the studies of that key that are not stale, on every device and with any sample."""
    setups = sa.select(SetupRow).filter_by(kernel=kernel)

    def find(connection: sa.Connection) -> list[int]:
        found = []
        for setup in current_setups(connection.execute(setups)):
            defaults = setup.key_rules["defaults"]
            # The text only narrows the rows down. One from before a key was added lacks it, and means its default.
            spelt = [canonical({name: value})[1:-1] for name, value in key.items() if defaults.get(name) != value]
            # A backend may keep a digest in place of a long text, and that rules nothing out.
            digest = ~StudyRow.key.startswith("{")
            likely = [StudyRow.key.contains(text, autoescape=True) | digest for text in spelt]
            rows = connection.execute(
                sa.select(StudyRow.id, StudyRow.shape).where(StudyRow.setup_id == setup.id, *likely)
            )
            found += [row.id for row in rows if key.items() <= (defaults | row.shape).items()]
        return found

    return database.run(find, write=False)
