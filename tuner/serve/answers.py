"""What a search or an export says when it ends, be it run here or by a server."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from tuner import results
from tuner_db import Study

# A study, its default config, and how many trials this call measured.
Found = tuple[Study, dict[str, Any], int]


class Notes(logging.Handler):
    """Keeps the warnings that a local run would print."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        logging.getLogger("tuner").handlers = [self]

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def of_search(found: Sequence[Found], heading: Callable[[str], str] = str) -> dict[str, Any]:
    error = None
    if failed := [study for study, *_ in found if study.best is None]:
        causes = "; ".join(results.failures(failed[0])[:3])
        error = f"no correct config for {', '.join(study.title for study in failed)}: {causes}"
    return {
        "results": [results.as_json(study, default) | {"measured": measured} for study, default, measured in found],
        "text": results.summary([study for study, *_ in found], heading),
        "error": error,
        "exit_status": 1 if error else 0,
    }


def of_export(built: dict[str, Any], cuts: Sequence[object]) -> dict[str, Any]:
    rows = built["rows"]
    interpreted = any(row["timing"] == "interpreter" for row in rows)
    return {
        "rows": len(rows),
        "unchecked": sum(row["near"] is None for row in rows),
        "remarks": [*map(str, cuts), *[results.INTERPRETER_NOTE] * interpreted],
    }
