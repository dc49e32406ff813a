"""Builds the dashboard: one HTML file with the data, plotly and our scripts inlined, so that it works offline."""

import html
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from string import Template
from typing import Any

from tuner_db import Screened, Screening, Study, StudySummary
from tuner_reports import details, summary
from tuner_reports.comparison import Comparison

_SCRIPTS = ("dom.js", "charts.js", "overview.js", "shape.js", "main.js")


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
    read_study: Callable[[int], Study] | None = None,
    served: Served | None = None,
) -> str:
    """Returns the dashboard's HTML. Where `studies` are summaries, `read_study` gives each one's trials by its id."""
    # Imported here, because every export imports this package.
    from plotly.offline import get_plotlyjs

    def entry(study: StudySummary) -> dict[str, Any]:
        # One study's trials are in memory at a time.
        whole = replace(read_study(study.id), ceilings=study.ceilings, stale=study.stale) if read_study else study
        assert isinstance(whole, Study)
        marks = whole.marks + ["in progress"] * bool(served and not whole.best and served.in_progress(whole))
        return summary.row(whole) | {"marks": marks, "details": details.of_study(whole)}

    data = {
        "studies": [entry(study) | {"id": n} for n, study in enumerate(summary.with_ceilings(studies))],
        "screenings": [details.of_screening(*each) for each in screenings],
        "changes": comparison
        and {"before": comparison.before_name, "after": comparison.after_name, "rows": comparison.rows()},
    }
    links = served.links if served else {}
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        links="".join(f'<a href="{html.escape(url)}">{html.escape(text)}</a>' for text, url in links.items()),
        connect="'self'" if served else "'none'",
        plotly=get_plotlyjs(),
        # Escape "<", so that stored text cannot close the script element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script="\n".join([*map(_asset, _SCRIPTS), served.script if served else ""]),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")
