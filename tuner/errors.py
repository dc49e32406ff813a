"""The errors that a user sees. Each message is one line that gives the cause, and then the fix."""

import difflib
from collections.abc import Iterable


class TunerError(Exception):
    """The work could not be done. The command exits with `exit_status`."""

    exit_status = 1


class BadInput(TunerError):
    """An option, a shape, a file or a template is wrong, and the user can fix it."""

    exit_status = 2


class NoDevice(BadInput):
    """torch does not see the device that was asked for."""


class HostFault(TunerError):
    """The machine failed, as when its disk is full. That says nothing about the config that was being measured."""

    @classmethod
    def of(cls, cause: str, fix: str) -> "HostFault":
        """Returns the error with its usual wording."""
        return cls(f"{cause}: {fix}, and run the command again. No config was marked as failed for it")


class ProgramFailed(TunerError):
    """The user's program ended with a status other than 0, which the command passes on."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class ComparisonFailed(TunerError):
    """A comparison has a verdict that `fail_on` names, or compared nothing. `report` is the report's text."""

    def __init__(self, message: str, report: str = "") -> None:
        super().__init__(message)
        self.report = report


class TimerError(TunerError):
    """A timer gave no usable time. That says nothing about the config that was being timed."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> BadInput:
    """Returns the error for a name that is not among `known`. It suggests the closest one, and lists them all."""
    names = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name[:200].lower(), names, n=1, cutoff=0.5)
    guess = f"did you mean {names[close[0]]}? " if close else ""
    return BadInput(f"unknown {what} {name!r}: {guess}Choose from {', '.join(names.values()) or 'nothing yet'}")


def describe_error(error: BaseException) -> str:
    """Returns "Type: message" for an exception."""
    return f"{type(error).__name__}: {error}".strip().removesuffix(":")


def describe_with_causes(error: BaseException, limit: int = 2000) -> str:
    """Describes an error and its chain of causes, since Triton wraps a nested function's error once per caller."""
    message, cause = describe_error(error), error.__cause__
    while cause and describe_error(cause) not in message:
        message, cause = f"{message}\n{describe_error(cause)}", cause.__cause__
    return message if len(message) <= limit else f"{message[: limit // 2]}\n...\n{message[-limit // 2 :]}"
