"""Adds the server's job queue."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("open_key", sa.Text),
        sa.Column("device", sa.Text, nullable=False),
        sa.Column("kernels", sa.JSON, nullable=False),
        sa.Column("request", sa.JSON, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("turn", sa.Integer, nullable=False),
        sa.Column("beats", sa.Integer, nullable=False),
        sa.Column("spent_s", sa.Double, nullable=False),
        sa.Column("submitted_at", sa.Double, nullable=False),
        sa.Column("started_at", sa.Double),
        sa.Column("ended_at", sa.Double),
        sa.Column("news", sa.JSON, nullable=False),
        sa.Column("ending", sa.JSON, nullable=False),
        sa.UniqueConstraint("open_key", name="open_job"),
    )
    op.create_index("jobs_by_key", "jobs", ["key"])
    op.create_index("jobs_by_state", "jobs", ["state"])
