"""Adds a shape's FLOPs and bytes, its peers' times, and the device's peak rates."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("setups", sa.Column("ceilings", sa.JSON))
    op.add_column("studies", sa.Column("work", sa.JSON))
    op.add_column("studies", sa.Column("race", sa.JSON))
