"""The child that builds a table or the dashboard. Both read every trial, which would hold up the server's lookups."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tuner import api
from tuner.errors import TunerError
from tuner.serve import answers
from tuner.tables.export import export_table

log = logging.getLogger(__name__)


class Chores:
    def __init__(self, db: str) -> None:
        self._db = db

    def dashboard(self) -> str:
        return api.report(db=self._db)

    def export(self, asked: Mapping[str, Any], device: str, specs: Mapping[str, str]) -> dict[str, Any]:
        """`device` is where rows are checked. A failure is returned, since the notes say what led to it."""
        notes = answers.Notes()
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, f"table.{asked['format']}")
            options = {name: asked[name] for name in ("kernel", "allow_interpreter", "max_configs")}
            try:
                must_check = asked["device"] != "auto"
                result = export_table(out, self._db, templates=specs, device=device, must_check=must_check, **options)
                answer = answers.of_export(result)
            except TunerError as error:
                return {"error": str(error), "exit_status": error.exit_status, "notes": notes.lines}
            return answer | {"table": out.read_text(encoding="utf-8"), "notes": notes.lines}
