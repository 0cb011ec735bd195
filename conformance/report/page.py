"""A JSON report as one HTML page, which loads nothing and runs no script."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from conformance.report import chart, content, heatmap
from conformance.report.files import write_text

_CONTENT_OF_KIND = {"gate": content.of_gate, "job": content.of_job, "faults": content.of_faults}


def write_page(document: content.Document, path: Path) -> None:
    """`document` is what `--json` writes, for the gate, a job, a comparison or the planted faults."""
    templates = Environment(
        loader=PackageLoader("conformance.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    if document["kind"] == "compare":
        text = templates.get_template("compare.html").render(page=heatmap.of(document), report=document, plot=heatmap)
    else:
        page = _CONTENT_OF_KIND[document["kind"]](document)
        text = templates.get_template("page.html").render(page=page, report=document, plot=chart)
    write_text(path, text)
