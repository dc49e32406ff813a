"""The errors that this package raises."""


class StoreError(Exception):
    """The database cannot be used. The message says why, and what to do."""


class ConnectionLost(StoreError):
    """The connection dropped during a transaction, which may or may not have been committed."""


def not_a_tuner_database(name: str) -> StoreError:
    """Returns the error for a file or database that holds something else."""
    return StoreError(f"{name} is not a tuner database: name another with --db")
