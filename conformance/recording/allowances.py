"""Every threshold of `compare`, beside its derivation.

A tensor may differ by its maker's own rounding, plus a multiple of the measured difference of what it was made from.
So the allowance grows with depth and with drift exactly as far as the two runs show that it must. It is asked twice:
of the norm of the difference, and of the ratio of the norms. Rounding hardly moves the second, so an error of scale
shows far below the noise.

The roundings are counted. The gains are those of the formulas, widened until no tensor took more than 0.85 of its
allowance in about 90 legal pairs of 12 small models and SmolLM2-135M, on the CPU. `tools.score_compare` scores them.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from conformance.recording.readings import MEDIAN_ERROR, Reading

# u. In fp32 the order of a sum matters more than the last rounding: 16,384 terms wander by 128 times 2^-24.
_ROUNDOFF = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "tf32": 2.0**-11}
FINEST = 2.0**-17
# Fingerprints are summed in fp32, which leaves them a few times 2^-24 apart when the shards differ.
EXACT = 2.0**-19


def roundoff(formats: Iterable[str], finest: float = FINEST) -> float:
    return max([finest, *(_ROUNDOFF.get(name, 0.0) for name in formats)])


class Rule(NamedTuple):
    # In u. One rounding has an RMS error of 0.42 u, and n of them in the two runs together sqrt(n) times that.
    roundings: float
    # Of the sources' error, and of their error of scale.
    gain: float
    scale_gain: float


# One run hands on the very tensor that it got, and the other does something to it.
HANDED_ON = Rule(1.75, 1.25, 1.25)
# A linear layer, convolution or embedding. A sum over 8 ranks rounds eight times, and a bias twice more: 1.3 u. An
# error of random direction passes with a gain of 1, once the cancellation in the product is allowed for.
PRODUCT = Rule(1.75, 1.5, 1.5)
# Unless a few directions of the weight outweigh all others, as in a trained head. Errors then lie along the result,
# whose rows change in length by at least this share of their error, and pass with the gain of drift.
LOPSIDED_PRODUCT, _LOPSIDED = Rule(1.75, 2.5, 1.5), 0.25
# A norm, an activation or a residual sum. Written out in 16 bits they round six times, and a square doubles an error.
POINTWISE = Rule(1.75, 2.5, 2.5)
# Any other code, such as attention, whose eager form rounds the scores, the probabilities and the rotated queries.
CODE = Rule(3, 2.5, 3)
# Those errors grow with the scores, up to this size, at which the softmax has saturated.
SHARPEST = 30
# Backward subtracts nearly equal terms: a norm removes two components of its gradient, and a softmax one.
PRODUCT_BACKWARD, POINTWISE_BACKWARD, CODE_BACKWARD = Rule(1.75, 1.75, 1.5), Rule(1.75, 3, 3), Rule(5, 3, 4)
# A loss subtracts the target, so its gradient shrinks as the model learns while the error of the output stays.
LOSS = Rule(16, 60, 4)
# From equal weights it stays below this. Other labels give 1.4.
MOST_LOSS_ERROR = 0.6
# Sums over all tokens, of two factors that both have errors. Some kernels sum vectors and embeddings in 16 bits.
MATRIX_GRADIENT, OTHER_GRADIENT = Rule(1.75, 2, 2), Rule(12, 4, 3)
# Drift lies along the inputs that caused it, so it weighs more than an error of random direction.
WEIGHT_GAIN = 2.5
# So do the errors that it leaves in the activations.
DRIFT_GAIN = 1.3
# Drift is the same for every token, so this share of it may act as a scale.
WEIGHT_SCALE_GAIN = 0.5
# What passed before may come again, and may have grown by this much. It fades by a tenth with each step.
GROWTH, SCALE_GROWTH, MEMORY = 2.0, 3.0, 0.9

# A constant that is rounded to the dtype, such as 1 / sqrt(d), scales a whole tensor by up to u.
SCALE_ROUNDINGS = 1.5
# The share of a difference that lies along the tensor by chance. Drift is the same for all rows, so more of it does:
# 1 / sqrt(n) on average in rows of n numbers, of which narrow ones get a multiple.
_ALONG, _DRIFT_ALONG, _NARROW = 0.15, 0.3, 4.0
# The same for a gradient, as a share of its sources' error: all its rows sum the same tokens.
GRADIENT_ALONG, GRADIENT_DRIFT_ALONG = 0.5, 1.0
# Of an error, where the rules above leave a margin besides, and of a scale, which chance exceeds once in 2 million.
STANDARD_ERRORS, SCALE_STANDARD_ERRORS = 3.0, 5.0
_SOURCE_STANDARD_ERRORS = 2.5
# On fewer numbers, an error is one of scale for all that is multiplied by them.
_FEW = 64

# A router's error e flips about this many times e of its tokens, at 64 experts. A flip changes a token outright.
FLIPS_PER_ERROR = 16
# With fewer flips than this expected in a bucket, two that undo each other there are not to be feared.
UNSEEN_FLIPS = 1.0
# Such jumps are left out: the expected number of buckets, three standard deviations more, and these.
_SPARE_JUMPS = 3

# An error from which a tensor counts as another one, and from which on nothing later can be told from drift.
GROSS, DRIFTED = 0.3, 0.2
# A mask that drops a share p differs from another by sqrt(2p): 4% at p = 0.001.
LEAST_DROPOUT_ERROR = 0.03

# Adam's first updates are signs, and an error e flips e / pi of them: the update differs by 1.1 sqrt(e).
UPDATE_GAIN = 3.0
# That is the mean, but signs flip whole. However small the error, this many may, in as many weights of one step.
SPARE_FLIPS = 3
# Other optimizers may orthogonalize in bf16, which turns any difference into one of this size.
_UPDATE_FLOOR = 0.02
# Of the weight: decay and step round it once each, in both runs, before and after.
UPDATE_ROUNDINGS = 2.0
# The RMS error of one, in u.
ONE_ROUNDING = 0.42
# Of the update, whose moments may have the weight's dtype.
OPTIMIZER_ROUNDINGS = 8.0


def update_drift(gradient_error: float, flipped: float, is_vector: bool, optimizer: str) -> float:
    """Where part of a bias has no gradient on paper, as a key's, Adam blows the noise there up to whole steps."""
    if not gradient_error:
        return 0.0
    floor = 0.0 if "Adam" in optimizer or "SGD" in optimizer else _UPDATE_FLOOR
    whole_flips = 0.0 if "SGD" in optimizer else 2 * math.sqrt(flipped)
    return max(math.hypot(UPDATE_GAIN * math.sqrt(gradient_error), whole_flips) + floor, 2.0 * is_vector)


class Sources(NamedTuple):
    """The largest differences among what a tensor was made from."""

    error: float = 0.0
    scale: float = 0.0
    # In single rows, which may weigh more in backward than they did in forward.
    peak: float = 0.0
    # The part of the error that is in a few rows.
    jumps: float = 0.0


def largest(sources: Iterable[Sources]) -> Sources:
    return Sources(*map(max, zip(Sources(), *sources, strict=True)))


def as_source(reading: Reading) -> Sources:
    error = max(reading.error, reading.noise)
    # A few projections fall short far more often than they overshoot.
    freedom = max(reading.freedom, 2)
    error *= chance(_SOURCE_STANDARD_ERRORS, freedom) * math.exp(_SOURCE_STANDARD_ERRORS**2 / 3 / freedom)
    scale = reading.error if reading.pair.elements < _FEW else abs(reading.scale)
    # Summed over the samples, a few rows look like all.
    even = 0 if reading.pair.is_unsigned else 1.5 * math.hypot(reading.noise, reading.scale)
    # The worst of 128 buckets reads up to 4 times the RMS by chance alone.
    return Sources(error, scale, max(error, reading.peak / 4), math.sqrt(max(reading.error**2 - even**2, 0)))


class Allowance(NamedTuple):
    error: float
    scale: float
    has_drifted: bool = False
    # The share of rows that may jump, and what all those jumps may come to.
    jumping: float = 0.0
    jumps: float = 0.0

    def with_flips(self, error: float, reading: Reading, seen: float = math.inf) -> "Allowance":
        """Whatever the number of experts, flips come to at most 1.6 sqrt(error): the more there are, the smaller."""
        spare = 2 * _SPARE_JUMPS / reading.pair.rows
        return self._replace(jumping=min(FLIPS_PER_ERROR * error, seen), jumps=math.sqrt(6 * error + spare))

    def with_kinks(self, error: float, reading: Reading) -> "Allowance":
        """A ReLU's gradient switches in about as large a share of the elements as its input's error."""
        spare = 50 * _SPARE_JUMPS / reading.pair.elements
        return self._replace(jumping=4 * reading.pair.columns * error, jumps=math.sqrt(4 * error + spare))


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
        hit = -reading.buckets * math.expm1(-allowed.jumping * reading.pair.rows / max(reading.buckets, 1))
        left_out = int(hit + 3 * math.sqrt(hit) + _SPARE_JUMPS + 1)
        if left_out <= reading.buckets * 0.75:
            error = float(reading.errors[-1 - left_out])
        else:
            limit += allowed.jumps
    limit *= chance(STANDARD_ERRORS, reading.freedom)
    # Few buckets cannot tell their own spread.
    unsure = reading.noise / math.sqrt(min(reading.pair.elements, 16 * max(reading.buckets, 1)))
    spread = SCALE_STANDARD_ERRORS * max(reading.scale_error, unsure)
    narrow = _NARROW / math.sqrt(reading.pair.columns) if reading.pair.point.kind else 0
    along = max(_DRIFT_ALONG, narrow) if allowed.has_drifted else _ALONG
    scale_limit = math.hypot(allowed.scale, spread, along * reading.noise) + reading.noise**2
    # A handful of numbers has no scale apart from its error, and nor has a tensor that is 0 on paper.
    if limit > 1 or reading.pair.elements < _FEW:
        scale_limit = math.inf if limit > 1 else max(scale_limit, limit)
    return Shares(error / limit, abs(reading.scale) / scale_limit, limit, scale_limit)


def flipped(choices: Reading) -> float:
    """The share of tokens for which a router chose otherwise, from the buckets that show none. One more may hide."""
    hit = (int((choices.errors > 0).sum()) + 1) / max(choices.buckets, 1)
    return -math.log1p(-hit) * choices.buckets / choices.pair.rows if hit < 1 else math.inf


def is_lopsided(reading: Reading) -> bool:
    """An error of random direction changes the length of a row of n numbers by 1 / sqrt(n) of itself."""
    lengths = reading.scale_error * math.sqrt(reading.pair.rows) / MEDIAN_ERROR
    return lengths > _LOPSIDED * reading.noise and _LOPSIDED * math.sqrt(reading.pair.columns) > _NARROW


def is_scaled(reading: Reading) -> bool:
    """Whether one tensor is mostly a multiple of the other."""
    return abs(reading.scale) > max(reading.noise / 2, SCALE_STANDARD_ERRORS * reading.scale_error)


def chance(standard_errors: float, freedom: float) -> float:
    """A norm that is estimated from n projections is off by a factor whose logarithm spreads by 1 / sqrt(2n)."""
    return math.exp(standard_errors / math.sqrt(2 * freedom))
