"""Prepares a user's command to run with our code inside its Python processes. It imports neither torch nor Triton."""

import itertools
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from tuner.errors import BadInput

_STARTUP_FOLDER = Path(__file__).parent / "startup"
# NVIDIA's, Intel's and AMD's, and that of Windows' Linux subsystem.
_GPU_DEVICE_FILES = ("nvidia*", "dri/renderD*", "dxg")


def has_gpu() -> bool:
    """Return whether the host has a GPU's device file, which is far quicker to learn than what torch sees."""
    return any(any(Path("/dev").glob(pattern)) for pattern in _GPU_DEVICE_FILES)


def check_command(command: Sequence[str]) -> None:
    """Raise BadInput unless the command names a program that can be run."""
    if not command:
        raise BadInput("no command is given: add one after --, such as `-- python train.py`")
    if not shutil.which(command[0]):
        advice = f"write `python {command[0]}`" if command[0].endswith(".py") else "check its name"
        raise BadInput(f"{command[0]} is not a program that can be run: {advice}")
    if Path(command[0]).name.startswith("python"):
        for option in itertools.takewhile(
            lambda word: word.startswith("-") and word[:2] not in ("-c", "-m"), command[1:]
        ):
            if re.match(r"-[bBdiOPqsuvx]*[EIS]", option):
                raise BadInput(f"with {option}, Python does not load the code that reaches the kernels: leave it out")


def environment_calling(function: str) -> dict[str, str]:
    """Return an environment in which each Python process calls `module:function` before its first Triton kernel.

    On a host with no GPU it also turns on Triton's interpreter, since nothing else could run the kernels.
    """
    path = os.pathsep.join(filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
    interpreter = {} if has_gpu() else {"TRITON_INTERPRET": "1"}
    return {**interpreter, **os.environ, "PYTHONPATH": path, "TUNER_STARTUP": function}
