"""Split, merge and AdamW in one pass over memory each.

Loops run a block at a time with the block's carries spread to one byte each, which lets them vectorize.
"""

from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_npu.backends.compiling import compiled
from mindspeed_npu.backends.masters.portable import AdamWStep

Array = NDArray[Any]

_BLOCK = 2048
_ONE_PER_BYTE = np.uint64(0x0101010101010101)
_OWN_BIT_PER_BYTE = np.uint64(0x8040201008040201)
_GATHER_TO_TOP_BYTE = np.uint64(0x0102040810204080)


def _type_as_float(_context: Any, source: Any) -> Any:
    """Reads uint32 as fp32 bits and uint16 as bf16 bits; fp32 passes through."""

    def lower(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        value = args[0]
        if source == types.uint16:
            value = builder.zext(value, context.get_value_type(types.uint32))
            value = builder.shl(value, context.get_constant(types.uint32, 16))
        return builder.bitcast(value, context.get_value_type(types.float32))

    return types.float32(source), lower


def _type_as_bits(_context: Any, _source: Any) -> Any:
    def lower(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(types.uint32))

    return types.uint32(types.float32), lower


_as_float = intrinsic(_type_as_float)
_as_bits = intrinsic(_type_as_bits)


@compiled
def _carry(bits: Any) -> Any:
    # numba widens integer results to 64 bits; narrowing them again keeps the vectors full.
    past_half = (np.uint32(bits & 0x8000) != 0) & (np.uint32(bits & 0x1FFFF) != 0x8000)
    is_nan = np.uint32(bits & 0x7FFFFFFF) > 0x7F800000
    return np.uint32(bits & 0x7F0000) == 0 if is_nan else past_half


@compiled
def _joined(weight: Any, low: Any, carry: Any) -> Any:
    bits = np.uint32((np.uint32(weight - np.uint16(carry)) << 16) | low)
    return bits if _carry(bits) == carry else np.uint32(np.uint32(weight) << 16)


@compiled
def _spread(carries: Array, flags: Array) -> None:
    eights = flags.view(np.uint64)
    for i in range(carries.size):
        eights[i] = (np.uint64(carries[i]) * _ONE_PER_BYTE) & _OWN_BIT_PER_BYTE


@compiled
def _pack(flags: Array, count: int, carries: Array) -> None:
    flags[count:] = 0
    eights = flags.view(np.uint64)
    for i in range(carries.size):
        carries[i] = (eights[i] * _GATHER_TO_TOP_BYTE) >> np.uint64(56)


@compiled
def _split(master: Array, weight: Array, low: Array, carries: Array) -> None:
    flags = np.empty(_BLOCK, np.uint8)
    for start in range(0, master.size, _BLOCK):
        stop = start + _BLOCK
        bits, weights, lows = master[start:stop], weight[start:stop], low[start:stop]
        for i in range(bits.size):
            carry = _carry(bits[i])
            weights[i], lows[i], flags[i] = (bits[i] >> 16) + carry, bits[i], carry
        _pack(flags, bits.size, carries[start // 8 : stop // 8])


@compiled
def _merge(weight: Array, low: Array, carries: Array, master: Array) -> None:
    flags = np.empty(_BLOCK, np.uint8)
    for start in range(0, master.size, _BLOCK):
        stop = start + _BLOCK
        bits, weights, lows = master[start:stop], weight[start:stop], low[start:stop]
        _spread(carries[start // 8 : stop // 8], flags)
        for i in range(bits.size):
            bits[i] = _joined(weights[i], lows[i], flags[i] != 0)


@compiled
def _adamw(
    weight: Array, low: Array, carries: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, factors: Array
) -> None:
    beta1, gain1, beta2, gain2, root_scale, eps, decay, size = factors
    flags = np.empty(_BLOCK, np.uint8)
    for start in range(0, weight.size, _BLOCK):
        stop = start + _BLOCK
        weights, lows, grads = weight[start:stop], low[start:stop], grad[start:stop]
        firsts, seconds = exp_avg[start:stop], exp_avg_sq[start:stop]
        _spread(carries[start // 8 : stop // 8], flags)
        for i in range(weights.size):
            g = _as_float(grads[i])
            first, second = beta1 * firsts[i] + gain1 * g, beta2 * seconds[i] + gain2 * g * g
            master = _as_float(_joined(weights[i], lows[i], flags[i] != 0))
            bits = _as_bits(master * decay - size * (first / (np.sqrt(second) * root_scale + eps)))
            carry = _carry(bits)
            weights[i], lows[i], flags[i] = (bits >> 16) + carry, bits, carry
            firsts[i], seconds[i] = first, second
        _pack(flags, weights.size, carries[start // 8 : stop // 8])


def _array(tensor: Tensor, dtype: torch.dtype) -> Array:
    # Tensor.numpy() would stop the storage from ever being resized.
    return np.from_dlpack(tensor.detach().view(dtype))


def _arrays(weight: Tensor, low: Tensor, carries: Tensor) -> tuple[Array, Array, Array]:
    return _array(weight, torch.uint16), _array(low, torch.uint16), _array(carries, torch.uint8)


def split(master: Tensor, weight: Tensor, low: Tensor, carries: Tensor) -> None:
    _split(_array(master, torch.uint32), *_arrays(weight, low, carries))


def merge(weight: Tensor, low: Tensor, carries: Tensor, master: Tensor) -> None:
    _merge(*_arrays(weight, low, carries), _array(master, torch.uint32))


def adamw(
    weight: Tensor, low: Tensor, carries: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep
) -> None:
    factors = (step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2, step.root_scale, step.eps, step.decay, step.size)
    _adamw(
        *_arrays(weight, low, carries),
        _array(grad, torch.uint16 if grad.dtype == torch.bfloat16 else torch.float32),
        _array(exp_avg, torch.float32),
        _array(exp_avg_sq, torch.float32),
        np.array(factors, np.float32),
    )
