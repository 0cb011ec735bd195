"""Our format in torch operators, a block at a time. Sizes depend on the data, so this waits for the device."""

import numpy as np
import torch
from torch import Tensor

from mindspeed_npu.backends.codec.payloads import CORRUPT_SEGMENT, MAX_LEVELS, MAX_WIDTH, Segments, VendorPayload
from mindspeed_npu.backends.codec.tables import Levels, SymbolTable, fit_levels, to_planes

# Large, so that few operators are launched; scratch memory is a few dozen bytes for each value of one block.
_BLOCK = 1 << 20


def encode(values: Tensor, table: SymbolTable) -> Segments | VendorPayload:
    """Codes flat, contiguous bf16, fp16 or fp32 values, at least one. The result shares no memory with them."""
    levels = table.fitted(fit_levels, values)
    powers = _powers_of_two(values.device)
    segments = [
        _encode_segment(plane, plane_levels, powers)
        for block in values.split(_BLOCK)
        for plane, plane_levels in zip(to_planes(block), levels, strict=True)
    ]
    sizes = np.array([len(segment) for segment in segments], np.uint32).reshape(-1, values.itemsize)
    return Segments(_BLOCK, sizes, torch.cat(segments))


def decode(out: Tensor, segments: Segments) -> None:
    """Writes the values into flat, contiguous `out`. A corrupt segment is a ValueError."""
    powers = _powers_of_two(out.device)
    pieces = iter(segments.data.split(segments.sizes.ravel().tolist()))
    for block in out.view(torch.uint8).view(-1, out.itemsize).split(segments.block):
        exponent, leading, *rest = (_decode_segment(next(pieces), len(block), powers) for _ in range(out.itemsize))
        low, high = (exponent & 1) * 128 | leading & 0x7F, leading & 0x80 | exponent >> 1
        block.copy_(torch.stack([*reversed(rest), low, high], dim=1))


def _encode_segment(plane: Tensor, levels: Levels, powers: Tensor) -> Tensor:
    if (plane == plane[0]).all():
        return plane[:1].clone()
    parts, symbols = [], plane
    for alphabet in levels:
        escape, width = len(alphabet), len(alphabet).bit_length()
        code_of = np.full(256, escape, np.uint8)
        code_of[list(alphabet)] = range(escape)
        codes = _on_device(code_of.tobytes(), plane.device).index_select(0, symbols.int())
        groups = torch.cat([codes, codes.new_zeros(-len(codes) % 64)]).view(-1, 1, 8, 8)
        bits = groups & powers[:width].view(-1, 1, 1) != 0
        parts += [
            _on_device(bytes([width]) + alphabet, plane.device),
            (bits * powers).sum(-1, dtype=torch.uint8).ravel(),
        ]
        symbols = symbols.masked_select(codes == escape)
        if not len(symbols):
            break
    parts += [plane.new_zeros(1), symbols]
    return torch.cat(parts) if sum(map(len, parts)) < len(plane) else plane


def _decode_segment(segment: Tensor, count: int, powers: Tensor) -> Tensor:
    if len(segment) in (1, count):
        return segment.expand(count)
    levels: list[tuple[Tensor, Tensor]] = []
    while width := int(segment[0]):
        escape = 2**width - 1
        end = 1 + escape + 8 * width * -(-count // 64)
        if width > MAX_WIDTH or len(levels) == MAX_LEVELS or end >= len(segment):
            raise ValueError(CORRUPT_SEGMENT)
        bits = segment[1 + escape : end].view(-1, width, 8, 1) & powers != 0
        codes = (bits * powers[:width].view(-1, 1, 1)).sum(1, dtype=torch.int32).ravel()[:count]
        escaped = codes == escape
        # An escape picks the byte after the alphabet, and is overwritten below.
        levels.append((segment[1:].index_select(0, codes), escaped))
        segment, count = segment[end:], int(escaped.sum())
    symbols = segment[1:]
    if len(symbols) != count:
        raise ValueError(CORRUPT_SEGMENT)
    for named, escaped in reversed(levels):
        symbols = named.masked_scatter_(escaped, symbols) if len(symbols) else named
    return symbols


def _powers_of_two(device: torch.device) -> Tensor:
    return _on_device(bytes(1 << bit for bit in range(8)), device)


def _on_device(data: bytes, device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
