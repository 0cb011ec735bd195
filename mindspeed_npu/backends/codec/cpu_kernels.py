"""The compiled loops. None branches on the data, and bits move eight codes at a time.

They share one file because numba's cache would not notice a change to a callee in another.
`scratch` is two rows of bytes, each a multiple of 64 long and longer than a block.
Indices that the compiler cannot prove non-negative are unsigned, which spares numba's wrap-around test.
"""

import numpy as np
from numpy.typing import NDArray

from mindspeed_npu.backends.codec.payloads import MAX_LEVELS, MAX_WIDTH
from mindspeed_npu.backends.compiling import compiled

Bytes = NDArray[np.uint8]
Halves = NDArray[np.uint16]

# A block is judged by this many symbols. In noise, few would occur _NO_CHANCE times among them.
_GLANCE, _NO_CHANCE = 256, 4
_LOW_BITS = np.uint64(0x0101010101010101)
# Multiplying by this gathers the low bit of each byte of a word in its top byte.
_GATHER = np.uint64(0x0102040810204080)
# The reverse: entry b has bit i of b as the low bit of byte i.
_SPREAD = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").view(np.uint64)


@compiled
def encode_blocks(halves: Halves, levels: Bytes, block: int, sizes: NDArray[np.uint32], out: Bytes) -> int:
    blocks, planes = sizes.shape
    stride = block * planes // 2
    longest = min(block, len(halves))
    symbols = np.empty((planes, longest), np.uint8)
    scratch = np.empty((2, (longest // 64 + 1) * 64), np.uint8)
    written = 0
    for index in range(blocks):
        count = _split(halves[index * stride : (index + 1) * stride], symbols)
        for plane in range(planes):
            size = _encode_segment(symbols[plane][:count], levels[plane], scratch, out[written : written + count])
            sizes[index, plane] = size
            written += size
    return written


@compiled
def decode_blocks(data: Bytes, sizes: NDArray[np.uint32], block: int, halves: Halves) -> bool:
    blocks, planes = sizes.shape
    stride = block * planes // 2
    longest = min(block, len(halves))
    symbols = np.empty((planes, longest), np.uint8)
    scratch = np.empty((2, (longest // 64 + 1) * 64), np.uint8)
    read = 0
    for index in range(blocks):
        values = halves[index * stride : (index + 1) * stride]
        for plane in range(planes):
            segment = data[read : read + sizes[index, plane]]
            read += len(segment)
            if not _decode_segment(segment, scratch, symbols[plane][: 2 * len(values) // planes]):
                return False
        _join(symbols, values)
    return True


@compiled
def _split(halves: Halves, planes: Bytes) -> int:
    exponent, leading = planes[0], planes[1]
    if len(planes) == 2:
        for i in range(len(halves)):
            exponent[i], leading[i] = halves[i] >> 7, halves[i] >> 8 & 0x80 | halves[i] & 0x7F
        return len(halves)
    middle, last = planes[2], planes[3]
    for i in range(len(halves) // 2):
        lower, upper = halves[2 * i], halves[2 * i + 1]
        exponent[i], leading[i], middle[i], last[i] = upper >> 7, upper >> 8 & 0x80 | upper & 0x7F, lower >> 8, lower
    return len(halves) // 2


@compiled
def _join(planes: Bytes, halves: Halves) -> None:
    exponent, leading = planes[0], planes[1]
    if len(planes) == 2:
        for i in range(len(halves)):
            halves[i] = (leading[i] & 0x80) << 8 | exponent[i] << 7 | leading[i] & 0x7F
        return
    middle, last = planes[2], planes[3]
    for i in range(len(halves) // 2):
        halves[2 * i] = middle[i] << 8 | last[i]
        halves[2 * i + 1] = (leading[i] & 0x80) << 8 | exponent[i] << 7 | leading[i] & 0x7F


@compiled
def _encode_segment(symbols: Bytes, levels: Bytes, scratch: Bytes, out: Bytes) -> int:
    """Writes the segment to the start of `out`, which is as long as `symbols`, and returns its size."""
    if _is_constant(symbols):
        out[0] = symbols[0]
        return 1
    levels = _levels_for_block(symbols, levels)
    codes, passed_on = scratch[0], scratch[1]
    waiting, written = symbols, 0
    while levels[0] and len(waiting):
        width = _signed(levels[0])
        header = 1 << width
        end = written + header + _code_bytes(len(waiting), width)
        if end >= len(out):
            return _copy(symbols, out)
        _copy(levels[:header], out[written:])
        escapes = _name_symbols(waiting, levels[1:header], codes, passed_on)
        _pack(codes, width, out[written + header : end])
        waiting, written, levels = passed_on[:escapes], end, levels[header:]
    if written + 1 + len(waiting) >= len(out):
        return _copy(symbols, out)
    out[written] = 0
    return written + 1 + _copy(waiting, out[written + 1 :])


@compiled
def _decode_segment(segment: Bytes, scratch: Bytes, out: Bytes) -> bool:
    """Fills `out`. Returns False for a corrupt segment, having read nothing outside it."""
    if len(segment) == len(out):
        _copy(segment, out)
        return True
    if len(segment) < 2:
        out[:] = segment[0]
        return True
    # Each level's place and count follow from the escapes of the one before.
    starts, counts = np.empty(MAX_LEVELS, np.int64), np.empty(MAX_LEVELS, np.int64)
    depth, read, count = 0, 0, len(out)
    while segment[read]:
        width = _signed(segment[read])
        if width > MAX_WIDTH or depth == MAX_LEVELS:
            return False
        end = read + (1 << width) + _code_bytes(count, width)
        if end >= len(segment):
            return False
        starts[depth], counts[depth] = read, count
        count = _count_escapes(segment[read + (1 << width) : end], width, count)
        depth, read = depth + 1, end
    if len(segment) - read - 1 != count or depth == 0:
        return False

    known, codes = scratch[0], scratch[1]
    _copy(segment[read + 1 :], known)
    for level in range(depth - 1, -1, -1):
        start, count = starts[level], counts[level]
        width = _signed(segment[start])
        first = start + (1 << width)
        _unpack(segment[first : first + _code_bytes(count, width)], width, codes)
        _look_up(codes[:count], segment[start + 1 : first + 1], known, codes if level else out)
        known, codes = codes, known
    return True


@compiled
def _levels_for_block(symbols: Bytes, levels: Bytes) -> Bytes:
    """The tensor's levels, unless a glance at the block finds one level of its own that is a bit a symbol shorter.

    The low bytes of a log-softmax are such: each row has a few values, and every row has others.
    """
    if len(symbols) < 8 * _GLANCE:
        return levels
    counts = np.zeros(256, np.int64)
    step = (len(symbols) // _GLANCE - 1) | 1
    for i in range(_GLANCE):
        counts[symbols[i * step]] += 1

    own = np.zeros(1 + (1 << MAX_WIDTH), np.uint8)
    missed, to_beat = _GLANCE, min(_bits_for(counts, levels), 8 * _GLANCE) - _GLANCE
    for width in range(1, MAX_WIDTH):
        if width * _GLANCE >= to_beat:
            break
        for code in range(1 << (width - 1), 1 << width):
            symbol = counts.argmax()
            if counts[symbol] < _NO_CHANCE:
                break
            own[code], missed, counts[symbol] = symbol, missed - counts[symbol], 0
        if width * _GLANCE + 8 * missed < to_beat:
            own[0], to_beat = width, width * _GLANCE + 8 * missed
    own[1 << own[0] :] = 0
    return own if own[0] else levels


@compiled
def _bits_for(counts: NDArray[np.int64], levels: Bytes) -> int:
    bits, reaching = 0, _GLANCE
    while levels[0]:
        bits += levels[0] * reaching
        for symbol in levels[1 : 1 << levels[0]]:
            reaching -= counts[symbol]
        levels = levels[1 << levels[0] :]
    return bits + 8 * reaching


@compiled
def _name_symbols(symbols: Bytes, alphabet: Bytes, codes: Bytes, passed_on: Bytes) -> int:
    """Fills `codes` to a whole group, and returns how many symbols escape. `passed_on` may be `symbols`."""
    escape = np.uint8(len(alphabet))
    code_of = np.full(256, escape, np.uint8)
    for code in range(len(alphabet)):
        code_of[alphabet[code]] = code
    escapes = np.uint64(0)
    for i in range(len(symbols)):
        symbol = symbols[i]
        named = code_of[symbol]
        codes[i], passed_on[escapes] = named, symbol
        escapes += np.uint64(named == escape)
    codes[len(symbols) : len(symbols) + -len(symbols) % 64] = 0
    return _signed(escapes)


@compiled
def _look_up(codes: Bytes, alphabet: Bytes, escaped: Bytes, out: Bytes) -> None:
    """`alphabet` and `escaped` each have a spare last entry, which is read and not used. `out` may be `codes`."""
    escape = np.uint8(len(alphabet) - 1)
    taken = np.uint64(0)
    for i in range(len(codes)):
        code = codes[i]
        named, is_escape = alphabet[code], np.uint8(code == escape)
        out[i] = named ^ (named ^ escaped[taken]) * is_escape
        taken += np.uint64(is_escape)


@compiled
def _pack(codes: Bytes, width: int, out: Bytes) -> None:
    words = codes.view(np.uint64)
    for group in range(len(out) // (8 * width)):
        for bit in range(width):
            source, target = np.uint64(8 * group), np.uint64(8 * (group * width + bit))
            for i in range(np.uint64(8)):
                out[target + i] = (words[source + i] >> np.uint64(bit) & _LOW_BITS) * _GATHER >> np.uint64(56)


@compiled
def _unpack(packed: Bytes, width: int, codes: Bytes) -> None:
    words = codes.view(np.uint64)
    words[: len(packed) // width] = 0
    for group in range(len(packed) // (8 * width)):
        for bit in range(width):
            source, target = np.uint64(8 * (group * width + bit)), np.uint64(8 * group)
            for i in range(np.uint64(8)):
                words[target + i] |= _SPREAD[packed[source + i]] << np.uint64(bit)


@compiled
def _count_escapes(packed: Bytes, width: int, count: int) -> int:
    escapes = 0
    for group in range(len(packed) // (8 * width)):
        all_ones = ~np.uint64(0) >> np.uint64(max(0, 64 * (group + 1) - count))
        for bit in range(width):
            word, source = np.uint64(0), np.uint64(8 * (group * width + bit))
            for i in range(np.uint64(8)):
                word |= np.uint64(packed[source + i]) << np.uint64(8) * np.uint64(i)
            all_ones &= word
        while all_ones:  # LLVM turns this loop into a population count
            all_ones &= all_ones - np.uint64(1)
            escapes += 1
    return escapes


@compiled
def _is_constant(symbols: Bytes) -> bool:
    if symbols[0] != symbols[-1]:
        return False
    differences = 0
    for i in range(len(symbols)):
        differences |= symbols[i] ^ symbols[0]
    return differences == 0


@compiled
def _code_bytes(count: int, width: int) -> int:
    return (count + 63) // 64 * 8 * width


@compiled
def _copy(source: Bytes, target: Bytes) -> int:
    # Slice assignment would guard against overlap, and takes seconds to compile.
    for i in range(len(source)):
        target[i] = source[i]
    return len(source)


@compiled
def _signed(number: np.integer) -> int:
    # numba's int() keeps an unsigned type, and arithmetic on mixed signs would give floats.
    return int(np.int64(number))
