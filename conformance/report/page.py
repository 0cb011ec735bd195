"""A JSON report as one HTML page, which loads nothing and runs no script."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from conformance.report import chart, content
from conformance.report.files import write_text

_CONTENT_OF_KIND = {"gate": content.of_gate, "job": content.of_job, "faults": content.of_faults}


def write_page(document: content.Document, path: Path) -> None:
    """`document` is what `--json` writes, for the gate, a job or the planted faults."""
    templates = Environment(
        loader=PackageLoader("conformance.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = _CONTENT_OF_KIND[document["kind"]](document)
    write_text(path, templates.get_template("page.html").render(page=page, report=document, plot=chart))
