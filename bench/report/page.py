"""Renders the report as a self-contained HTML file."""

from base64 import b64encode
from pathlib import Path
from typing import Any

from jinja2 import Template

from bench.report.plots import plots
from bench.report.table import headings, rows


def render(results: dict[str, Any]) -> str:
    template = Template(Path(__file__).with_suffix(".html").read_text(), autoescape=True)
    images = [(caption, b64encode(svg).decode()) for caption, svg in plots(results)]
    return template.render(results, headings=headings(results), rows=rows(results), images=images)
