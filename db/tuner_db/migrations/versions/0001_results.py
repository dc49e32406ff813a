"""Creates the tables of setups, studies, trials and re-benchmarks (`finals`)."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _required(kind: type[sa.types.TypeEngine], *names: str) -> list[sa.Column]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def upgrade() -> None:
    identity = ("kernel", "template", "device", "variant", "driver", "triton", "timing", "timer")
    op.create_table(
        "setups",
        sa.Column("id", sa.Integer, primary_key=True),
        *_required(sa.Text, *identity),
        *_required(sa.JSON, "key_rules"),
        *_required(sa.Double, "searched_at"),
        sa.UniqueConstraint(*identity, name="setup"),
    )
    op.create_table(
        "studies",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("setup_id", sa.Integer, sa.ForeignKey("setups.id"), nullable=False),
        *_required(sa.Text, "key"),
        *_required(sa.JSON, "shape"),
        sa.UniqueConstraint("setup_id", "key", name="study"),
    )
    op.create_table(
        "trials",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("study_id", sa.Integer, sa.ForeignKey("studies.id"), nullable=False),
        *_required(sa.Text, "key", "status", "phase", "message"),
        *_required(sa.JSON, "config", "facts"),
        sa.Column("us", sa.Double),
        sa.Column("timeout_s", sa.Double),
        *_required(sa.Double, "compile_s", "check_s", "time_s", "finished_at"),
        sa.UniqueConstraint("study_id", "key", name="trial"),
    )
    op.create_table(
        "finals",
        sa.Column("study_id", sa.Integer, sa.ForeignKey("studies.id"), primary_key=True),
        *_required(sa.JSON, "finalists", "default_config"),
        *_required(sa.Double, "seen_until"),
    )
