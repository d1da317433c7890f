"""Builds the report on one run, or on several. Each is a single file, with no JavaScript, that works offline."""

from rota.monitoring.html.page import render_report
from rota.monitoring.html.runs import render_comparison

REPORT_FILE = "report.html"

__all__ = ["REPORT_FILE", "render_comparison", "render_report"]
