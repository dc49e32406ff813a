"""Adds the table of `tuner screen`'s results."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    identity = ("kernel", "template", "target", "compiler", "shape_key", "config_key")
    op.create_table(
        "compile_facts",
        sa.Column("id", sa.Integer, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in (*identity, "error")),
        *(sa.Column(name, sa.JSON, nullable=False) for name in ("shape", "config", "facts")),
        sa.UniqueConstraint(*identity, name="compile_fact"),
    )
