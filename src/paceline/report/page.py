"""Writing `report.json` and `report.html`."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from paceline.report.results import Report


def write_report(report: Report, folder: Path) -> None:
    """The page is one file, with no scripts and nothing to fetch."""
    from paceline.report.plots import draw  # Matplotlib would slow every command's start.

    (folder / "report.json").write_text(json.dumps(report.as_dict(), indent=2) + "\n")
    write_page("report", folder, report=report, measured=report.measurement, plots=draw(report))


def write_page(template: str, folder: Path, **values: Any) -> None:
    loader = PackageLoader("paceline.report", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    page = environment.get_template(f"{template}.html.jinja").render(values)
    (folder / "report.html").write_text(page, encoding="utf-8", errors="backslashreplace")
