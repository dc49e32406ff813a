class StoreError(Exception):
    """The database cannot be used. The message says why, and what to do."""


class Interrupted(StoreError):
    """A transaction was cut off, and may or may not have been committed."""


def not_ours(name: str) -> StoreError:
    return StoreError(f"{name} is not a tuner database: name another with --db")
