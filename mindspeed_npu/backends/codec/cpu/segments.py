"""Coded segments, a group of 64 symbols at a time. No loop over groups branches on the data.

Whole groups are loaded and stored only in rows of scratch, which are `SLACK` longer than a block. The segment itself
is touched by the word or the byte. Nearly all levels have width 1 or 2, and those need no table.

The levels work within the cache, and would leave memory idle. So each group fetches a line of what is read next,
from the address `upcoming` on.
"""

import numpy as np

from mindspeed_npu.backends.codec.cpu.groups import (
    Bytes,
    address_of,
    as_int,
    choose,
    count_bits,
    having_bit,
    load,
    load_chosen,
    load_word,
    look_up,
    neither,
    prefetch,
    repeat,
    store,
    store_chosen,
    store_word,
    with_bit,
)
from mindspeed_npu.backends.codec.payloads import MAX_LEVELS, MAX_WIDTH
from mindspeed_npu.backends.compiling import compiled

SLACK = 64
_ALL = np.uint64(2**64 - 1)


@compiled
def encode_segment(symbols: Bytes, count: int, levels: Bytes, table: Bytes, out: Bytes, upcoming: int) -> int:
    """Returns the size, or `count` if coding does not pay. `out` has `count` bytes, and `symbols` is used up."""
    waiting, level, written = count, 0, 0
    while levels[level] and waiting:
        width = as_int(levels[level])
        header = 1 << width
        end = written + header + (waiting + 63 >> 6) * 8 * width
        if end >= count:
            return count
        copy(levels[level : level + header], out[written:])
        codes = out[written + header : end]
        escapes = _encode_level(symbols, waiting, levels[level : level + header], table, codes, upcoming)
        waiting, level, written, upcoming = escapes, level + header, end, upcoming + waiting
    if written + 1 + waiting >= count:
        return count
    out[written] = 0
    copy(symbols[:waiting], out[written + 1 :])
    return written + 1 + waiting


@compiled
def decode_segment(segment: Bytes, count: int, table: Bytes, spare: Bytes, out: Bytes) -> bool:
    """Decodes into the row `out`. Returns False for a corrupt segment, having read nothing outside it."""
    # Each level's place follows from the escapes of the one before.
    starts = np.empty(MAX_LEVELS + 1, np.int64)
    depth, read = 0, 0
    while segment[read]:
        width = as_int(segment[read])
        if width > MAX_WIDTH or depth == MAX_LEVELS:
            return False
        end = read + (1 << width) + (count + 63 >> 6) * 8 * width
        if end >= len(segment):
            return False
        count = _count_escapes(segment[read + (1 << width) : end], width, count)
        starts[depth], depth, read = read, depth + 1, end
    if len(segment) - read - 1 != count or depth == 0:
        return False
    starts[depth] = read

    # The rows take turns, so that the first level, which is decoded last, lands in `out`.
    known, named = (spare, out) if depth % 2 else (out, spare)
    copy(segment[read + 1 :], known)
    upcoming = address_of(segment) + len(segment)
    for level in range(depth - 1, -1, -1):
        upcoming += _decode_level(segment[starts[level] : starts[level + 1]], known, table, named, upcoming)
        known, named = named, known
    return True


@compiled
def copy(source: Bytes, target: Bytes) -> None:
    # Slice assignment would guard against overlap, and takes seconds to compile.
    whole = len(source) & -64
    for at in range(0, whole, 64):
        store(target, at, load(source, at))
    for at in range(whole, len(source)):
        target[at] = source[at]


@compiled
def _encode_level(symbols: Bytes, count: int, header: Bytes, table: Bytes, codes: Bytes, upcoming: int) -> int:
    """Moves the symbols that escape to the front, and returns how many they are."""
    width, first, escapes = as_int(header[0]), repeat(header[1]), 0
    store(symbols, count, first)  # so the last group is filled with code 0
    if width == 1:
        for at in range(0, count, 64):
            prefetch(upcoming + at)
            group = load(symbols, at)
            escaping = neither(group, first, first)
            store_word(codes, at >> 3, escaping)
            store_chosen(symbols, escapes, group, escaping)
            escapes += count_bits(escaping)
    elif width == 2:
        second, third = repeat(header[2]), repeat(header[3])
        for at in range(0, count, 64):
            prefetch(upcoming + at)
            group = load(symbols, at)
            low, high = neither(group, first, third), neither(group, first, second)
            store_word(codes, at >> 2, low)
            store_word(codes, (at >> 2) + 8, high)
            store_chosen(symbols, escapes, group, low & high)
            escapes += count_bits(low & high)
    else:
        escape, lowest, highest = repeat(len(header) - 1), 255, 0
        for at in range(0, 256, 64):
            store(table, at, escape)
        for code in range(len(header) - 1):
            symbol = as_int(header[code + 1])
            table[symbol], lowest, highest = code, min(lowest, symbol), max(highest, symbol)
        for at in range(0, count, 64):
            prefetch(upcoming + at)
            group, escaping = load(symbols, at), _ALL
            named = look_up(table, lowest, highest, group, escape)
            for bit in range(width):
                word = having_bit(named, 1 << bit)
                store_word(codes, (at >> 3) * width + 8 * bit, word)
                escaping &= word
            store_chosen(symbols, escapes, group, escaping)
            escapes += count_bits(escaping)
    return escapes


@compiled
def _decode_level(level: Bytes, escaped: Bytes, table: Bytes, out: Bytes, upcoming: int) -> int:
    """Writes whole groups, and returns their length. An escape in the filling takes a byte of slack, and gives one."""
    width, first, taken = as_int(level[0]), repeat(level[1]), 0
    codes = level[1 << width :]
    if width == 1:
        for at in range(0, len(codes), 8):
            prefetch(upcoming + 8 * at)
            escaping = load_word(codes, at)
            store(out, 8 * at, load_chosen(escaped, taken, first, escaping))
            taken += count_bits(escaping)
    elif width == 2:
        second, third = repeat(level[2]), repeat(level[3])
        for at in range(0, len(codes), 16):
            prefetch(upcoming + 4 * at)
            low, high = load_word(codes, at), load_word(codes, at + 8)
            named = choose(high, third, choose(low, second, first))
            store(out, 4 * at, load_chosen(escaped, taken, named, low & high))
            taken += count_bits(low & high)
    else:
        copy(level[1 : 1 << width], table)
        for index in range(len(codes) // (8 * width)):
            prefetch(upcoming + 64 * index)
            group, escaping = repeat(0), _ALL
            for bit in range(width):
                word = load_word(codes, 8 * (index * width + bit))
                group, escaping = with_bit(group, word, 1 << bit), escaping & word
            named = look_up(table, 0, (1 << width) - 2, group, first)
            store(out, 64 * index, load_chosen(escaped, taken, named, escaping))
            taken += count_bits(escaping)
    return int(8 * len(codes) // width)


@compiled
def _count_escapes(codes: Bytes, width: int, count: int) -> int:
    escapes, done = 0, 0
    # With a width that it knows, the compiler counts several groups at once.
    if width <= 2:
        done = count >> 6
        if width == 1:
            for index in range(done):
                escapes += count_bits(load_word(codes, 8 * index))
        else:
            for index in range(done):
                escapes += count_bits(load_word(codes, 16 * index) & load_word(codes, 16 * index + 8))
    for index in range(done, count + 63 >> 6):
        escaping = _ALL >> np.uint64(max(0, 64 * (index + 1) - count))
        for bit in range(width):
            escaping &= load_word(codes, 8 * (index * width + bit))
        escapes += count_bits(escaping)
    return escapes
