"""A whole `tuner export`. It imports no torch: what needs a device runs in another process."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner import results
from tuner.errors import BadInput, TunerError
from tuner.export import fewer, picks, python, table
from tuner.export.picks import Pick
from tuner.files import write_atomically

log = logging.getLogger(__name__)

# NVIDIA's, Intel's and AMD's, and that of Windows' Linux subsystem.
_GPU_NODES = ("nvidia*", "dri/renderD*", "dxg")


@dataclass(frozen=True)
class Request:
    out: Path
    db: str
    kernel: str | None = None
    allow_interpreter: bool = False
    max_configs: int | None = None
    device: str = "auto"


def run(request: Request) -> tuple[dict[str, Any], list[fewer.Cut]]:
    """The table that was written, and what `max_configs` cost."""
    studies = results.read(request.db, request.kernel)
    chosen = picks.winners(studies, request.allow_interpreter)
    picks.warn_of_gaps(studies, chosen, request.allow_interpreter)
    if examined(request, chosen):
        chosen = picks.winners(results.read(request.db, request.kernel), request.allow_interpreter)
    cuts = list(fewer.cuts(chosen, request.max_configs)) if request.max_configs else []
    if cuts:
        chosen = [pick for cut in cuts for pick in cut.kept]
    for pick in (pick for cut in cuts for pick in cut.dropped):
        log.warning(
            "Left out %s: none of the kept configs is known to be correct on it. Raise --max-configs, or export on "
            "its device.", pick.study.title,
        )  # fmt: skip
    for pick in chosen:
        if fault := pick.trial.outcome.kernel_metadata.get("near_fault"):
            log.warning("The row for %s serves only that shape, since its config is %s", pick.study.title, fault)
    built = table.build(chosen)
    as_python = request.out.suffix.lower() == ".py"
    write_atomically(request.out, python.render(built) if as_python else json.dumps(built, indent=1) + "\n")
    return built, cuts


def examined(request: Request, chosen: list[Pick]) -> bool:
    device = request.device.lower()
    if device == "none" or (device == "auto" and not any(any(Path("/dev").glob(node)) for node in _GPU_NODES)):
        return False
    mine = [pick for pick in chosen if pick.study.setup.interpreted == device.startswith("cpu")]
    due = [pick for pick in mine if request.max_configs or "near" not in pick.trial.outcome.kernel_metadata]
    for name in sorted({pick.study.setup.kernel for pick in due}):
        spec = request.kernel if request.kernel and ":" in request.kernel else name
        options = ["--kernel", spec, "--device", device, f"--max-configs={request.max_configs or 0}"]
        command = [sys.executable, "-P", "-m", "tuner", "db", "examine", *options]
        # A URL may hold a password, and every user of the host can read a command line.
        done = subprocess.run(command, env=os.environ | {"TUNER_DB": request.db}, stdout=subprocess.PIPE)
        if done.returncode and device != "auto":
            failure = BadInput if done.returncode == BadInput.exit_status else TunerError
            raise failure(f"the rows of {name} could not be checked: mend that, or pass --device none")
        if done.returncode:
            log.warning("The rows of %s could not be checked on other shapes, and are exported unchecked.", name)
    return bool(due)
