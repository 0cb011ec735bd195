"""Our format in torch operators, a block at a time.

Sizes depend on the data, so encoding counts symbols first and reads all the counts back at once. That, and sending the
alphabets, are its only waits for the device. Decoding what it wrote has none.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindspeed_npu.backends.codec.payloads import (
    CORRUPT_SEGMENT,
    MAX_LEVELS,
    MAX_WIDTH,
    Outline,
    Segments,
    VendorPayload,
)
from mindspeed_npu.backends.codec.tables import SymbolTable, spread_sample

# Large, so that few operators are launched; scratch memory is a few dozen bytes for each value of one block.
_BLOCK = 1 << 20
_SAMPLE_SIZE = 16384

# One alphabet a level, of 2**width - 1 symbols. A plane with no levels is stored raw.
Levels = list[bytes]


class _Code(NamedTuple):
    """One plane's levels, on the device."""

    widths: list[int]
    # For each symbol, how many levels it escapes from.
    depth_of: Tensor
    # For each level, every symbol's code, followed by the level's width and alphabet.
    tables: list[Tensor]


def encode(values: Tensor, table: SymbolTable) -> Segments | VendorPayload:
    """Codes flat, contiguous bf16, fp16 or fp32 values, at least one. The result shares no memory with them."""
    codes = _send(table.fitted(_fit, values), values.device)
    counts = iter(torch.cat([_survey(plane, code) for plane, code in _planes(values, codes)]).tolist())
    powers = _powers_of_two(values.device)
    segments, outlines = [], []
    for plane, code in _planes(values, codes):
        differing, *escapes = islice(counts, 1 + len(code.widths))
        outline = _outline(len(plane), code.widths, escapes) if differing else ()
        outlines.append(outline)
        if outline:
            segments.append(_encode_levels(plane, code, outline, powers))
        else:
            segments.append(plane if differing else plane[:1].clone())
    sizes = np.array([len(segment) for segment in segments], np.uint32).reshape(-1, values.itemsize)
    return Segments(_BLOCK, sizes, torch.cat(segments), tuple(outlines))


def decode(out: Tensor, segments: Segments) -> None:
    """Writes the values into flat, contiguous `out`. A corrupt segment is a ValueError."""
    powers, sizes = _powers_of_two(out.device), segments.sizes.ravel().tolist()
    pieces = zip(segments.data.split(sizes), segments.outlines or [()] * len(sizes), strict=True)
    for block in out.view(torch.uint8).view(-1, out.itemsize).split(segments.block):
        exponent, leading, *rest = (_decode_segment(*next(pieces), len(block), powers) for _ in range(out.itemsize))
        low, high = (exponent & 1) * 128 | leading & 0x7F, leading & 0x80 | exponent >> 1
        block.copy_(torch.stack([*reversed(rest), low, high], dim=1))


def _fit(values: Tensor) -> list[Levels]:
    """Each plane's levels, from a sample that is read back to the host."""
    from mindspeed_npu.backends.codec.cpu.fitting import fit_levels  # numba is slow to load

    sample, planes = spread_sample(values, _SAMPLE_SIZE).cpu(), []
    for row in map(bytes, fit_levels(sample, 2 * _SAMPLE_SIZE)):
        levels = []
        while row[0]:
            levels.append(row[1 : 1 << row[0]])
            row = row[1 << row[0] :]
        planes.append(levels)
    return planes


def _to_planes(values: Tensor) -> list[Tensor]:
    """Splits flat, contiguous values into the format's planes. It multiplies, as Ascend's vector cores have no `<<`."""
    *rest, low, high = values.view(torch.uint8).view(-1, values.itemsize).unbind(1)
    return [high * 2 + (low >> 7), high & 0x80 | low & 0x7F, *reversed(rest)]


def _send(levels_of_planes: list[Levels], device: torch.device) -> list[_Code]:
    rows = []
    for levels in levels_of_planes:
        depth_of = np.full(256, len(levels), np.uint8)
        rows.append(depth_of)
        for depth, alphabet in enumerate(levels):
            code_of = np.array([len(alphabet)] * 256 + [len(alphabet).bit_length(), *alphabet], np.uint8)
            depth_of[list(alphabet)], code_of[list(alphabet)] = depth, range(len(alphabet))
            rows.append(code_of)
    sent = iter(torch.from_numpy(np.concatenate(rows)).to(device).split([len(row) for row in rows]))
    return [
        _Code([len(alphabet).bit_length() for alphabet in levels], next(sent), list(islice(sent, len(levels))))
        for levels in levels_of_planes
    ]


def _planes(values: Tensor, codes: list[_Code]) -> Iterator[tuple[Tensor, _Code]]:
    for block in values.split(_BLOCK):
        yield from zip(_to_planes(block), codes, strict=True)


def _survey(plane: Tensor, code: _Code) -> Tensor:
    """How many symbols differ from the first, then how many escape from each level."""
    marks = [plane != plane[:1]]
    if code.widths:
        depths = code.depth_of.index_select(0, plane.int())
        marks += [depths > level for level in range(len(code.widths))]
    return torch.stack(marks).sum(1, dtype=torch.int32)


def _outline(count: int, widths: list[int], escapes: list[int]) -> Outline:
    """The levels that any symbol reaches, if they make the segment shorter."""
    outline, size, reaching = [], 1, count
    for width, escaping in zip(widths, escapes, strict=True):
        if reaching:
            outline.append((width, escaping))
            size, reaching = size + _level_nbytes(width, reaching), escaping
    return tuple(outline) if size + reaching < count else ()


def _encode_levels(symbols: Tensor, code: _Code, outline: Outline, powers: Tensor) -> Tensor:
    parts = []
    for (width, escapes), table in zip(outline, code.tables, strict=False):
        codes = table.index_select(0, symbols.int())
        groups = torch.cat([codes, codes.new_zeros(-len(codes) % 64)]).view(-1, 1, 8, 8)
        bits = groups & powers[:width].view(-1, 1, 1) != 0
        parts += [table[256:], (bits * powers).sum(-1, dtype=torch.uint8).ravel()]
        symbols = _select(symbols, codes == 2**width - 1, escapes)
    return torch.cat([*parts, symbols.new_zeros(1), symbols])


def _select(symbols: Tensor, chosen: Tensor, count: int) -> Tensor:
    """`masked_select` for a known `count`, which that would wait for."""
    if not count:
        return symbols[:0]
    ordinals = torch.arange(1, count + 1, dtype=torch.int32, device=symbols.device)
    return symbols.index_select(0, torch.searchsorted(chosen.cumsum(0, dtype=torch.int32), ordinals))


def _decode_segment(segment: Tensor, outline: Outline, count: int, powers: Tensor) -> Tensor:
    """Without an outline, the segment itself is asked for its widths and escapes."""
    if len(segment) in (1, count):
        return segment.expand(count)
    widths = [*(width for width, _ in outline), 0]
    levels: list[tuple[Tensor, Tensor]] = []
    while width := widths[len(levels)] if outline else int(segment[0]):
        end = _level_nbytes(width, count)
        if width > MAX_WIDTH or len(levels) == MAX_LEVELS or end >= len(segment):
            raise ValueError(CORRUPT_SEGMENT)
        bits = segment[2**width : end].view(-1, width, 8, 1) & powers != 0
        codes = (bits * powers[:width].view(-1, 1, 1)).sum(1, dtype=torch.int32).ravel()[:count]
        escaped = codes == 2**width - 1
        count = outline[len(levels)][1] if outline else int(escaped.sum())
        # An escape picks the byte after the alphabet, and is replaced below.
        levels.append((segment[1:].index_select(0, codes), escaped))
        segment = segment[end:]
    symbols = segment[1:]
    if len(symbols) != count:
        raise ValueError(CORRUPT_SEGMENT)
    for named, escaped in reversed(levels):
        if len(symbols):
            # The clamp also keeps bytes that no longer match their outline from indexing out of bounds.
            places = (escaped.cumsum(0, dtype=torch.int32) - 1).clamp_(0, len(symbols) - 1)
            symbols = torch.where(escaped, symbols.index_select(0, places), named)
        else:
            symbols = named
    return symbols


def _level_nbytes(width: int, count: int) -> int:
    return (1 << width) + 8 * width * -(-count // 64)


def _powers_of_two(device: torch.device) -> Tensor:
    """1 to 128, made on the device: a copy from the host would wait for it."""
    return (torch.full((8,), 2.0, dtype=torch.float32, device=device).cumprod(0) / 2).to(torch.uint8)
