"""Adds each study's trial totals, and the triggers that clear them when its trials change.

Triggers also catch a search of an older release that is still running, and edits made by hand.
"""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_UPDATE = "UPDATE OF study_id, config, status, phase, message, finished_at"
_CLEAR = "UPDATE studies SET totals = NULL WHERE id IN ({}) AND totals IS NOT NULL;"
_BOTH = "OLD.study_id, NEW.study_id"


def upgrade() -> None:
    op.add_column("studies", sa.Column("totals", sa.JSON))
    if op.get_bind().dialect.name == "sqlite":
        for event, ids in (("INSERT", "NEW.study_id"), (_UPDATE, _BOTH), ("DELETE", "OLD.study_id")):
            name = f"clear_totals_on_{event.split()[0].lower()}"
            op.execute(f"CREATE TRIGGER {name} AFTER {event} ON trials BEGIN {_CLEAR.format(ids)} END")
    else:
        op.execute(
            "CREATE OR REPLACE FUNCTION clear_totals() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT "
            f"AS $$ BEGIN {_CLEAR.format(_BOTH)} RETURN NULL; END $$"
        )
        op.execute(
            f"CREATE TRIGGER clear_totals AFTER INSERT OR DELETE OR {_UPDATE} ON trials "
            "FOR EACH ROW EXECUTE FUNCTION clear_totals()"
        )
