"""The child that builds a table or the dashboard. Both read every trial, which would hold up the server's lookups."""

import dataclasses
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tuner import results
from tuner.errors import TunerError
from tuner.export import job, picks
from tuner.serve import answers

log = logging.getLogger(__name__)


class Chores:
    def __init__(self, db: str, report: object) -> None:
        self._db = db

    def dashboard(self) -> str:
        from tuner import report

        return report.text(self._db, "html")

    def export(self, asked: Mapping[str, Any], device: str, specs: Mapping[str, str]) -> dict[str, Any]:
        """`device` is where rows are checked. A failure is returned, since the notes say what led to it."""
        notes = answers.Notes()
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, f"table.{asked['format']}")
            request = job.Request(
                out, self._db, asked["kernel"], asked["allow_interpreter"], asked["max_configs"], "none"
            )
            try:
                if device != "none":
                    self._check(dataclasses.replace(request, device=device), specs, asked["device"] != "auto")
                answer = answers.of_export(*job.run(request))
            except TunerError as error:
                return {"error": str(error), "exit_status": error.exit_status, "notes": notes.lines}
            return answer | {"table": out.read_text(encoding="utf-8"), "notes": notes.lines}

    def _check(self, request: job.Request, specs: Mapping[str, str], insist: bool) -> None:
        """Kernel by kernel, since each registered template has its own file."""
        chosen = picks.winners(results.read(self._db, request.kernel), request.allow_interpreter)
        for name in sorted({pick.study.setup.kernel for pick in chosen}):
            own = [pick for pick in chosen if pick.study.setup.kernel == name]
            try:
                if name not in specs:
                    raise TunerError(f"the server has no template {name} to check its rows with: pass --device none")
                job.examined(dataclasses.replace(request, kernel=specs[name]), own)
            except TunerError:
                if insist:
                    raise
                log.warning("The rows of %s could not be checked on other shapes, and are exported unchecked.", name)
