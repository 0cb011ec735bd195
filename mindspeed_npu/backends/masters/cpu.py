"""Split, merge and AdamW in one pass over memory each. Carries are the masks of vectors."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from mindspeed_npu.backends.compiling import compiled
from mindspeed_npu.backends.cpu_floats import Array, Floats, array_of, read, values_of
from mindspeed_npu.backends.masters.portable import CARRIES_PER_WORD, AdamWStep
from mindspeed_npu.backends.threads import in_parts
from mindspeed_npu.backends.tracing import Code, Memory, Span, compiled_inline
from mindspeed_npu.backends.vectors import BIT, FLOAT, INT16, Value

# Threads share no cache line, not even of carries.
_THREAD_MULTIPLE = 32 * CARRIES_PER_WORD
# The integer work is done on halves, of which a vector holds twice as many.
_STEP = 2 * CARRIES_PER_WORD
_INFINITY = 0x7F80
# The CPU's own prefetcher does not run far enough ahead of a loop this long.
_AHEAD = 512


def split(master: Tensor, weight: Tensor, low: Tensor, carries: Tensor) -> None:
    _run(_split, weight, low, carries, values_of(master))


def merge(weight: Tensor, low: Tensor, carries: Tensor, master: Tensor) -> None:
    _run(_merge, weight, low, carries, array_of(master))


def adamw(
    weight: Tensor, low: Tensor, carries: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep
) -> None:
    settings = step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2, step.root_scale, step.eps, step.decay, step.size
    factors = np.array(settings, np.float32)
    others = values_of(grad), array_of(exp_avg), array_of(exp_avg_sq)
    _run(partial(_adamw, factors), weight, low, carries, *others)


def _run(kernel: Callable[..., None], weight: Tensor, low: Tensor, carries: Tensor, *others: Array) -> None:
    weights, lows, words = array_of(weight), array_of(low), array_of(carries)

    def work(part: slice) -> None:
        kernel(weights[part], lows[part], words[part.start // CARRIES_PER_WORD :], *(other[part] for other in others))

    in_parts(work, len(weights), sum(array.itemsize for array in (weights, lows, *others)), _THREAD_MULTIPLE)


@compiled
def _split(weight: Array, low: Array, carries: Array, master: Floats) -> None:
    _split_loop(len(master), weight, low, carries, master)


@compiled
def _merge(weight: Array, low: Array, carries: Array, master: Floats) -> None:
    _merge_loop(len(master), weight, low, carries, master)


@compiled
def _adamw(
    factors: Floats, weight: Array, low: Array, carries: Array, grad: Array, exp_avg: Floats, exp_avg_sq: Floats
) -> None:
    _adamw_loop(len(weight), weight, low, carries, grad, exp_avg, exp_avg_sq, factors)


@compiled_inline
def _split_loop(code: Code, count: Value, weight: Memory, low: Memory, carries: Memory, master: Memory) -> None:
    for at in code.spans(count, _STEP):
        _write_master(weight, low, carries, at, master[at])


@compiled_inline
def _merge_loop(code: Code, count: Value, weight: Memory, low: Memory, carries: Memory, master: Memory) -> None:
    for at in code.spans(count, _STEP):
        master[at] = _read_master(weight, low, carries, at)


@compiled_inline
def _adamw_loop(
    code: Code,
    count: Value,
    weight: Memory,
    low: Memory,
    carries: Memory,
    grad: Memory,
    exp_avg: Memory,
    exp_avg_sq: Memory,
    factors: Memory,
) -> None:
    beta1, gain1, beta2, gain2, root_scale, eps, decay, size = (factors[index] for index in range(8))
    for at in code.spans(count, _STEP):
        for stream in (weight, low, grad, exp_avg, exp_avg_sq):
            (stream + _AHEAD).prefetch(at)
        g = read(grad, at)
        first, second = beta1 * exp_avg[at] + gain1 * g, beta2 * exp_avg_sq[at] + gain2 * g * g
        master = _read_master(weight, low, carries, at) * decay - size * (first / (second.sqrt() * root_scale + eps))
        exp_avg[at], exp_avg_sq[at] = first, second
        _write_master(weight, low, carries, at, master)


def _carry(high: Value, low: Value) -> Value:
    magnitude, past_half = high & 0x7FFF, ((low | (high & 1)) ^ -0x8000) > 0
    # A NaN is cut short, unless that would leave an infinity.
    return past_half.where(magnitude < _INFINITY, (magnitude == _INFINITY) & (low != 0))


def _words_of(at: Span) -> Span:
    firsts = range(0, _STEP, CARRIES_PER_WORD)
    return Span(at.start // CARRIES_PER_WORD, None if at.mask is None else at.mask.picked(firsts), len(firsts))


def _read_master(weight: Memory, low: Memory, carries: Memory, at: Span) -> Value:
    rounded, low_half, carry = weight[at], low[at], carries[_words_of(at)].reinterpreted(BIT, _STEP)
    high_half = (rounded - 1).where(carry, rounded)
    fits = _carry(high_half, low_half) == carry
    return low_half.where(fits, 0).interleaved(high_half.where(fits, rounded)).reinterpreted(FLOAT, _STEP)


def _write_master(weight: Memory, low: Memory, carries: Memory, at: Span, master: Value) -> None:
    low_half, high_half = master.reinterpreted(INT16, 2 * _STEP).deinterleaved()
    carry = _carry(high_half, low_half) if at.mask is None else _carry(high_half, low_half) & at.mask
    weight[at], low[at] = (high_half + 1).where(carry, high_half), low_half
    carries[_words_of(at)] = carry.reinterpreted(INT16, _STEP // CARRIES_PER_WORD)
