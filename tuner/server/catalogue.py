"""The kernels that a server offers, as its main process sees them."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tuner.benchmark.process import START_TIMEOUT_S, ChildProcess, WorkerLost
from tuner.errors import BadInput, TunerError
from tuner.server.device import DeviceOptions, describe_device

if TYPE_CHECKING:
    from tuner.server.validation import RequestValidator

_VALIDATE_TIMEOUT_S = 30


class Catalogue:
    """Parses and validates the shapes in requests, using the server's templates.

    The templates are loaded in a child process, because a huge shape can exhaust the time or memory of a template's
    code. The child is restarted when it dies, and when a template's file is edited.
    """

    def __init__(self, registered: Sequence[str], options: DeviceOptions) -> None:
        self._registered = registered
        self._lock = threading.RLock()
        self._child = self._start_child({})
        try:
            self.device = describe_device(options)
            with self._validator() as validator:
                self.specs: dict[str, str] = validator.open()  # each kernel's name, and its --kernel value
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Kills the child process."""
        self._child.close()

    def lookup_key(self, kernel: str, shape: str) -> tuple[str, dict[str, Any]]:
        """Returns the kernel's exact name, and the shape's keys without its sample settings."""
        with self._validator() as validator:
            return validator.lookup_key(kernel, shape)

    def entries(
        self, given: Sequence[Mapping[str, Any]], settings: Mapping[str, Sequence[str]]
    ) -> list[dict[str, Any]]:
        """Validates a job's shapes and --set values, and returns its distinct shapes with their defaults filled in."""
        with self._lock:
            self._reload_if_needed([entry["kernel"] for entry in given])
            with self._validator() as validator:
                return validator.entries(given, settings, self.device.hardware)

    def versions(self, kernels: Sequence[str]) -> list[str]:
        """Returns the current version of everything that a search of these kernels depends on."""
        with self._lock:
            self._reload_if_needed(kernels)
            with self._validator() as validator:
                return [*self.device.versions, *map(validator.version, kernels)]

    def _reload_if_needed(self, kernels: Sequence[str]) -> None:
        with self._validator() as validator:
            # A template that failed to load may since have been fixed in a file that is not watched.
            if validator.files_changed() or validator.failed_to_load(kernels):
                self._child.close()

    def _start_child(self, specs: Mapping[str, str]) -> "ChildProcess[RequestValidator]":
        return ChildProcess(functools.partial(_create_validator, self._registered, specs))

    @contextlib.contextmanager
    def _validator(self) -> Iterator["RequestValidator"]:
        """Gives one thread at a time a proxy of the child's validator, and restarts the child first if it has ended."""
        with self._lock:
            if self._child.closed:
                self._child = self._start_child(self.specs)
                try:
                    self.specs = self._child.proxy(START_TIMEOUT_S, "start-up").open()
                except (TunerError, WorkerLost) as error:
                    self._child.close()
                    raise TunerError(f"the server cannot load its templates: {error}") from error
            try:
                yield self._child.proxy(_VALIDATE_TIMEOUT_S, "reading")
            except WorkerLost as error:
                if error.timed_out:
                    message = f"the shapes took over {_VALIDATE_TIMEOUT_S} s to read: give fewer or smaller"
                    raise BadInput(message) from error
                raise TunerError(f"the request could not be read, so send it again: {error}") from error


def _create_validator(registered: Sequence[str], specs: Mapping[str, str]) -> "RequestValidator":
    # Imported in the child only, since it imports torch.
    from tuner.server.validation import RequestValidator

    return RequestValidator(registered, specs)
