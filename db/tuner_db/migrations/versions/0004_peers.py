"""What a result is judged against: its work, its peers' times, and the device's ceilings."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("setups", sa.Column("ceilings", sa.JSON))
    op.add_column("studies", sa.Column("work", sa.JSON))
    op.add_column("studies", sa.Column("race", sa.JSON))
