"""Dashboards of stored results."""

from tuner_reports.page import render

__all__ = ["render"]
