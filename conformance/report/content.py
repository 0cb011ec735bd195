"""What the page shows of each kind of JSON report."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from conformance.report.chart import Chart, chart_of
from conformance.report.model import CONFORMS, FAILS, UNSUPPORTED, combined_verdict
from conformance.run.tracebacks import error_line

Document = Mapping[str, Any]

_UNCAUGHT = ("missed", "invalid")


@dataclass(frozen=True)
class Cell:
    verdict: str
    detail: str = ""


@dataclass(frozen=True)
class WorstError:
    name: str
    verdict: str
    # None where no arithmetic was judged.
    share: float | None
    source: str = ""


@dataclass(frozen=True)
class Failure:
    title: str
    # Such as {"Smallest case": ...}; those that are None are not shown.
    texts: dict[str, str | None]
    replay: str
    traceback: str | None = None


@dataclass(frozen=True)
class Content:
    facts: dict[str, object]
    # What a reader must know before relying on the verdict.
    limits: list[str] = field(default_factory=list)
    layouts: list[str] = field(default_factory=list)
    # By feature, then layout. None where that layout does not apply.
    verdicts: dict[str, list[Cell | None]] = field(default_factory=dict)
    errors: list[WorstError] = field(default_factory=list)
    savings: list[Document] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    faults: list[Document] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    # The rows of a table, the first of them its head.
    shrunk: list[list[str]] = field(default_factory=list)
    # By title, then by reason: the names that it applies to.
    left_out: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def of_gate(document: Document) -> Content:
    contracts, features = document["contracts"], document["features"]
    sizes = sorted({contract["ranks"] for contract in contracts})
    judged = [contract for contract in contracts if contract["verdict"] in (CONFORMS, FAILS)]
    unjudged = [
        (c["message"] or "no result", c["name"])
        for c in contracts
        if c["verdict"] not in (CONFORMS, FAILS, UNSUPPORTED)
    ]
    unsupported = _by_reason([(reason, c["name"]) for c in contracts for reason in c.get("unsupported", ())])
    # What passed of these features says nothing about them.
    without_verdict = {f["name"]: f["verdict"] for f in features if f["verdict"] not in (CONFORMS, FAILS)}

    def cell(name: str, size: int) -> Cell | None:
        found = [c["verdict"] for c in contracts if name in c["features"] and c["ranks"] == size]
        return _cell([without_verdict.get(name, verdict) if verdict == CONFORMS else verdict for verdict in found])

    limits = [f"The run did not reach its end: {document['incomplete']}."] if document["incomplete"] else []
    limits += [f"{len(unjudged):,} of {len(contracts):,} contracts were not judged."] if unjudged else []
    limits += [f"Unsupported, and not judged: {'; '.join(sorted(unsupported))}."] if unsupported else []
    # A contract on several features would lend the rounding of one to those that only move data.
    groups = {f["name"]: [c for c in judged if c["features"] == [f["name"]]] for f in features}
    groups["features together"] = [contract for contract in judged if len(contract["features"]) > 1]
    return Content(
        facts={
            "Implementation": document["impl"],
            **({"Stand-ins": ", ".join(document["stand_ins"]) or "none"} if document.get("against") else {}),
            "Depth": document["depth"],
            "Contracts": f"{len(judged):,}",
            "Cases": f"{sum(contract['cases'] for contract in judged):,}",
        },
        limits=limits,
        layouts=[f"{size} rank{'s' * (size > 1)}" for size in sizes],
        verdicts={feature["name"]: [cell(feature["name"], size) for size in sizes] for feature in features},
        errors=[_worst_error(name, group) for name, group in groups.items() if group and name not in without_verdict],
        savings=[saving for feature in features for saving in feature["savings"]],
        charts=[chart for c in contracts if (chart := chart_of(c["name"], c["losses"]))],
        failures=[
            _failure(c["name"], {"Smallest case": c["smallest_case"]}, c["message"], c["replay"])
            for c in judged
            if c["verdict"] == FAILS
        ],
        left_out={
            "Contracts with unsupported cases": unsupported,
            "Contracts that were not judged": _by_reason(unjudged),
        },
        notes=[f"{what}: {n:,}" for what, n in sum((Counter(c["counts"]) for c in contracts), Counter[str]()).items()],
    )


def of_job(document: Document) -> Content:
    layouts, flags = document["layouts"], document["flags"]
    full = {row["what"]: row["full"] for layout in layouts for row in layout["shrunk"]}
    small = [{**full, **{row["what"]: row["small"] for row in layout["shrunk"]}} for layout in layouts]
    names, ran = [layout["name"] for layout in layouts], [layout for layout in layouts if not layout["message"]]
    verdicts = {
        feature: [Cell(layout["verdict"]) if feature in layout["features"] else None for layout in layouts]
        for feature in document["features"]
    }
    flips = sum(layout["routing_flips"] for layout in layouts)
    facts = {"World size": document["world_size"], "Ranks here": ", ".join(str(each["ranks"]) for each in layouts)}
    if against := document.get("against"):
        facts |= {"Judged": against["label"], "Stand-ins": ", ".join(document["stand_ins"]) or "none"}
    rounding = [f"Rounding: {difference}" for difference in document.get("rounding", ())]
    return Content(
        facts=facts,
        limits=[f"Not checked: {part}" for part in document["partial"]]
        + [f"{layout['name']} did not run: {layout['message']}" for layout in layouts if layout["message"]],
        layouts=names,
        # Which of MindSpeed's flags is at fault is for its findings to say.
        verdicts={"the job": [Cell(layout["verdict"]) for layout in layouts]}
        if against
        else verdicts or {"none: stock's save and resume": [Cell(layout["verdict"]) for layout in layouts]},
        errors=[WorstError(layout["name"], layout["verdict"], layout["worst_share_of_bound"]) for layout in ran],
        savings=document["savings"],
        charts=[chart for layout in layouts if (chart := chart_of(layout["name"], layout["losses"]))],
        failures=[
            _failure(layout["name"], {"First difference": _place(found)}, found["message"], document["replay"])
            for layout in layouts
            if (found := layout["mismatch"])
        ],
        shrunk=[["", "Your job", *names], *([what, full[what], *(column[what] for column in small)] for what in full)],
        left_out={
            "Flags": _by_reason(
                [(_why_not_modelled(flag), flag["flag"]) for flag in flags["not_modelled"]]
                + [("Passed over", flag) for flag in flags["passed_over"]]
                + [("Modelled", flag) for flag in flags["modelled"]]
            )
        },
        notes=[*document["notes"], *rounding, *([f"routing flips: {flips:,}"] if flips else [])],
    )


def of_faults(document: Document) -> Content:
    faults = document["faults"]
    devices = sorted({fault["device"] for fault in faults})

    def cell(feature: str, device: str) -> Cell | None:
        found = [f["verdict"] for f in faults if (f["feature"], f["device"]) == (feature, device)]
        worst = next((verdict for verdict in (*_UNCAUGHT, "caught", "not run") if verdict in found), None)
        return Cell(worst, f"{found.count(worst)} of {len(found)}") if worst else None

    unrun, hinted = (sum(f["verdict"] == "not run" for f in faults), sum(f["hinted"] for f in faults))
    return Content(
        facts={"Planted faults": len(faults), "Caught": sum(fault["verdict"] == "caught" for fault in faults)},
        limits=[f"{unrun} of {len(faults)} faults were not run."] if unrun else [],
        layouts=devices,
        verdicts={f["feature"]: [cell(f["feature"], device) for device in devices] for f in faults},
        faults=faults,
        failures=[
            Failure(f["name"], {"Symptom": f["symptom"], f"Why it is {f['verdict']}": _why_uncaught(f)}, f["replay"])
            for f in faults
            if f["verdict"] in _UNCAUGHT
        ],
        notes=[f"For {hinted} of the faults, a hint put the catching contract first."] if hinted else [],
    )


def _failure(title: str, where: dict[str, str | None], message: str, replay: str) -> Failure:
    if error := error_line(message):
        return Failure(title, {**where, "What went wrong": error}, replay, message)
    return Failure(title, {**where, "What went wrong": message}, replay)


def _cell(verdicts: list[str]) -> Cell | None:
    if not verdicts:
        return None
    verdict = combined_verdict(verdicts)
    return Cell(verdict, f"{verdicts.count(verdict)} of {len(verdicts)}")


def _worst_error(name: str, contracts: Sequence[Document]) -> WorstError:
    worst = max(contracts, key=lambda contract: contract["worst_share_of_bound"] or 0)
    share = worst["worst_share_of_bound"] or None
    return WorstError(name, combined_verdict([c["verdict"] for c in contracts]), share, worst["name"] if share else "")


def _by_reason(pairs: Sequence[tuple[str, str]]) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for reason, name in pairs:
        grouped[reason].append(name)
    return dict(grouped)


def _place(mismatch: Document) -> str:
    keys = ("step", "rank", "module", "tensor")
    return ", ".join(f"{key} {mismatch[key]}" for key in keys if mismatch[key] is not None)


def _why_not_modelled(flag: Document) -> str:
    effect = "Not modelled, so the verdict is partial" if flag["changes_computation"] else "Not modelled"
    return f"{effect}: {flag['reason']}" + (f". Did you mean {flag['suggestion']}?" if flag["suggestion"] else "")


def _why_uncaught(fault: Document) -> str:
    return str(fault["message"] or f"Contracts passed: {fault['contracts_run']}. Cases: {fault['cases']}.")
