"""Draws the charts."""

import html

import plotly.graph_objects as go

from tuner_db import Finalist
from tuner_reports.series import History

# From Okabe and Ito's colour-blind safe palette.
BEST, DEFAULT, TRIAL = "#0072B2", "#E69F00", "#999999"

_LAYOUT = {
    "template": "none",
    "height": 280,
    "margin": {"l": 70, "r": 20, "t": 30, "b": 45},
    "legend": {"orientation": "h", "y": 1.15},
}


def search_history(history: History) -> go.Figure:
    # Plotly reads a few HTML tags in its labels.
    labels = [html.escape(config, quote=False) for config in history.configs]
    trials = go.Scatter(x=history.numbers, y=history.us, text=labels, name="trial", mode="markers", marker_color=TRIAL)
    best = go.Scatter(
        x=history.numbers, y=history.best_so_far, name="best so far", mode="lines", line={"shape": "hv", "color": BEST}
    )
    axes = {"xaxis": {"title": "trial", "zeroline": False}, "yaxis": {"title": "time (µs)", "type": "log"}}
    return go.Figure([trials, best], _LAYOUT | axes)


def best_against_default(best: Finalist, default: Finalist | None) -> go.Figure:
    bars = [
        go.Bar(
            x=[name],
            y=[timed.us],
            error_y={"array": [timed.high_us - timed.us], "arrayminus": [timed.us - timed.low_us]},
            marker_color=colour,
            name=name,
        )
        for name, timed, colour in (("default", default, DEFAULT), ("best", best, BEST))
        if timed
    ]
    return go.Figure(bars, _LAYOUT | {"showlegend": False, "yaxis": {"title": "time in the final (µs)"}})
