"""`tuner search` and `tuner export`, done by a server."""

import logging
import math
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tuner.errors import TunerError
from tuner.files import write_atomically
from tuner.serve import limits
from tuner.serve.client import Client

log = logging.getLogger(__name__)

Watch = Callable[[str], Callable[[int, int, float], None]]

_POLL_S = 0.3
_QUEUED_NOTE_S = 3
# Rows are checked on the device before the answer comes.
_EXPORT_TIMEOUT_S = 6 * 3600


def search(url: str, sources: Mapping[str, Any], options: Mapping[str, Any], watch: Watch) -> dict[str, Any]:
    """The job, once it has ended. `sources` has the fields of `Sources`."""
    client, shapes = Client(url), _shapes(sources)
    limits.check_shapes(len(shapes))
    job = client.call("POST", "/v1/jobs", {"shapes": shapes, **options})
    path, relay, note_at = f"/v1/jobs/{job['id']}", _Relay(watch), time.monotonic() + _QUEUED_NOTE_S
    try:
        relay.tell(job)
        while job["state"] in ("queued", "running"):
            if job["state"] == "queued" and time.monotonic() > note_at:
                log.warning("Job %d is waiting for its turn on %s.", job["id"], job["device"])
                note_at = math.inf
            time.sleep(_POLL_S)
            relay.tell(job := client.call("GET", path))
    except KeyboardInterrupt:
        # Others may be waiting for the same job.
        log.warning("Job %d goes on. To stop it, POST to %s%s/cancel.", job["id"], client.url, path)
        raise
    if job["state"] == "cancelled":
        raise TunerError(f"job {job['id']} was cancelled: its finished trials are stored, so run this again to go on")
    return job


def export(url: str, out: Path, **options: Any) -> dict[str, Any]:
    asked = options | {"format": out.suffix.lower().removeprefix(".")}
    answer = Client(url).call("POST", "/v1/table", asked, _EXPORT_TIMEOUT_S)
    for note in answer["notes"]:
        log.warning("%s", note)
    write_atomically(out, answer["table"])
    return answer


def _shapes(sources: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Files are read here, which takes the template, and so torch. Plain shapes are left for the server to read."""
    kernel, texts = sources["kernel"], sources["texts"]
    values = (value for text in texts for value in re.findall(r"=\s*([^,\s]+)", text))
    in_file = any(not value.isdigit() and os.path.isfile(os.path.expanduser(value)) for value in values)
    if kernel and texts and not in_file and not any(sources[name] for name in sources.keys() - {"kernel", "texts"}):
        return [{"kernel": kernel, "shape": text} for text in texts]
    from tuner.workloads.sources import Sources, gather

    entries = gather(Sources(**sources))
    return [{"kernel": entry.template.name, "shape": entry.shape, "count": entry.count} for entry in entries]


class _Relay:
    """Shows what is new in each look at a job."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._notes = 0
        self._bars: dict[int, Callable[[int, int, float], None]] = {}
        self._shown: dict[int, dict[str, Any]] = {}

    def tell(self, job: Mapping[str, Any]) -> None:
        for note in job["notes"][self._notes :]:
            log.warning("%s", note)
        self._notes = max(self._notes, len(job["notes"]))
        for place, entry in enumerate(job["progress"]):
            if place not in self._bars:
                self._bars[place] = self._watch(entry["label"])
            if entry["total"] is not None and entry != self._shown.get(place):
                self._shown[place] = entry
                self._bars[place](entry["done"], entry["total"], entry["best_us"] or math.inf)
