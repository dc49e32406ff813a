"""Builds the pages for a browser. Each has its style and scripts inlined, so it needs no other host."""

import html
from collections.abc import Mapping, Sequence
from string import Template
from typing import Any

from tuner.dashboard import render_report
from tuner_db import StudySummary, canonical
from tuner_db.jobs import Job
from tuner_reports import Served
from tuner_reports.page import links_html, read_asset, script_json

# The URLs are relative, since a proxy may serve the site under a path.
_LINKS = {"Results": "./", "Jobs": "queue", "API": "docs"}


def dashboard(db: str, open_jobs: Sequence[Job], status: Mapping[str, Any]) -> str:
    """Returns the page of `tuner report`, with the shapes of `open_jobs` marked as in progress.

    The page offers a reload once the server's status shows that it is out of date. `status` is the current one.
    """
    shapes = {
        (job.device, entry["kernel"], canonical(entry["shape"])) for job in open_jobs for entry in job.request["shapes"]
    }

    def in_progress(study: StudySummary) -> bool:
        # A shape that was stored before the template gained a key has that key's default value.
        shape = study.key_rules["defaults"] | study.shape
        return not study.stale and (study.setup.device, study.setup.kernel, canonical(shape)) in shapes

    script = f"{_asset('requests.js')}\n{_asset('newer.js')}\nwatchForNewerResults({script_json(status)});"
    return render_report(db, "html", served=Served(_LINKS, script, in_progress))


def queue() -> str:
    """Returns the page that lists the jobs."""
    return _page("Jobs", ["requests.js", "jobs.js", "queue.js"])


def job(job_id: int) -> str:
    """Returns the page of one job."""
    return _page(f"Job {job_id}", ["requests.js", "jobs.js", "job.js"], job_id, root="../")


def docs(openapi: Mapping[str, Any]) -> str:
    """Returns the page that describes the routes and fields of an OpenAPI schema."""
    return _page("HTTP API", ["docs.js"], openapi)


def _page(title: str, scripts: Sequence[str], data: Any = None, root: str = "") -> str:
    return Template(_asset("site.html")).substitute(
        title=html.escape(title),
        base=f'<base href="{root}">' if root else "",
        style=read_asset("page.css") + _asset("site.css"),
        links=links_html(_LINKS),
        data=script_json(data),
        script="\n".join([read_asset("dom.js"), *map(_asset, scripts)]),
    )


def _asset(name: str) -> str:
    return read_asset(name, "tuner.server")
