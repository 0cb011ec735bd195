"""What two fingerprints say about the difference of their tensors. All errors are shares of the tensors' own size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from conformance.locate import Phase
from conformance.recording.pairing import Pair, Values

# Squares that fp32 holds without underflow.
_NEGLIGIBLE = 1e-32
# The square of bf16's roundoff.
_ROUNDED_AWAY = 2.0**-16
# A bucket's squares, as shares of the upper quartile.
_FAINT, _HEAVIEST = 1e-3, 8
# A normal variable's standard deviation over its median absolute deviation, and a median's error over a mean's.
DEVIATION, MEDIAN_ERROR = 1.483, 1.253


@dataclass(frozen=True)
class Reading:
    pair: Pair
    # In each run.
    finite: tuple[bool, bool]
    # `errors[-1 - n]` is the error without the n worst buckets.
    errors: Values
    norms: tuple[float, float]
    # The norm of the difference.
    error: float
    # In the worst bucket.
    peak: float
    # The logarithm of the second tensor's size over the first's, as the median of the buckets, and its standard error.
    scale: float
    scale_error: float
    # The median bucket's error once that scale is taken out.
    noise: float
    # Buckets that hold something, and the independent numbers that the errors are estimated from.
    buckets: float
    freedom: float

    @property
    def rms(self) -> float:
        return float(max(self.norms) / self.pair.elements**0.5)


def read(pairs: Sequence[Pair], factor: float = 1.0) -> list[Reading]:
    """The second run's tensors are first divided by `factor`."""
    if not pairs:
        return []
    first, second = (np.stack([pair.sums[run] for pair in pairs]) for run in (0, 1))
    finite = [np.isfinite(run).reshape(len(run), -1).all(axis=1).reshape(-1) for run in (first, second)]
    first, second = (np.where((finite[0] & finite[1])[:, None, None], run, 0) for run in (first, second))
    projections = first.shape[1] - 1
    one, other = first[:, :-1], second[:, :-1] / factor
    squares = np.abs(first[:, -1]), np.abs(second[:, -1]) / factor**2
    is_partial = np.array([pair.is_partial for pair in pairs])[:, None]

    larger = np.maximum(*squares)
    filled = larger > _NEGLIGIBLE
    # Most rows of a gradient may be 0 on paper, as a router's are when it sends all tokens to the same experts.
    floors = np.array([_ROUNDED_AWAY * (pair.point.phase == Phase.GRADIENTS) for pair in pairs])
    real = filled & (larger > (floors * larger.max(1))[:, None])
    buckets, upper = filled.sum(1), _quantile(larger, real, 0.75)[:, None]
    # Samples that are summed without signs add up what they have in common, and their errors do the same.
    coherence = np.maximum(_power(one).sum(1), _power(other).sum(1)) / np.maximum(larger.sum(1), _NEGLIGIBLE)
    has_no_signs = np.array([pair.is_unsigned for pair in pairs])
    sizes = np.maximum(larger * np.where(has_no_signs, np.maximum(coherence, 1), 1)[:, None], _NEGLIGIBLE)

    # No difference is smaller than that of the norms.
    least = np.where(is_partial, 0, np.square(np.sqrt(squares[1]) - np.sqrt(squares[0])))
    differences = np.where(filled, np.maximum(_power(other - one), least), 0)
    peak = np.sqrt((differences / np.maximum(sizes, _median(sizes, filled)[:, None] + _NEGLIGIBLE)).max(1))
    # Trained models have a few tokens that outweigh all others, until a norm evens them out.
    weights = np.minimum(_HEAVIEST * upper / np.maximum(larger, _NEGLIGIBLE), 1)
    differences, larger = differences * weights, larger * weights
    errors = np.sqrt(np.sort(differences).cumsum(1) / np.maximum((sizes * weights).sum(1, keepdims=True), _NEGLIGIBLE))

    ratios = np.where(
        is_partial, 0, np.log(np.maximum(squares[1], _NEGLIGIBLE) / np.maximum(squares[0], _NEGLIGIBLE)) / 2
    )
    # Rows that are 0 on paper hold rounding errors alone, and have no scale.
    filled &= larger > _FAINT * upper
    scale = _median(ratios, filled)
    scale_error = (
        DEVIATION
        * MEDIAN_ERROR
        * _median(np.abs(ratios - scale[:, None]), filled)
        / np.sqrt(np.maximum(filled.sum(1), 1))
    )
    shift = np.exp(scale)[:, None, None]
    noise = np.sqrt(_median(_power(other / np.maximum(shift, 1) - one * np.minimum(shift, 1)) / sizes, filled))

    # A few large buckets tell no more than their own number. The estimates' own scatter is not unevenness.
    weighty = np.minimum(_count_of_large(larger), _count_of_large(differences) * (1 + 2 / projections))
    freedom = np.clip(
        weighty * np.minimum(projections, [pair.columns for pair in pairs]),
        1,
        [max(pair.elements, 1) for pair in pairs],
    )
    norms = [np.sqrt(run.sum(1)) for run in squares]
    figures = np.stack([*norms, errors[:, -1], peak, scale, scale_error, noise, buckets, freedom], 1).tolist()
    return [
        Reading(pair, (bool(finite[0][row]), bool(finite[1][row])), errors[row], (own[0], own[1]), *own[2:])
        for row, (pair, own) in enumerate(zip(pairs, figures, strict=True))
    ]


def norm(projections: Values) -> float:
    """Of the tensor that has these projections."""
    return float(np.sqrt(_power(projections).sum()))


def _count_of_large(squares: Values) -> Values:
    shares = (squares + _NEGLIGIBLE**2) / (squares + _NEGLIGIBLE**2).sum(1, keepdims=True)
    count: Values = 1 / np.square(shares).sum(1)
    return count


def _power(projections: Values) -> Values:
    """Each bucket's sum of squares, as its projections estimate it."""
    power: Values = np.square(projections).sum(-2)
    return power


def _median(values: Values, valid: NDArray[np.bool_]) -> Values:
    """Of each row's valid values, or 0."""
    ordered, count = np.sort(np.where(valid, values, np.inf)), valid.sum(1, keepdims=True)
    middle = np.take_along_axis(ordered, np.concatenate([(count - 1) // 2, count // 2], 1), 1)
    median: Values = np.where(count > 0, middle, 0).mean(1)
    return median


def _quantile(values: Values, valid: NDArray[np.bool_], share: float) -> Values:
    """The one below, where it falls between two."""
    ordered, count = np.sort(np.where(valid, values, np.inf)), valid.sum(1, keepdims=True)
    found: Values = np.where(count > 0, np.take_along_axis(ordered, (share * (count - 1)).astype(int), 1), 0)[:, 0]
    return found
