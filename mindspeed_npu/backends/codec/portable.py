"""tiles.py in few torch operators. None waits for the device, and none is among those that CANN leaves to its AI CPU.

So bits are worked on as int32, moved by products and quotients, and classified by tables.
"""

from functools import cache

import torch
from torch import Tensor

from mindspeed_npu.backends.codec.payloads import OpaquePayload, Segments
from mindspeed_npu.backends.codec.tables import SymbolTable
from mindspeed_npu.backends.codec.tiled import Tiled, constant
from mindspeed_npu.backends.codec.tiles import BELOW, DENSE, ESCAPE, FAR, FIRST, TILE, Draft, Tiles, mantissa_bits

# Values in one chain of operators. Each has about 26 bytes of scratch memory meanwhile.
PART = 1 << 25
# Distances from the base that no code or nibble names, and so can stand for the other cases.
_IS_ESCAPE, _IS_FIRST, _IS_FAR = 100, 101, 102
_NAMED = [*range(256 - BELOW, 256), 0, *range(3, FAR - BELOW + 2)]


def encode(values: Tensor, table: SymbolTable) -> Segments | OpaquePayload:
    """Codes flat, contiguous bf16, fp16 or fp32 values, at least one. The result shares no memory with them."""
    return Tiled(values, pack, unpack, PART)


def decode(out: Tensor, payload: Segments | OpaquePayload) -> None:
    """Writes the values into flat, contiguous `out`. A corrupt segment is a ValueError."""
    if isinstance(payload, OpaquePayload):
        return payload.decode(out)
    from mindspeed_npu.backends.codec import cpu  # Segments lie on the host. numba is slow to load.

    return cpu.decode(out, payload)


def pack(values: Tensor) -> Draft:
    *lower, upper = values.view(torch.int16).view(len(values), -1).unbind(1)
    unit, bits = 1 << mantissa_bits(values.dtype), _padded(upper, torch.int32)
    # The remainder brings the sign down to just above the mantissa.
    rest = (bits & unit - 0x8001).remainder_(0x8000 + unit)
    extra = _padded(lower[0], torch.int16) if lower else None
    if values.dtype == torch.float16:
        extra, rest = rest.floor_divide(256).to(torch.uint8), rest & 255
    raw, largest = rest.to(torch.uint8), rest.amax(0, keepdim=True)
    del rest
    exponents = bits.bitwise_and_(0x7FFF).floor_divide_(unit).view(-1, TILE)
    nonzero = (exponents != 0).sum(1, keepdim=True, dtype=torch.int32)
    base, first = anchors = nonzero.new_empty(2, *nonzero.shape)
    torch.floor_divide(exponents.sum(1, keepdim=True, dtype=torch.int32), nonzero + 1, out=base)
    torch.mul(base, nonzero >= DENSE, out=first)
    cases = (exponents - base).bitwise_and_(255).masked_fill_(exponents == first, 256)
    classes = constant(_classes(), torch.uint8, values.device).view(4, -1)
    codes, nibbles, escapes, are_far = classes.index_select(1, cases.view(-1))
    far = exponents.view(-1).to(torch.uint8)
    del bits, exponents, cases

    # The last nibble shares its byte with whatever follows it, which must not carry.
    nibbles, nibble_ends = _compact(nibbles, escapes, codes.new_zeros(len(codes) + 3, dtype=torch.int8))
    far, far_ends = _compact(far, are_far, codes.new_empty(len(codes) + 2))
    nibbles, zero = _join(nibbles, 16), constant((0,), torch.int32, values.device)
    is_used = extra.view(torch.int32).any().int().view(1) if lower and extra is not None else zero
    index = torch.cat([zero, nibble_ends[:-1], zero, far_ends[:-1], nibble_ends[-1:], far_ends[-1:], largest, is_used])
    anchors, starts, figures = anchors.view(2, -1).to(torch.uint8), index[:-4].view(2, -1), index[-4:]

    def trim(nibble_count: int, far_count: int) -> tuple[Tensor, Tensor, Tensor]:
        return starts, nibbles[: nibble_count // 2 + 1].clone(), far[: far_count + 1].clone()

    return Draft(Tiles(raw, extra, _join(_join(codes, 4), 16), anchors, starts, nibbles, far), figures, trim)


def unpack(tiles: Tiles, out: Tensor) -> None:
    of_codes, of_nibbles = (constant(table, torch.uint8, out.device).view(256, -1) for table in _distances())
    distances = of_codes.index_select(0, tiles.codes.int()).view(-1, TILE)
    named, far = distances.new_empty(2 * len(tiles.nibbles) + 2), tiles.starts.new_empty(len(tiles.far) + 1)
    torch.index_select(of_nibbles, 0, tiles.nibbles.int(), out=named[2:].view(-1, 2))
    far[1:].copy_(tiles.far)
    distances = _expand(named[1:], tiles.starts[0], distances == _IS_ESCAPE, distances)
    base, first = tiles.anchors.int().unsqueeze(2)
    exponents = torch.where(distances == _IS_FIRST, first, (distances + base).bitwise_and_(255))
    exponents = _expand(far, tiles.starts[1], distances == _IS_FAR, exponents).view(-1)

    unit, (*lower, upper) = 1 << mantissa_bits(out.dtype), out.view(torch.int16).view(len(out), -1).unbind(1)
    if out.dtype == torch.float16:
        assert tiles.extra is not None
        rest = tiles.raw.int().add_(tiles.extra.int(), alpha=256)
        rest.sub_(rest & unit, alpha=2)
    else:
        rest = tiles.raw.view(torch.int8).int()
    upper.copy_(rest.bitwise_and_(unit - 0x8001).add_(exponents, alpha=unit)[: len(out)])
    if lower:
        zero = constant((0,), torch.int16, out.device)
        lower[0].copy_(zero if tiles.extra is None else tiles.extra[: len(out)])


def _padded(halves: Tensor, dtype: torch.dtype) -> Tensor:
    padded = halves.new_empty(len(halves) + -len(halves) % TILE, dtype=dtype)
    if len(padded) > len(halves):
        padded.view(torch.int32)[len(halves) * dtype.itemsize // 4 :].zero_()
    padded[: len(halves)].copy_(halves)
    return padded


def _compact(symbols: Tensor, chosen: Tensor, room: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen symbols, and how many there are up to the end of each tile. The others land on a first place."""
    counts = chosen.cumsum(0, dtype=torch.int32)
    places = torch.mul(counts, chosen, out=torch.empty_like(counts, dtype=torch.int64))
    return room.view(torch.uint8).scatter_(0, places, symbols)[1:], counts[TILE - 1 :: TILE]


def _expand(pool: Tensor, starts: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
    """`pool` begins at its place 1."""
    places = chosen.cumsum(1, dtype=torch.int32).add_(starts.unsqueeze(1))
    return torch.where(chosen, pool.index_select(0, places.view(-1)).view_as(others), others)


def _join(digits: Tensor, radix: int) -> Tensor:
    return torch.add(digits[::2], digits[1::2], alpha=radix)


@cache
def _classes() -> tuple[int, ...]:
    """For each distance from the base, then for `first`: code, nibble, and whether that and a far byte are kept."""
    codes = [distance - 1 if distance in (1, 2) else ESCAPE for distance in range(256)] + [FIRST]
    nibbles = [_NAMED.index(distance) if distance in _NAMED else FAR for distance in range(257)]
    escapes = [code == ESCAPE for code in codes]
    are_far = [escape and nibble == FAR for escape, nibble in zip(escapes, nibbles, strict=True)]
    return *codes, *nibbles, *escapes, *are_far


@cache
def _distances() -> tuple[tuple[int, ...], tuple[int, ...]]:
    """For each byte of codes, and of nibbles, the distances that it names."""
    of_codes = tuple((1, 2, _IS_ESCAPE, _IS_FIRST)[byte >> shift & 3] for byte in range(256) for shift in (0, 2, 4, 6))
    of_nibbles = tuple((*_NAMED, _IS_FAR)[byte >> shift & 15] for byte in range(256) for shift in (0, 4))
    return of_codes, of_nibbles
