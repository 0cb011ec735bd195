"""Records the two runs of a case, asks the command, and judges its answer."""

import contextlib
import io
import json
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from conformance import cli
from tools.score_compare.faults import Fault
from tools.score_compare.legal import ROUNDING, Legal
from tools.score_compare.models import Recipe
from tools.score_compare.training import Edit, Routing, flips, train

RIGHT, QUIET = "right", "quiet"


@dataclass(frozen=True)
class Outcome:
    verdict: str
    # The case, and what the command printed.
    detail: str
    flips: int = 0


class Scorer:
    """Keeps recordings under `folder`. Cases with the same first run share it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._baselines: dict[object, tuple[Path, Routing]] = {}

    def fault(self, fault: Fault, seed: int, amid_rounding: bool) -> Outcome:
        edits = [*([(1, ROUNDING)] if amid_rounding else []), (fault.step, fault.edit)]
        status, mismatch, detail, _ = self._compare(fault.recipe, seed, fault.step + 1, fault.setup, edits)
        return Outcome(judge(fault, status, mismatch), f"{fault.name}: {detail}")

    def legal(self, change: Legal, seed: int, steps: int) -> Outcome:
        recipe = change.recipes[seed % len(change.recipes)]
        status, _, detail, flipped = self._compare(recipe, seed, steps, change.setup, [(1, change.edit)])
        return Outcome({0: QUIET, 1: "false alarm"}.get(status, "refused"), detail, flipped)

    def _compare(
        self, recipe: Recipe, seed: int, steps: int, setup: tuple[Edit, ...], edits: list[tuple[int, Edit]]
    ) -> tuple[int, Any, str, int]:
        shared = [(1, edit) for edit in setup]
        key = repr(recipe), seed, steps, setup
        if key not in self._baselines:
            self._baselines[key] = self._record(recipe, seed, steps, shared)
        a, routing_a = self._baselines[key]
        b, routing_b = self._record(recipe, seed, steps, [*shared, *edits])
        report, printed = b.with_suffix(".json"), io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            status = cli.main(["compare", str(a), str(b), "--json", str(report)])
        mismatch = json.loads(report.read_text())["mismatch"] if status == 1 else None
        detail = f"{recipe.architecture}, seed {seed}, {a.name} {b.name}: {printed.getvalue()}"
        return status, mismatch, detail, flips(routing_a, routing_b)

    def _record(self, recipe: Recipe, seed: int, steps: int, edits: list[tuple[int, Edit]]) -> tuple[Path, Routing]:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        return folder, train(recipe, seed, steps, edits, folder)


def judge(fault: Fault, status: int, mismatch: Any) -> str:
    if status != 1:
        return "missed" if status == 0 else "refused"
    if not fault.step <= mismatch["step"] <= fault.step + fault.in_update:
        return "wrong step"
    if not any(fnmatchcase(mismatch["module"], pattern) for pattern in fault.modules):
        return "wrong module"
    return RIGHT if mismatch["cause"] in fault.causes else "wrong cause"
