"""Scores `mindspeed-verify compare`: prints each case that it gets wrong, then the totals."""

import argparse
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import torch

from conformance.run.settings import positive_integer
from tools.score_compare import faults
from tools.score_compare.legal import IN_PRETRAINED, LEGAL
from tools.score_compare.scoring import QUIET, RIGHT, Outcome, Scorer

_FAULTS = {"reported faults": faults.REPORTED, "errors of 1 to 5%": faults.LADDER, "other causes": faults.CAUSES}
_PRETRAINED_FAULTS = {"errors of 1%": faults.IN_PRETRAINED}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.score_compare", description=__doc__)
    add = parser.add_argument
    add("--first-seed", type=int, default=1, metavar="N")
    add("--seeds", type=positive_integer, default=30, metavar="N", help="for each legal change (%(default)s)")
    add("--fault-seeds", type=positive_integer, default=1, metavar="N", help="for each fault (%(default)s)")
    add("--only", default="", metavar="TEXT", help="the cases whose group or name holds this")
    add("--pretrained", action="store_true", help="download SmolLM2-135M, and run its few cases instead")
    add("--keep", type=Path, metavar="FOLDER", help="an existing folder to leave the recordings in")
    options = parser.parse_args()
    torch.set_num_threads(1)
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as scratch:
        for group, outcome in _outcomes(Scorer(options.keep or Path(scratch)), options):
            totals[group].update({outcome.verdict: 1, "routing flips": outcome.flips})
            if outcome.verdict not in (RIGHT, QUIET):
                print(f"{outcome.verdict.upper()}: {group}: {outcome.detail}", flush=True)
    for group, counts in totals.items():
        print(f"{group}: {', '.join(f'{count} {verdict}' for verdict, count in sorted(counts.items()) if count)}")


def _outcomes(scorer: Scorer, options: argparse.Namespace) -> Iterator[tuple[str, Outcome]]:
    first = options.first_seed
    titled, changes, steps = (_PRETRAINED_FAULTS, IN_PRETRAINED, 3) if options.pretrained else (_FAULTS, LEGAL, 10)
    for title, cases in titled.items():
        for amid_rounding, fault, seed in product((False, True), cases, range(first, first + options.fault_seeds)):
            group = f"{title}, {'amid rounding' if amid_rounding else 'alone'}"
            if options.only in f"{group}: {fault.name}":
                yield group, scorer.fault(fault, seed, amid_rounding)
    for seed, change in product(range(first, first + options.seeds), changes):
        if options.only in f"legal, {change.name}":
            yield f"legal, {change.name}", scorer.legal(change, seed, steps)


if __name__ == "__main__":
    main()
