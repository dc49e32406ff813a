"""Builds the dashboard: one HTML file with the data, plotly and our scripts inlined, so that it works offline."""

import html
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from string import Template

from tuner_db import Screened, Screening, Study, StudySummary, Workload
from tuner_reports import details
from tuner_reports.comparison import Comparison
from tuner_reports.page_data import page_data

_SCRIPTS = ("dom", "view", "table", "charts", "overview", "changes", "workload", "shape", "main")


@dataclass(frozen=True)
class Served:
    """What a server adds to the dashboard. The page may then send requests to that server."""

    links: Mapping[str, str]  # the header's links to other pages: each label, and its URL
    script: str  # runs after the page's own scripts
    in_progress: Callable[[StudySummary], bool]  # whether a queued or running job includes the study's shape


def render(
    studies: Sequence[StudySummary],
    screenings: Sequence[tuple[Screening, Sequence[Screened]]] = (),
    comparison: Comparison | None = None,
    read_study: Callable[[StudySummary], Study] | None = None,
    served: Served | None = None,
    workloads: Sequence[Workload] = (),
) -> str:
    """Returns the dashboard's HTML. Where `studies` are summaries, `read_study` gives each one's trials.

    With a comparison, the page holds the studies that it compares, in place of `studies`.
    """
    # Imported here, because every export imports this package.
    from plotly.offline import get_plotlyjs

    in_progress = served.in_progress if served else None
    data = page_data(studies, comparison, workloads, read_study, in_progress)
    data["screenings"] = [details.of_screening(*each) for each in screenings]
    return Template(read_asset("page.html")).substitute(
        style=read_asset("page.css"),
        links=links_html(served.links if served else {}),
        connect="'self'" if served else "'none'",
        plotly=get_plotlyjs(),
        data=script_json(data),
        script="\n".join([*(read_asset(f"{name}.js") for name in _SCRIPTS), served.script if served else ""]),
    )


def links_html(links: Mapping[str, str]) -> str:
    """Returns the HTML for a mapping from each link's text to its URL."""
    return "".join(f'<a href="{html.escape(url)}">{html.escape(text)}</a>' for text, url in links.items())


def script_json(data: object) -> str:
    """Returns JSON for a script element. "<" is escaped, so that stored text cannot close the element."""
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def read_asset(name: str, package: str = "tuner_reports") -> str:
    """Returns the text of a file in a package's `assets` folder."""
    return resources.files(package).joinpath("assets", name).read_text(encoding="utf-8")
