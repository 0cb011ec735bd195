"""The code for one plane of one block. Symbols and codes are 1-D int64 tensors on the host."""

import torch
from torch import Tensor

MAX_LEVELS = 8
# Any widths are legal. The first ladder suits 8-bit exponents, and the second suits fp16.
_LADDERS = ((2, 2, 3), (6, 1))


def encode_segment(symbols: Tensor) -> bytes:
    """Returns the shortest of the constant, raw and coded forms."""
    if (symbols == symbols[0]).all():
        return _to_bytes(symbols[:1])
    return min(_to_bytes(symbols), *(encode_levels(symbols, widths) for widths in _LADDERS), key=len)


def encode_levels(symbols: Tensor, widths: tuple[int, ...]) -> bytes:
    """Each level names the most frequent of the symbols that reach it, and passes the others on."""
    segment = b""
    for width in widths:
        escape = 2**width - 1
        alphabet = torch.bincount(symbols, minlength=256).argsort(descending=True, stable=True)[:escape]
        codes = torch.full((256,), escape).index_put((alphabet,), torch.arange(escape))[symbols]
        groups = torch.nn.functional.pad(codes, (0, -len(codes) % 64)).view(-1, 1, 8, 8)
        bits = groups >> torch.arange(width).view(-1, 1, 1) & 1
        segment += bytes([width]) + _to_bytes(alphabet) + _to_bytes((bits << torch.arange(8)).sum(-1))
        symbols = symbols[codes == escape]
    return segment + b"\0" + _to_bytes(symbols)


def decode_segment(segment: bytes, count: int) -> Tensor:
    """Returns the `count` symbols of a segment of any kind."""
    data = torch.frombuffer(bytearray(segment), dtype=torch.uint8).long()
    return data.expand(count) if len(data) in (1, count) else _decode_levels(data, count, MAX_LEVELS)


def _decode_levels(data: Tensor, count: int, levels_left: int) -> Tensor:
    width = int(data[0])
    if width == 0 and len(data) == 1 + count:
        return data[1:]
    escape = 2**width - 1
    end = 1 + escape + 8 * width * -(-count // 64)
    if not (1 <= width <= 7 and levels_left and end < len(data)):
        raise ValueError("compressed holds a corrupt segment")
    bits = data[1 + escape : end].view(-1, width, 8, 1) >> torch.arange(8) & 1
    codes = (bits << torch.arange(width).view(-1, 1, 1)).sum(1).flatten()[:count]
    escaped = codes == escape
    symbols = data[1 + codes]
    symbols[escaped] = _decode_levels(data[end:], int(escaped.sum()), levels_left - 1)
    return symbols


def _to_bytes(symbols: Tensor) -> bytes:
    return bytes(symbols.flatten().tolist())
