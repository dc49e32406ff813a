"""Presents stored results: the HTML dashboard, CSV and Markdown tables, and configs as Python source.

summary     one row of figures per shape
details     one shape's trials, knob importance and failures
reproduce   the `tuner run` command for a failed trial
workloads   a program's or a model's shapes, with their call counts and times
comparison  what changed between two sets of results
page_data   collects those for the dashboard, with a lasting link for each shape
page        embeds that data in one HTML file, where the scripts in `assets/` draw it
tabular     the summary or a comparison as CSV, Markdown or JSON
codegen     `triton.Config(...)` source, which exported tables use too
"""

from tuner_reports.comparison import Comparison
from tuner_reports.page import Served, render
from tuner_reports.tabular import tabulate

__all__ = ["Comparison", "Served", "render", "tabulate"]
