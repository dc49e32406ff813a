"""Adds the effort and search space that a study's search has covered."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("finals", sa.Column("reach", sa.JSON))
