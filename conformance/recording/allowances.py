"""Every threshold of `compare`, beside its derivation.

A tensor may differ by its maker's own rounding, plus a multiple of the measured difference of what it was made from.
So the allowance grows with depth and with drift exactly as far as the two runs show that it must. It is asked twice:
of the norm of the difference, and of the ratio of the norms. Rounding hardly moves the second, so an error of scale
shows far below the noise.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from conformance.recording.readings import Reading

# u. In fp32 the order of a sum matters more than the last rounding: 16,384 terms wander by 128 times 2^-24.
_ROUNDOFF = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "tf32": 2.0**-11}
FINEST = 2.0**-17
# Fingerprints are summed in fp32, which leaves them a few times 2^-24 apart when the shards differ.
EXACT = 2.0**-19


def roundoff(formats: Iterable[str], finest: float = FINEST) -> float:
    return max(finest, *(_ROUNDOFF.get(name, 0.0) for name in formats), 0.0)


class Rule(NamedTuple):
    # In u. One rounding has an RMS error of 0.42 u, and n of them in the two runs together sqrt(n) times that.
    roundings: float
    # Of the sources' error, and of their error of scale.
    gain: float
    scale_gain: float


# One run hands on the very tensor that it got, and the other does something to it.
HANDED_ON = Rule(1.75, 1.25, 1.25)
# A linear layer, convolution, embedding or norm. A norm written out in 16 bits rounds six times, a fused one once, and
# a sum over 8 ranks seven times more: 1.6 u. Errors of random direction pass through with a gain of 1.
LAYER = Rule(1.75, 3, 1.5)
# An activation, or a residual sum. A square doubles an error.
POINTWISE = Rule(1.75, 4, 3)
# Any other code, such as attention, whose eager form rounds the scores, the probabilities and the rotated queries.
CODE = Rule(4, 4, 3)
# Backward subtracts nearly equal terms: a norm removes two components of its gradient, and a softmax one.
LAYER_BACKWARD, POINTWISE_BACKWARD, CODE_BACKWARD = Rule(1.75, 4, 2), Rule(2, 8, 4), Rule(8, 8, 4)
# A loss subtracts the target, so its gradient shrinks as the model learns while the error of the output stays.
LOSS = Rule(16, 60, 4)
# Sums over all tokens. Some kernels keep those of vectors and embeddings in 16 bits.
MATRIX_GRADIENT, OTHER_GRADIENT = Rule(2, 6, 3), Rule(16, 12, 4)
# Drift lies along the inputs that caused it, so it weighs more than an error of random direction.
WEIGHT_GAIN = 2.0
# It is the same for every token, so this share of it may act as a scale.
WEIGHT_SCALE_GAIN = 0.5
# What passed before may come again, and may have grown by this much. It fades by a tenth with each step.
GROWTH, SCALE_GROWTH, MEMORY = 2.0, 3.0, 0.9

# A constant that is rounded to the dtype, such as 1 / sqrt(d), scales a whole tensor by up to u.
SCALE_ROUNDINGS = 1.5
# The share of a difference that lies along the tensor by chance, where its rows are alike. In rows of n numbers it is
# 1 / sqrt(n) on average, so narrow ones get a multiple of that.
SCALE_SHARE_OF_NOISE, _NARROW = 0.3, 2.5
# Of an error, where the rules above leave a margin besides, and of a scale, which chance exceeds once in 2 million.
STANDARD_ERRORS, SCALE_STANDARD_ERRORS = 3.0, 5.0
_SOURCE_STANDARD_ERRORS = 2.0
# On fewer numbers, an error is one of scale for all that is multiplied by them.
_FEW = 64

# A router's error e flips about this many times e of its tokens, at 64 experts. A flip changes a token outright.
FLIPS_PER_ERROR = 16
# With fewer flips than this expected in a bucket, two that undo each other there are not to be feared.
UNSEEN_FLIPS = 1.0
# Such jumps are left out: thrice the expected number of buckets, and these.
_SPARE_JUMPS = 4

# An error from which a tensor counts as another one, and from which on nothing later can be told from drift.
GROSS, DRIFTED = 0.3, 0.1
# A mask that drops a share p differs from another by sqrt(2p): 4% at p = 0.001.
LEAST_DROPOUT_ERROR = 0.03

# Adam's first updates are signs, and an error e flips e / pi of them: the update differs by 1.1 sqrt(e).
UPDATE_GAIN = 4.0
# Optimizers that orthogonalize in bf16 turn any difference into one of this size.
UPDATE_FLOOR = 0.02
# Of the weight: decay and step round it once each, in both runs, before and after.
UPDATE_ROUNDINGS = 2.0
# Of the update, whose moments may have the weight's dtype.
OPTIMIZER_ROUNDINGS = 8.0


def update_drift(gradient_error: float, is_vector: bool) -> float:
    """Where part of a bias has no gradient on paper, as a key's, Adam blows the noise there up to whole steps."""
    if not gradient_error:
        return 0.0
    return max(UPDATE_GAIN * math.sqrt(gradient_error) + UPDATE_FLOOR, 2.0 * is_vector)


class Sources(NamedTuple):
    """The largest differences among what a tensor was made from."""

    error: float = 0.0
    scale: float = 0.0
    # In single rows.
    peak: float = 0.0


def largest(sources: Iterable[Sources]) -> Sources:
    return Sources(*map(max, zip(Sources(), *sources, strict=True)))


def as_source(reading: Reading) -> Sources:
    error = reading.error * chance(_SOURCE_STANDARD_ERRORS, reading.freedom)
    scale = reading.error if reading.pair.elements < _FEW else abs(reading.scale)
    # The worst of 128 buckets reads up to 2.5 times the RMS by chance alone.
    return Sources(error, scale, max(error, reading.peak / 2.5))


class Allowance(NamedTuple):
    error: float
    scale: float
    # The share of rows that may jump, as where a router chooses or a ReLU's gradient switches, and what all of those
    # jumps may come to.
    jumping: float = 0.0
    jumps: float = 0.0


def allowance(rule: Rule, u: float, sources: Sources, earlier: Sources, amplification: float = 1.0) -> Allowance:
    error = amplification * math.hypot(rule.roundings * u, rule.gain * sources.error)
    scale = math.hypot(SCALE_ROUNDINGS * u, rule.scale_gain * sources.scale)
    return Allowance(max(error, GROWTH * earlier.error), max(scale, SCALE_GROWTH * earlier.scale))


class Shares(NamedTuple):
    """Of the allowance. Above 1, rounding does not explain the difference."""

    error: float
    scale: float
    # The limits themselves.
    allowed_error: float
    allowed_scale: float

    @property
    def worst(self) -> float:
        return max(self.error, self.scale)


def shares(reading: Reading, allowed: Allowance) -> Shares:
    error, limit = reading.error, allowed.error
    if allowed.jumping:
        rows = reading.pair.elements / reading.pair.columns
        hit = -reading.buckets * math.expm1(-allowed.jumping * rows / max(reading.buckets, 1))
        left_out = int(3 * hit + _SPARE_JUMPS)
        if left_out <= reading.buckets * 0.75:
            error = float(reading.errors[-1 - left_out])
        else:
            limit += allowed.jumps + 2 * math.sqrt(_SPARE_JUMPS / reading.pair.elements * reading.pair.columns)
    limit *= chance(STANDARD_ERRORS, reading.freedom)
    # Few buckets cannot tell their own spread.
    unsure = reading.noise / math.sqrt(min(reading.pair.elements, 16 * max(reading.buckets, 1)))
    spread = SCALE_STANDARD_ERRORS * max(reading.scale_error, unsure)
    along = max(SCALE_SHARE_OF_NOISE, _NARROW / math.sqrt(reading.pair.columns) if reading.pair.point.kind else 0)
    scale_limit = math.hypot(allowed.scale, spread, along * reading.noise) + reading.noise**2
    # A handful of numbers has no scale apart from its error.
    scale_limit = max(scale_limit, limit) if reading.pair.elements < _FEW else scale_limit
    return Shares(error / limit, abs(reading.scale) / scale_limit, limit, scale_limit)


def is_scaled(reading: Reading) -> bool:
    """Whether one tensor is mostly a multiple of the other."""
    return abs(reading.scale) > max(reading.noise / 2, SCALE_STANDARD_ERRORS * reading.scale_error)


def chance(standard_errors: float, freedom: float) -> float:
    """A norm that is estimated from n projections is off by a factor whose logarithm spreads by 1 / sqrt(2n)."""
    return math.exp(standard_errors / math.sqrt(2 * freedom))
