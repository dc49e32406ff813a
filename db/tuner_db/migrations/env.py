"""Runs migrations inside the transaction that tuner_db.connection holds."""

from alembic import context

from tuner_db.connection import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
