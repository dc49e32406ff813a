"""Errors that reach the user as one line: the cause, then the mend."""

import difflib
from collections.abc import Iterable


class TunerError(Exception):
    """The job failed."""

    exit_status = 1


class BadInput(TunerError):
    exit_status = 2


def unknown(what: str, name: str, known: Iterable[str]) -> BadInput:
    names = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    guess = f"did you mean {names[close[0]]}? " if close else ""
    return BadInput(f"unknown {what} {name!r}: {guess}Choose from {', '.join(names.values()) or 'nothing yet'}")


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().removesuffix(":")
