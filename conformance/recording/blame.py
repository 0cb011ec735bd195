"""Which rank's part of a tensor makes the sum differ from a run that has no such parts."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

# [projections + 1, buckets]
Values = NDArray[np.float64]

# The share of a difference that must lie along one part, for that part to count as scaled.
_ALONG = 0.9
# A part that holds less of it, in the buckets where it has anything, did not make it.
_HELD = 0.5
_TINY = 1e-300


def culprit(parts: Mapping[int, Values], expected: Values) -> int:
    """Exact for a part that is scaled, zero, not finite or alone in its rows. Otherwise the likeliest."""
    for rank, part in parts.items():
        if not np.isfinite(part).all():
            return rank
    difference = np.sum(list(parts.values()), 0) - expected
    if not np.isfinite(difference).all():
        return min(parts)
    error, growth = difference[:-1], difference[-1].sum()
    power = np.square(error).sum() + _TINY
    along = {rank: (part[:-1] * error).sum() for rank, part in parts.items()}
    powers = {rank: np.square(part[:-1]).sum() + _TINY for rank, part in parts.items()}
    best = max(parts, key=lambda rank: along[rank] ** 2 / powers[rank])
    if along[best] ** 2 / powers[best] > _ALONG * power:
        return best
    if growth < 0 and (zeros := [rank for rank, part in parts.items() if not part.any()]):
        return zeros[0]

    def misfit(rank: int) -> tuple[bool, float]:
        """Without the error, the culprit's projections must shrink as its squares do."""
        squares = parts[rank][-1]
        expected_along = (power + growth * powers[rank] / (squares.sum() + _TINY)) / 2
        return np.square(error[:, squares > 0]).sum() < _HELD * power, abs(along[rank] - expected_along)

    return min(parts, key=misfit)
