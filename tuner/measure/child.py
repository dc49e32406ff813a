"""The main loop of a worker's child process."""

import os
import resource
import sys
import traceback
from multiprocessing.connection import Connection

from tuner.errors import TunerError, describe_error


def serve(pipe: Connection) -> None:
    try:
        server = pipe.recv()(lambda phase: pipe.send(("phase", phase)))
    except Exception as error:
        pipe.send(("error", _portable(error)))
        return
    pipe.send(("result", None))
    while True:
        method, args = pipe.recv()
        try:
            pipe.send(("result", getattr(server, method)(*args)))
        except Exception as error:
            pipe.send(("error", _portable(error)))


def _portable(error: Exception) -> TunerError:
    """An error that the parent can unpickle, with this side's traceback for --debug."""
    portable = type(error)(str(error)) if isinstance(error, TunerError) else TunerError(describe_error(error))
    portable.add_note(traceback.format_exc())
    return portable


if __name__ == "__main__":
    # Crashes are routine here, and a core dump of a GPU process is slow and huge.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # If a compiler inherited the pipe, the parent would not see this process die.
    os.set_inheritable(int(sys.argv[1]), False)
    serve(Connection(int(sys.argv[1])))
