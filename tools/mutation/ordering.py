"""The order in which a mutant meets its tests. It decides what fits into the time, and never what counts as a kill."""

import math
import re
from collections import Counter
from collections.abc import Mapping

from tools.mutation.reach import Reach, Test

# What it takes to collect and start a test, so that the tiniest do not always win.
_OVERHEAD_SECONDS = 0.1
# Tests that are alike tend to miss the same things: each adds this share to the price of the next.
_PENALTY_IN_FUNCTION, _PENALTY_IN_FILE = 0.5, 0.05

_EARLIER_KILL, _SHARED_WORD, _IMPORTS_IT = 2.0, 3.0, 12.0


def in_order(tests: set[Test], reach: Reach, file: str, change: str, kills: Mapping[Test, int]) -> list[Test]:
    """Cheap ones first, and those that are about `file`, are named after what changed, or have `kills` there."""
    devotion, importers = reach.devotion(file), reach.importers(file)
    usual = sum(devotion.get(test, 0) for test in tests) / max(len(tests), 1) or 1
    before, after = (_words(" ".join(re.findall(rf"^\{sign}.*", change, re.MULTILINE))) for sign in "-+")
    words = (before - after) | _words(file.rpartition("/")[2])

    def promise(test: Test) -> float:
        hints = _EARLIER_KILL * kills.get(test, 0) + _SHARED_WORD * len(words & _words(test.name))
        hints += _IMPORTS_IT * (test.file in importers)
        return (1 + hints) * math.sqrt(0.1 + devotion.get(test, 0) / usual)

    cost = {test: (reach.seconds[test] + _OVERHEAD_SECONDS) / promise(test) for test in tests}
    price: dict[Test, float] = {}
    alike: Counter[str] = Counter()
    for test in sorted(tests, key=lambda test: (cost[test], test)):
        penalty = 1 + _PENALTY_IN_FUNCTION * alike[test.function] + _PENALTY_IN_FILE * alike[test.file]
        price[test] = cost[test] * penalty
        alike.update([test.function, test.file])
    return sorted(price, key=price.__getitem__)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]{3,}", text))
