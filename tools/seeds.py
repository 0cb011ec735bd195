"""Runs the gate under many seeds, and says how close it came to each bound: `seeds.py FOLDER [options of the gate]`.

Each seed's report is kept in FOLDER, and a seed that has its verdict there is not run again.
"""

import argparse
import json
import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from conformance.report.model import CONFORMS, FAILS
from conformance.run.settings import positive_integer
from conformance.system.foreground import run_to_end

Document = dict[str, Any]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=positive_integer, default=30, metavar="N", help="seeds 1 to N (default: 30)")
    options, gate_options = parser.parse_known_args(arguments)
    reports = []
    for seed in range(1, options.seeds + 1):
        path = options.folder / f"seed-{seed}.json"
        if not finished(path):
            command = [sys.executable, "-m", "conformance", *gate_options, "--seed", str(seed), "--json", str(path)]
            run_to_end(command, dict(os.environ))
        if (report := finished(path)) is None:
            parser.exit(2, f"seed {seed} got no verdict\n")
        reports.append(report)
    if len(set(map(scope, reports))) > 1:
        parser.exit(2, f"{options.folder} mixes implementations, devices, depths or contracts: give each a folder\n")
    print(summary(reports))
    return int(any(report["verdict"] == FAILS for report in reports))


def finished(path: Path) -> Document | None:
    report: Document = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    return report if report.get("verdict") in (CONFORMS, FAILS) else None


def scope(report: Document) -> tuple[object, ...]:
    """What a run set out to judge. --only and --max-ranks show in its contracts."""
    names = [c["name"] for c in report["contracts"] if "--max-ranks" not in (c["message"] or "")]
    return report["impl"], report["device"], report["depth"], frozenset(names)


def summary(reports: list[Document]) -> str:
    closest: dict[str, list[float]] = defaultdict(list)
    for report in reports:
        for rule, share in closest_by_rule(report).items():
            closest[rule].append(share)
    lines = ["| Bound | Closest of a seed: median | Closest of all |", "|---|---|---|"]
    for rule, shares in sorted(closest.items()):
        lines.append(f"| {rule} | {statistics.median(shares):.4f} | {max(shares):.4f} |")
    contracts = [contract for report in reports for contract in report["contracts"]]
    passed = sum(report["verdict"] == CONFORMS for report in reports)
    cases = sum(contract["cases"] for contract in contracts)
    lines += ["", f"{passed} of {len(reports)} seeds conform on {reports[0]['device']}, over {cases:,} cases."]
    lines += [f"fails: {contract['replay']}" for contract in contracts if contract["verdict"] == FAILS]
    return "\n".join(lines)


def closest_by_rule(report: Document) -> dict[str, float]:
    closest: dict[str, float] = {}
    for contract in report["contracts"]:
        for rule, share in contract["share_by_rule"].items():
            closest[rule] = max(share, closest.get(rule, 0.0))
    return closest


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
