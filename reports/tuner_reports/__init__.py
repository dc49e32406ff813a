"""Dashboards of stored results. Python works out plain data, and the page's script draws it."""

from tuner_reports.changes import Comparison
from tuner_reports.page import render
from tuner_reports.tabular import tabulate

__all__ = ["Comparison", "render", "tabulate"]
