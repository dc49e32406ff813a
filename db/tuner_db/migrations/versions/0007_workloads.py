"""Adds the call counts of the programs, models and files whose shapes were searched."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

# A role that could use the database before must not be locked out of the new table.
_COPY_GRANTS = """
DO $$ DECLARE granted record; BEGIN
  FOR granted IN SELECT (aclexplode(relacl)).* FROM pg_class WHERE oid = 'studies'::regclass LOOP
    EXECUTE 'GRANT ' || granted.privilege_type || ' ON workloads TO '
      || CASE granted.grantee WHEN 0 THEN 'PUBLIC' ELSE granted.grantee::regrole::text END;
  END LOOP;
END $$
"""


def upgrade() -> None:
    op.create_table(
        "workloads",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("device", sa.Text, nullable=False),
        sa.Column("calls", sa.JSON, nullable=False),
        sa.Column("searched_at", sa.Double, nullable=False),
    )
    if op.get_bind().dialect.name == "postgresql":
        op.execute(_COPY_GRANTS)
