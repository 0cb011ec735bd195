"""A JSON report as one HTML page, which loads nothing and runs no script."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from conformance.report.files import write_text
from conformance.report.model import FAILS, combined_verdict

Document = Mapping[str, Any]


@dataclass(frozen=True)
class Failure:
    title: str
    case: str | None
    message: str
    replay: str


@dataclass(frozen=True)
class Chart:
    """Curves scaled into a 100 by 100 box, with y downwards."""

    title: str
    points: dict[str, str]
    lowest: float
    highest: float
    steps: int


@dataclass(frozen=True)
class Page:
    headline: str
    layouts: list[str] = field(default_factory=list)
    # Feature, then layout: a verdict, or None where that layout does not apply.
    verdicts: dict[str, list[str | None]] = field(default_factory=dict)
    # None stands for identical bits.
    errors: dict[str, float | None] = field(default_factory=dict)
    savings: list[Document] = field(default_factory=list)
    faults: list[Document] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    lists: dict[str, list[str]] = field(default_factory=dict)


def write_page(document: Document, path: Path) -> None:
    """`document` is what `--json` writes, for the gate, a job or the planted faults."""
    page = {"gate": _gate_page, "job": _job_page, "faults": _faults_page}[document["kind"]](document)
    templates = Environment(
        loader=PackageLoader("conformance.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    write_text(path, templates.get_template("page.html").render(page=page, report=document))


def _gate_page(document: Document) -> Page:
    contracts, features = document["contracts"], document["features"]
    sizes = sorted({contract["ranks"] for contract in contracts})

    def verdict(feature: str, size: int) -> str | None:
        found = [c["verdict"] for c in contracts if feature in c["features"] and c["ranks"] == size]
        return combined_verdict(found) if found else None

    left_out = [f"{c['name']}: {c['message']}" for c in contracts if c["message"] and c["verdict"] != FAILS]
    return Page(
        headline=document["headline"],
        layouts=[f"{size} rank{'s' * (size > 1)}" for size in sizes],
        verdicts={feature["name"]: [verdict(feature["name"], size) for size in sizes] for feature in features},
        errors={f["name"]: f["worst_share_of_bound"] for f in features if _has_error_figure(f)},
        savings=[saving for feature in features for saving in feature["savings"]],
        failures=[
            Failure(c["name"], c["smallest_case"], c["message"], c["replay"])
            for c in contracts
            if c["verdict"] == FAILS
        ],
        charts=[chart for c in contracts if (chart := _chart(c["name"], c["losses"]))],
        lists={"Not judged": left_out},
    )


def _job_page(document: Document) -> Page:
    layouts = document["layouts"]
    return Page(
        headline=document["headline"],
        layouts=[layout["name"] for layout in layouts],
        verdicts={
            feature: [layout["verdict"] if feature in layout["features"] else None for layout in layouts]
            for feature in document["features"]
        },
        errors={layout["name"]: layout["worst_share_of_bound"] for layout in layouts if _has_error_figure(layout)},
        savings=document["savings"],
        failures=[
            Failure(layout["name"], _location(layout["mismatch"]), layout["mismatch"]["message"], document["replay"])
            for layout in layouts
            if layout["mismatch"]
        ],
        charts=[chart for layout in layouts if (chart := _chart(layout["name"], layout["losses"]))],
        lists={
            "Why the verdict is partial": document["partial"],
            "Not run": [f"{layout['name']}: {layout['message']}" for layout in layouts if layout["message"]],
            "What was shrunk": [
                f"{layout['name']}: " + ", ".join("{what} {full} to {small}".format(**row) for row in layout["shrunk"])
                for layout in layouts
                if layout["shrunk"]
            ],
            "Flags that are not modelled": ["{flag}: {reason}".format(**f) for f in document["flags"]["not_modelled"]],
            "Notes": document["notes"],
        },
    )


def _faults_page(document: Document) -> Page:
    escaped = [fault for fault in document["faults"] if fault["verdict"] in ("missed", "invalid")]
    return Page(
        headline=document["headline"],
        faults=document["faults"],
        failures=[Failure(f["name"], None, f["message"] or f["symptom"], f["replay"]) for f in escaped],
    )


def _has_error_figure(result: Document) -> bool:
    return result["worst_share_of_bound"] is not None or result["verdict"] == "conforms"


def _location(mismatch: Document) -> str:
    return ", ".join(
        f"{key} {mismatch[key]}" for key in ("step", "rank", "module", "tensor") if mismatch[key] is not None
    )


def _chart(title: str, curves: Mapping[str, Sequence[float | None]]) -> Chart | None:
    values = [value for curve in curves.values() for value in curve if value is not None]
    steps = max(map(len, curves.values()), default=0)
    if not values or steps < 2:
        return None
    lowest, highest = min(values), max(values)
    points = {
        name: " ".join(
            f"{100 * step / (steps - 1):.1f},{100 * (highest - value) / (highest - lowest or 1):.1f}"
            for step, value in enumerate(curve)
            if value is not None
        )
        for name, curve in curves.items()
    }
    return Chart(title, points, lowest, highest, steps)
