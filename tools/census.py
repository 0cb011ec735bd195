"""Counts the launch scripts under a folder that `job` judges whole and that would start: `census.py FOLDER [--train]`.

A script counts if it names a pretraining or tuning program of Megatron's kind. None is executed.
"""

import argparse
import io
import json
import re
import tempfile
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from conformance.job.command import main as job

_TRAINS = re.compile(rb"(pretrain|posttrain)_(gpt|mamba|deepseek4)\.py")


def check(script: Path, *options: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as why:
        report = Path(folder, "report.json")
        job([*options, "--json", str(report), "--", f"@{script}"])
        return json.loads(report.read_text()) if report.exists() else {"verdict": "not run", "headline": why.getvalue()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--train", action="store_true", help="also run the check of each whole one, about a minute each"
    )
    arguments = parser.parse_args()
    counts = Counter[str]()
    for script in sorted(path for path in arguments.folder.rglob("*.sh") if _TRAINS.search(path.read_bytes())):
        plan = check(script, "--plan")
        outcome = {True: plan["verdict"], False: "would not start", None: "cannot be read"}[plan["starts"]]
        detail = next(iter(plan["refusals"] or plan["partial"]), "")
        if arguments.train and outcome == "whole":
            report = check(script)
            outcome, detail = f"whole, {report['verdict']}", report["headline"]
        counts[outcome] += 1
        print(f"{script.relative_to(arguments.folder)}: {outcome}{detail and ': '}{detail}", flush=True)
    print(f"Of {counts.total()} scripts: {', '.join(f'{count} {outcome}' for outcome, count in counts.most_common())}")


if __name__ == "__main__":
    main()
