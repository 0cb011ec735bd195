"""The report as JSON and as JUnit XML. docs/internals/formats.md specifies both."""

import json
import platform
import re
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from conformance.report.model import CONFORMS, FAILS, NOT_RUN, UNSUPPORTED, ContractResult, FeatureResult, Report
from conformance.report.terminal import conclusion, describe_saving

FORMAT_VERSION = 1

_PACKAGES = ("mindspeed-conformance", "torch", "torch-npu", "megatron-core", "numba", "hypothesis")
_ILLEGAL_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def as_document(report: Report) -> dict[str, Any]:
    return {
        "kind": "gate",
        **_about(report),
        "headline": conclusion(report),
        "versions": versions(),
        "against": asdict(report.settings.against) if report.settings.against else None,
        "stand_ins": report.stand_ins,
        "findings": [asdict(finding) for finding in report.findings],
        "features": [{**asdict(feature), "device": report.settings.device.label} for feature in report.features],
        "contracts": [_contract_fields(contract) for contract in report.contracts],
    }


def write_json(report: Report, path: Path) -> None:
    write_text(path, json.dumps(as_document(report), indent=2, allow_nan=False) + "\n")


def write_junit(report: Report, path: Path) -> None:
    root = ElementTree.Element("testsuites", name="mindspeed-verify", time=f"{report.seconds:.3f}")
    root.extend(_suite(report, feature) for feature in report.features)
    if report.verdict == NOT_RUN:
        _add_error(root, conclusion(report))
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    write_text(path, '<?xml version="1.0" encoding="utf-8"?>\n' + _ILLEGAL_IN_XML.sub("\ufffd", text) + "\n")


def _add_error(root: ElementTree.Element, message: str) -> None:
    """To a CI server, a file with only passes and skips is a success."""
    suite = ElementTree.SubElement(root, "testsuite", name="verdict", tests="1", failures="0", errors="1", skipped="0")
    case = ElementTree.SubElement(suite, "testcase", classname="verdict", name="the run has a verdict")
    ElementTree.SubElement(case, "error", message=message)


def _about(report: Report) -> dict[str, Any]:
    settings = report.settings
    return {
        "format_version": FORMAT_VERSION,
        "verdict": report.verdict,
        "incomplete": report.incomplete,
        "impl": settings.name,
        "device": settings.device.label,
        "chip": settings.device.chip,
        "depth": settings.depth,
        "seed": settings.seed,
        "seconds": round(report.seconds, 3),
    }


def _contract_fields(contract: ContractResult) -> dict[str, Any]:
    fields = asdict(contract)
    fields.update(fields.pop("evidence"), seconds=round(contract.seconds, 3))
    del fields["replay_token"], fields["left_out"], fields["flags"]
    return fields


def _suite(report: Report, feature: FeatureResult) -> ElementTree.Element:
    contracts = [contract for contract in report.contracts if feature.name in contract.features]
    suite = ElementTree.Element(
        "testsuite",
        name=feature.name,
        tests=str(len(contracts)),
        failures=str(sum(contract.verdict == FAILS for contract in contracts)),
        errors="0",
        skipped=str(feature.contracts_not_run),
        time=f"{sum(contract.seconds for contract in contracts):.3f}",
    )
    facts = {
        **_about(report),
        "verdict": feature.verdict,
        "names_not_judged": ", ".join(feature.names_not_judged) or None,
        "cases": feature.cases,
        "worst_share_of_bound": feature.worst_share_of_bound,
    }
    properties = ElementTree.SubElement(suite, "properties")
    savings = [("saving", describe_saving(saving)) for saving in feature.savings]
    for name, value in (*facts.items(), *savings, *((UNSUPPORTED, reason) for reason in feature.unsupported)):
        if value is not None:
            ElementTree.SubElement(properties, "property", name=name, value=str(value))
    for contract in contracts:
        case = ElementTree.SubElement(
            suite, "testcase", classname=feature.name, name=contract.name, time=f"{contract.seconds:.3f}"
        )
        if contract.verdict == FAILS:
            failure = ElementTree.SubElement(case, "failure", message=contract.evidence.smallest_case or FAILS)
            found = [finding.describe() for finding in report.findings if contract.name in finding.seen_by]
            failure.text = "\n".join([*found, str(contract.message), f"replay: {contract.replay}"])
        elif contract.verdict != CONFORMS:
            ElementTree.SubElement(case, "skipped", message=contract.message or contract.verdict)
    return suite


def versions() -> dict[str, str]:
    installed = {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed}


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="backslashreplace")
