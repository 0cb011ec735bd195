"""The tables by which portable.py does several steps of tiles.py in one operator. They are built on the host.

A tile's `kind` is its base, plus 256 where `first` is the base too.
"""

import torch
from torch import Tensor

from mindspeed_npu.backends.codec.tiles import BELOW, DENSE, ESCAPE, FAR, FIRST, TILE, mantissa_bits

# Makes an index of an int16.
BIAS = 0x8000
KINDS = 512
_NAMED = [*range(256 - BELOW, 256), 0, *range(3, FAR - BELOW + 2)]
# In decoding, a symbol is one of these plus a code or a nibble. None is 0.
_CODES, _NIBBLES = 1, 5


def fields(dtype: torch.dtype) -> Tensor:
    """For a value's upper half plus BIAS: its exponent, whether that is not zero, `raw`, and fp16's `extra`."""
    bits, unit = _range(2 * BIAS) ^ BIAS, 1 << mantissa_bits(dtype)
    exponent, rest = bits % BIAS // unit, bits // BIAS * unit + bits % unit
    return torch.stack([exponent, exponent.sign(), rest % 256, rest // 256]).to(torch.uint8)


def densities() -> Tensor:
    """For a tile's count of exponents that are not zero: what divides their sum, and what makes a kind of the base."""
    nonzero = _range(TILE + 1)
    return torch.stack([nonzero + 1, 256 * (nonzero >= DENSE)]).int()


def anchors() -> Tensor:
    """For each kind: base and first."""
    base = _range(KINDS) % 256
    return torch.stack([base, base * (_range(KINDS) // 256)]).to(torch.uint8)


def classes() -> Tensor:
    """For 256 times a kind plus an exponent: code, whether it is far, nibble, whether that is kept, and far byte."""
    (base, first), exponent = anchors().unsqueeze(2), _range(256)
    distance = (exponent - base) % 256
    code = torch.where((distance == 1) | (distance == 2), distance - 1, ESCAPE).masked_fill(exponent == first, FIRST)
    nibbles = [_NAMED.index(each) if each in _NAMED else FAR for each in range(256)]
    nibble = torch.tensor(nibbles, device="cpu")[distance]
    planes = code, (code == ESCAPE) & (nibble == FAR), nibble, code == ESCAPE, exponent.expand_as(code)
    return torch.stack(planes).flatten(1).to(torch.uint8)


def code_symbols() -> Tensor:
    """For a byte of codes: four symbols, and whether each is an escape."""
    codes = _range(256).unsqueeze(1) >> 2 * _range(4) & 3
    return torch.stack([_CODES + codes, codes == ESCAPE]).to(torch.uint8)


def nibble_symbols() -> Tensor:
    return (_NIBBLES + (_range(256).unsqueeze(1) >> 4 * _range(2) & 15)).to(torch.uint8)


def exponents() -> Tensor:
    """For KINDS times a symbol, plus the base, less twice `first`: the exponent, and whether a far byte has it."""
    index = _range(KINDS * (_NIBBLES + FAR + 1)) + KINDS // 2
    symbol, signed_base = (index // KINDS).clamp(max=_NIBBLES + FAR), index % KINDS - KINDS // 2
    distance = torch.tensor([0, 1, 2, 0, 0, *_NAMED, 0], device="cpu")[symbol]
    exponent = torch.where(symbol == _CODES + FIRST, (-signed_base).clamp(min=0), (signed_base.abs() + distance) % 256)
    return torch.stack([exponent, symbol == _NIBBLES + FAR]).to(torch.uint8)


def values(dtype: torch.dtype) -> Tensor:
    """For an exponent over the sign over the mantissa's upper bits: the value, as an integer of its size."""
    index, unit = _range(2 * BIAS), 1 << mantissa_bits(dtype)
    upper = index // (2 * unit) * unit + index % unit - index // unit % 2 * BIAS
    return (upper << 16).int() if dtype == torch.float32 else upper.short()


def _range(count: int) -> Tensor:
    return torch.arange(count, device="cpu")
