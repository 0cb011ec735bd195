"""tiles.py in few torch operators. None waits for the device, and none is among those that CANN leaves to its AI CPU.

So bits are moved by products, and all else is looked up in tables.
"""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from mindspeed_npu.backends.codec import lookups
from mindspeed_npu.backends.codec.payloads import OpaquePayload, Segments
from mindspeed_npu.backends.codec.tables import SymbolTable
from mindspeed_npu.backends.codec.tiled import Tiled, constant, lookup
from mindspeed_npu.backends.codec.tiles import TILE, Draft, Tiles

# Values in one chain of operators. Each has about 26 bytes of scratch memory meanwhile.
PART = 1 << 25


def encode(values: Tensor, table: SymbolTable) -> Segments | OpaquePayload:
    """Codes flat, contiguous bf16, fp16 or fp32 values, at least one. The result shares no memory with them."""
    return Tiled(values, pack, partial(unpack, is_gapless=True), PART)


def decode(out: Tensor, payload: Segments | OpaquePayload) -> None:
    """Writes the values into flat, contiguous `out`. A corrupt segment is a ValueError."""
    if isinstance(payload, OpaquePayload):
        return payload.decode(out)
    from mindspeed_npu.backends.codec import cpu  # Segments lie on the host. numba is slow to load.

    return cpu.decode(out, payload)


def pack(values: Tensor) -> Draft:
    *lower, upper = values.view(torch.int16).view(len(values), -1).unbind(1)
    device, index = values.device, upper.new_empty(len(upper) + -len(upper) % TILE, dtype=torch.int32)
    torch.add(constant((lookups.BIAS,), torch.int32, device), upper, out=index[: len(upper)])
    if len(index) > len(upper):
        index[len(upper) :].fill_(lookups.BIAS)
    fields = lookup(lookups.fields, device, _upper_dtype(values.dtype))
    raw, extra = fields[2].index_select(0, index), _padded(lower[0]) if lower else None
    if values.dtype == torch.float16:
        extra = fields[3].index_select(0, index)
    exponents = fields[:2].index_select(1, index).view(2, -1, TILE)
    total, nonzero = exponents.sum(2, dtype=torch.int32)
    divisors, offsets = lookup(lookups.densities, device).index_select(1, nonzero)
    kinds = total.floor_divide(divisors).add_(offsets)
    anchors = lookup(lookups.anchors, device).index_select(1, kinds)
    torch.add(exponents[0], kinds.unsqueeze(1), alpha=256, out=index.view(-1, TILE))
    codes, are_far, nibbles, escapes, far = classes = lookup(lookups.classes, device).index_select(1, index)
    del index, exponents

    codes, zero = _join(_join(codes, 4), 16), constant((0,), torch.int32, device)
    far, far_ends = _compact(far, are_far, far.new_empty(len(far) + 2))
    # The last nibble shares its byte with what follows it, which must not carry. The two spent planes hold 0 to 3.
    nibbles, nibble_ends = _compact(nibbles, escapes, classes.view(-1)[: len(nibbles) + 3])
    nibbles = _join(nibbles, 16)
    largest = raw.amax(0, keepdim=True)
    is_used = extra.view(torch.int32).any().view(1) if lower and extra is not None else zero
    index = torch.cat([zero, nibble_ends[:-1], zero, far_ends[:-1], nibble_ends[-1:], far_ends[-1:], largest, is_used])
    starts, figures = index[:-4].view(2, -1), index[-4:]

    def trim(nibble_count: int, far_count: int) -> tuple[Tensor, Tensor, Tensor]:
        used = [nibbles[: nibble_count // 2 + 1], far[: far_count + 1]]
        torch._foreach_copy_(kept := [torch.empty_like(pool) for pool in used], used)
        return starts, kept[0], kept[1]

    return Draft(Tiles(raw, extra, codes, anchors, starts, nibbles, far), figures, trim)


def unpack(tiles: Tiles, out: Tensor, is_gapless: bool = False) -> None:
    """`is_gapless` says that in both pools each tile starts where the last one ended, as `pack` leaves them."""
    device, starts = out.device, (None, None) if is_gapless else tiles.starts
    planes = [tiles.codes, tiles.anchors.view(-1), tiles.nibbles, tiles.far]
    ends = list(accumulate(map(len, planes)))
    widened = torch.cat(planes).int()
    # Both pools take a byte of what lies before them, since places count from 1.
    nibbles, far = widened[ends[1] - 1 : ends[2]], widened[ends[2] - 1 :]
    base, first = widened[ends[0] : ends[1]].view(2, -1, 1)
    symbols, escapes = lookup(lookups.code_symbols, device).index_select(1, widened[: ends[0]]).view(2, -1, TILE)
    named = lookup(lookups.nibble_symbols, device).index_select(0, nibbles).view(-1)[1:]
    index = torch.add(base.sub(first, alpha=2), _expand(named, starts[0], escapes, symbols), alpha=lookups.KINDS)
    exponents, are_far = lookup(lookups.exponents, device).index_select(1, index.view(-1)).view(2, -1, TILE)
    del symbols, escapes, named, index

    index = _expand(far, starts[1], are_far, exponents).view(-1)
    if out.dtype == torch.float16:
        assert tiles.extra is not None
        torch.add(tiles.extra, index, alpha=8, out=index)
    torch.add(tiles.raw, index, alpha=256, out=index)
    values = lookup(lookups.values, device, out.dtype)
    torch.index_select(values, 0, index[: len(out)], out=out.view(values.dtype))
    if out.dtype == torch.float32 and tiles.extra is not None:
        out.view(torch.int16)[::2].copy_(tiles.extra[: len(out)])


def _upper_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == torch.float32 else dtype


def _padded(halves: Tensor) -> Tensor:
    padded = halves.new_empty(len(halves) + -len(halves) % TILE)
    if len(padded) > len(halves):
        padded.view(torch.int32)[len(halves) // 2 :].zero_()
    padded[: len(halves)].copy_(halves)
    return padded


def _compact(symbols: Tensor, chosen: Tensor, room: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen symbols, and how many there are up to the end of each tile. The others land on a first place."""
    counts = chosen.cumsum(0, dtype=torch.int32)
    places = torch.mul(counts, chosen, out=torch.empty_like(counts, dtype=torch.int64))
    return room.scatter_(0, places, symbols)[1:], counts[TILE - 1 :: TILE]


def _expand(pool: Tensor, starts: Tensor | None, chosen: Tensor, others: Tensor) -> Tensor:
    """`pool` begins at its place 1."""
    if starts is None:
        places = chosen.view(-1).cumsum(0, dtype=torch.int32)
    else:
        places = chosen.cumsum(1, dtype=torch.int32).add_(starts.unsqueeze(1)).view(-1)
    return torch.where(chosen.view(torch.bool), pool.index_select(0, places).view_as(others), others)


def _join(digits: Tensor, radix: int) -> Tensor:
    return torch.add(digits[::2], digits[1::2], alpha=radix)
