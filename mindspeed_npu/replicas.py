"""Numbers the moments at which the ranks of a group must hold the same bits."""

from collections import Counter
from weakref import WeakKeyDictionary

from torch.distributed import ProcessGroup

_counts: WeakKeyDictionary[ProcessGroup, Counter[str]] = WeakKeyDictionary()


def next_number(group: ProcessGroup, series: str) -> int:
    """0, 1, 2 and so on. Counting goes on unobserved, so ranks that begin to observe at different times still agree."""
    counts = _counts.setdefault(group, Counter())
    counts[series] += 1
    return counts[series] - 1
