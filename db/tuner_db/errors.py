"""The errors that this package raises."""


class StoreError(Exception):
    """The database cannot be used. The message says why, and what to do."""


class ConnectionLost(StoreError):
    """The connection dropped during a transaction, which may or may not have been committed."""


def damaged(name: str, cause: str) -> StoreError:
    """Returns the error for a database that is cut short, or whose content cannot be decoded."""
    return StoreError(f"{name} is damaged ({cause}): copy it again while no search is writing it, or restore a backup")


def not_a_tuner_database(name: str) -> StoreError:
    """Returns the error for a file or database that holds something else."""
    return StoreError(f"{name} is not a tuner database: name another with --db")
