"""What a search or an export says when it ends, be it run here or by a server."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from tuner import results
from tuner.results import ExportResult, SearchResult


class Notes(logging.Handler):
    """Keeps the warnings that a local run would print."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        logging.getLogger("tuner").handlers = [self]

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def of_search(found: Sequence[SearchResult], heading: Callable[[str], str] = str) -> dict[str, Any]:
    error = results.search_error(found)
    return {
        "results": [result.to_dict() for result in found],
        "text": results.format_results(found, heading),
        "error": error,
        "exit_status": 1 if error else 0,
    }


def of_export(result: ExportResult) -> dict[str, Any]:
    return {"rows": result.rows, "unchecked": result.unchecked, "remarks": result.remarks}
