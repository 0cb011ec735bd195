"""Every threshold of the gate, beside its derivation. No contract carries its own."""

import math

import torch

# Arithmetic, element by element


def unit_roundoff(dtype: torch.dtype) -> float:
    """u: rounding to nearest moves a normal value by at most this share of itself (2^-8 for bf16)."""
    return torch.finfo(dtype).eps / 2


# Kernels sum and evaluate in fp32. K terms summed in any order err by at most K times this, of the sum of magnitudes.
WORKING_DTYPE = torch.float32
WORKING_ROUNDOFF = unit_roundoff(WORKING_DTYPE)

# exp, erf, rsqrt and division come from vector libraries, which promise 1 to 4 ulp. An ulp is at most 2u.
LIBRARY_ROUNDINGS = 8
# Fused attention takes a faster exponential. That of torch's CPU kernel promises 20 ulp.
SOFTMAX_EXP_ROUNDINGS = 40

# A norm that is not stored in 16 bits leaves its ones a few fp32 roundings off, so a sum of their multiples is only
# nearly an integer. Over 8,201 terms, partial sums below 512 lose at most 0.13; a lost term moves the sum by 1.
INTEGER_SUM_SLACK = 0.25


def underflow_floor(dtype: torch.dtype) -> float:
    """The absolute error of a rounding near zero.

    Matrix units flush bf16 and fp32 subnormals to zero, which loses up to the smallest normal. fp16 subnormals are
    normal in the fp32 accumulator, so they only round, by half their spacing.
    """
    info = torch.finfo(dtype)
    return info.smallest_normal * unit_roundoff(dtype) if dtype == torch.float16 else info.smallest_normal


# Arithmetic, over many random rows. On fewer rows, or on constant data, these tests fail correct code.

STATISTICAL_ROWS = 1024
# Independent roundings add in quadrature: twice the reference's RMS error admits four times its roundings.
RMS_ERROR_MULTIPLE = 2.0
# One rounding to nearest has an RMS error near 0.42 u, so no result is asked to be better than u / 4.
RMS_FLOOR_IN_ROUNDOFFS = 0.25
# A truncating cast shrinks every result by about 0.72 u, and rounding to nearest by nothing.
BIAS_FLOOR_IN_ROUNDOFFS = 0.25
BIAS_REFERENCE_MULTIPLE = 2.0
# Chance exceeds six standard errors twice in a billion comparisons.
BIAS_STANDARD_ERRORS = 6.0

# A probe of MindSpeed compares a whole layer with its formula, by RMS error as a share of the result's RMS. A result
# has passed some 15 roundings of 0.42 u each, which add up to 1.6 u. The operators' contracts look more closely.
PROBE_ERROR_IN_ROUNDOFFS = 4.0
# In fp32 the sums of a few hundred terms and the library functions weigh more than those.
PROBE_ERROR_FLOOR = 1024 * WORKING_ROUNDOFF

# A router in fp32, in roundings of its largest result. Two normalizations and the gradient's sum each add up to 256
# experts' terms, and the library functions come on top.
ROUTER_ROUNDINGS = 1024
# A token is judged only if moving its logits by this much changes no choice: far above any rounding in fp32.
ROUTER_TIE_DISTANCE = 1e-3
# Two routers that get the same logits may rank scores differently that lie within this many bf16 roundings of a
# token's best: each rounds its softmax or sigmoid, and the sum with a bias or over a group.
ROUTING_TIE_ROUNDOFFS = 4

# Training, a step at a time from shared state

# Each gradient's RMS error against stock Megatron in fp32, as a multiple of stock's own in bf16. Over 2,160
# gradients of 90 small GPTs with fused norms and grouped experts, on the CPU, that ratio had a median of 0.96, a 99th
# percentile of 1.45 and a maximum of 1.92. Its logarithm spreads by about 0.18, so 3 lies six such spreads out.
TRAINING_ERROR_MULTIPLE = 3.0
# Chance alone spreads it by 1 / sqrt(n) on a tensor of n elements, so the multiple holds from this size on.
TRAINING_SAMPLE_SIZE = 32
# The room for chance on a shorter tensor ends at this share of its RMS, so that it never hides a lost gradient.
TRAINING_CHANCE_CAP = 0.25


def training_error_multiple(elements: int) -> float:
    """Stays six spreads out where stock's error is known from fewer elements: 4.7 for 16, and 9 for 8."""
    return math.pow(TRAINING_ERROR_MULTIPLE, math.sqrt(max(TRAINING_SAMPLE_SIZE / elements, 1)))


# Two updates from identical gradients, in fp32 roundings of |master| + the largest update: each side takes about 12
# operations, and carries its moments over.
TRAINING_UPDATE_ROUNDINGS = 32

# Savings, as shares of the bytes or calls without the feature

# Incompressible data is stored as it is, with an index of its blocks and a header.
CODEC_WORST_GROWTH = 1.01
# Magic, version, dtype, shape, checksum and the first entry of the index.
CODEC_HEADER_BYTES = 256
# Normal values have 2.55 bits of entropy in their exponent. A code may spend half a bit more, and the rest is noise.
CODEC_NORMAL_SHARE = {torch.bfloat16: 0.69, torch.float16: 0.885, torch.float32: 0.845}
# A constant block costs its index entry and a byte for each plane.
CODEC_CONSTANT_SHARE = 0.01
# An accelerator's tiles give every 16-bit value a code of 2 bits. Zeros need no more, and a mask needs 1 raw bit.
CODEC_ZEROS_SHARE, CODEC_MASK_SHARE = 0.13, 0.2
# 8 raw bits, and 3.5 for the exponent of a real bf16 activation, whose entropy is near 2.8.
CODEC_ACTIVATION_SHARE = 0.72
# MindSpeed keeps this share of a 16-bit activation. Small tensors, and those that others hold, must fit in it too.
ACTIVATION_SHARE = 0.75
# The reported statistics and the live storages differ by headers, which are not tensors.
ACTIVATION_ACCOUNTING_SLACK = 0.02
# 16 low bits and one bit for ties, per parameter, and room for alignment.
RESIDUAL_BYTES_PER_PARAMETER = 2.125
RESIDUAL_SPARE_BYTES = 64
# Coding the exponents of SmolLM2-135M's saved activations at their entropy leaves 0.61.
PRETRAINED_ACTIVATION_SHARE = 0.65
# Three of an fp32 moment's four bytes are noise (0.75), and its exponent carries about 3 bits more (0.09).
OPTIMIZER_STATE_SHARE = 0.86
# A swapped step holds three pieces of masters and moments, which make its share of the state. Adam's temporaries and a
# merged master come to less than one more piece.
SWAP_PEAK_IN_SHARES = 4 / 3
# One update takes about 30 launches, and a codec's round trip 45. Many small tensors share them.
LAUNCHES_PER_SMALL_TENSOR = 1
# The target for a whole step with all features, of stock Megatron's launches.
STEP_LAUNCH_SHARE = 0.5
# For each row, transformers' eager experts keep 2 H + 4 F values or more, and ours H / K + 3 F: half at H = 2 F, K = 2.
TRANSFORMERS_EXPERTS_SHARE = 0.5
# Stock Megatron gathers every bucket once for each of two chained optimizers.
SPLIT_SYNC_SHARE = 0.5
# Allocators round each tensor up to 512 bytes, and a compressed size follows its data.
ALLOCATOR_SLACK = 0.01
# A second derivative in fp32 is a few hundred roundings off at most, and a missing term costs percents.
SECOND_DERIVATIVE_ERROR = 4096 * WORKING_ROUNDOFF
