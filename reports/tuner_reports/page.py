"""Lays the charts out as one HTML file that needs no network."""

from html import escape

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from tuner_db import Study, spelled
from tuner_reports import charts, series

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 1150px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .3em .8em .3em 0; border-bottom: 1px solid #ddd; overflow-wrap: anywhere }
.number { text-align: right; white-space: nowrap }
mark { background: #fde9c4; border-radius: 3px; padding: 0 .4em; font-size: 13px; font-weight: normal }
h2 { font-size: 17px; margin: 2em 0 .3em }
.charts { display: grid; grid-template-columns: 3fr 1fr }
.charts > div { min-width: 0 }
"""
_NOTES = {
    "interpreter": "Times from Triton's interpreter say nothing about a GPU. They only show that a config is correct.",
    "stale": "The template, driver or Triton has changed since this was measured. Search it again.",
}


def render(studies: list[Study]) -> str:
    if studies:
        marks = {mark for study in studies for mark in study.marks}
        notes = "".join(f"<p><mark>{mark}</mark> {_NOTES[mark]}</p>" for mark in sorted(marks))
        body = notes + _summary(studies) + "".join(map(_section, studies))
    else:
        body = "<p>There are no results yet. Run <code>tuner search</code>, then make this report again.</p>"
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8"><title>Tuning report</title>'
        f'<link rel="icon" href="data:,"><style>{_STYLE}</style><script>{get_plotlyjs()}</script></head>'
        f"<body><h1>Tuning report</h1>{body}</body></html>"
    )


def _summary(studies: list[Study]) -> str:
    def row(study: Study) -> str:
        best, default = study.best, study.default
        gain = "" if study.gain is None else "none" if best == default else f"{study.gain:.2f}x"
        numbers = [*(f"{timed.us:,.2f}" if timed else "" for timed in (default, best)), gain, len(study.trials)]
        cells = "".join(f'<td class="number">{number}</td>' for number in numbers)
        link = f'<a href="#study-{study.id}">{escape(study.title)}</a>'
        return f"<tr><td>{link} {_marks(study)}</td><td>{escape(study.setup.device)}</td>{cells}</tr>"

    heads = "".join(f'<th class="number">{head}</th>' for head in ("Default (µs)", "Best (µs)", "Gain", "Trials"))
    return f"<table><tr><th>Kernel and shape</th><th>Device</th>{heads}</tr>{''.join(map(row, studies))}</table>"


def _section(study: Study) -> str:
    figures = [charts.search_history(series.history(study))] if study.counts["ok"] else []
    if best := study.best:
        verdict = f"Best: <code>{escape(spelled(best.config))}</code>."
        figures.append(charts.best_against_default(best, study.default))
    else:
        verdict = (
            "The search did not finish: run it again."
            if figures
            else "No config was correct: see <code>tuner best</code>."
        )
    return (
        f'<h2 id="study-{study.id}">{escape(study.title)} on {escape(study.setup.device)} {_marks(study)}</h2>'
        f'<p>{verdict} Trials: {study.tally}.</p><div class="charts">{"".join(map(_embedded, figures))}</div>'
    )


def _embedded(figure: go.Figure) -> str:
    return figure.to_html(full_html=False, include_plotlyjs=False, config={"displayModeBar": False})


def _marks(study: Study) -> str:
    return " ".join(f"<mark>{mark}</mark>" for mark in study.marks)
