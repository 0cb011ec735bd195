"""tiles.py in Triton, for Ascend and CUDA: one pass to pack, one to unpack, and a move of the pools alone to trim.

Conditions are masks and minima of int32, since A2 and A3 compare integers in scalar loops. They would also load and
store scattered bytes one by one. So under `ON_CHIP`, escapes move by gathers within the tile, and reach memory in runs.
"""

# Triton evaluates a kernel's annotations, and gives them a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from mindspeed_npu.backends.codec import tiles as layout

TILE, HALF, WORDS = (tl.constexpr(layout.TILE // share) for share in (1, 2, 8))
TILE_BITS = tl.constexpr(layout.TILE.bit_length() - 1)
BELOW, DENSE, FAR = tl.constexpr(layout.BELOW), tl.constexpr(layout.DENSE), tl.constexpr(layout.FAR)


@triton.jit
def _sum(numbers, axis: tl.constexpr, ON_CHIP: tl.constexpr):
    """Ours are exact in fp32, for which A2 and A3 have a reducing instruction."""
    return tl.sum(numbers.to(tl.float32), axis).to(tl.int32) if ON_CHIP else tl.sum(numbers, axis)


@triton.jit
def _power_of_two(exponents):
    return ((exponents + 127) << 23).to(tl.float32, bitcast=True).to(tl.int32)


@triton.jit
def _signed(halves):
    return ((halves & 0x7FFF) - (halves & 0x8000)).to(tl.int16)


@triton.jit
def _pick(numbers, places):
    return tl.gather(numbers.to(tl.float32), places, 0).to(tl.int32)


@triton.jit
def _places(chosen, ON_CHIP: tl.constexpr):
    """How many lanes are chosen before each. On A2 and A3 `cumsum` is a scalar loop, so there the reach doubles."""
    if ON_CHIP:
        lanes = tl.arange(0, TILE)
        counts = (_pick(chosen, tl.maximum(lanes - 1, 0)) * tl.minimum(lanes, 1)).to(tl.float32)
        for level in range(TILE_BITS):
            counts += tl.gather(counts, tl.maximum(lanes - (1 << level), 0), 0)
        places = counts.to(tl.int32)
    else:
        places = tl.cumsum(chosen, 0) - chosen
    return places


@triton.jit
def _compacted(symbols, chosen):
    """Each place searches for the last lane that claims it."""
    places, lanes = _places(chosen, True), tl.arange(0, TILE)
    source = tl.zeros([TILE], tl.int32)
    for level in range(TILE_BITS):
        step = HALF >> level
        source += ((_pick(places, source + step) - lanes - 1) >> 31) & step
    return _pick(symbols, source)


@triton.jit
def _pack_exponents(exponents, codes, nibbles, far, ON_CHIP: tl.constexpr):
    """Fills one tile's room. Returns its base, its first, and how many nibbles and far bytes it has."""
    lanes, pairs = tl.arange(0, TILE), tl.arange(0, HALF)
    nonzero = _sum(tl.minimum(exponents, 1), 0, ON_CHIP)
    base = _sum(exponents, 0, ON_CHIP) // (nonzero + 1)
    first = tl.where(nonzero >= DENSE, base, 0)
    is_other = tl.minimum((exponents - first) & 255, 1)
    code = tl.minimum((exponents - base - 1) & 255, 2)
    escapes = (code >> 1) & is_other
    code = tl.maximum(code, 3 - 3 * is_other)
    words = _sum(tl.reshape(code, [WORDS, 8]) * _power_of_two(2 * tl.arange(0, 8))[None, :], 1, ON_CHIP)
    tl.store(codes + tl.arange(0, WORDS), _signed(words))

    nibble = (exponents - base + BELOW) & 255
    nibble = tl.minimum(nibble - (((BELOW - nibble) >> 31) & 2), FAR)
    are_far = ((nibble + 1) >> 4) & escapes
    count, far_count = _sum(escapes, 0, ON_CHIP), _sum(are_far, 0, ON_CHIP)
    if ON_CHIP:
        run = _compacted(nibble, escapes)
        joined = _pick(run, 2 * pairs) + 16 * _pick(run, 2 * pairs + 1)
    else:
        # The far bytes' room serves as scratch, and stays in the cache.
        tl.store(far + _places(escapes, False), nibble.to(tl.uint8), escapes != 0)
        tl.debug_barrier()
        both = tl.load(far.to(tl.pointer_type(tl.int16)) + pairs, pairs < (count + 15) // 16 * 8, 0).to(tl.int32)
        joined = (both & 15) | ((both >> 4) & 0xF0)
        tl.debug_barrier()
    tl.store(nibbles + pairs, joined.to(tl.uint8), pairs < (count + 15) // 16 * 8)
    if far_count > 0:
        if ON_CHIP:
            tl.store(far + lanes, _compacted(exponents, are_far).to(tl.uint8), lanes < far_count)
        else:
            tl.store(far + _places(are_far, False), exponents.to(tl.uint8), are_far != 0)
    return base, first, count, far_count


@triton.jit
def _expanded(pool, places, chosen, length, ON_CHIP: tl.constexpr):
    """The pool's bytes at the chosen places, which are below `length`. The other lanes hold anything."""
    if ON_CHIP:
        lanes = tl.arange(0, TILE)
        found = _pick(tl.load(pool + lanes, lanes < length, 0).to(tl.int32) & 255, places * chosen)
    else:
        found = tl.load(pool + places, chosen != 0, 0).to(tl.int32)
    return found


@triton.jit
def _unpack_exponents(base, first, codes, nibbles, odd, far, ON_CHIP: tl.constexpr):
    """`odd` is 1 if the tile's nibbles begin in the middle of a byte."""
    words = tl.load(codes + tl.arange(0, WORDS)).to(tl.int32) & 0xFFFF
    if ON_CHIP:
        lanes = tl.arange(0, TILE)
        code = ((_pick(words, lanes >> 3) * _power_of_two(14 - 2 * (lanes & 7))) >> 14) & 3
    else:
        code = tl.reshape(words[:, None] >> 2 * tl.arange(0, 8)[None, :], [TILE]) & 3
    is_first = (code + 1) >> 2
    escapes = (code >> 1) - is_first
    places = _places(escapes, ON_CHIP) + odd
    joined = _expanded(nibbles, places >> 1, escapes, (_sum(escapes, 0, ON_CHIP) + odd + 1) // 2, ON_CHIP)
    nibble = ((joined * (16 - 15 * (places & 1))) >> 4) & 15
    named = nibble - BELOW + (((BELOW - nibble) >> 31) & 2)
    exponents = (base + code + 1 + escapes * (named - 3)) & 255
    exponents += is_first * (first - exponents)
    are_far = ((nibble + 1) >> 4) & escapes
    far_count = _sum(are_far, 0, ON_CHIP)
    if far_count > 0:
        exponents += are_far * (_expanded(far, _places(are_far, ON_CHIP), are_far, far_count, ON_CHIP) - exponents)
    return exponents


@triton.jit
def _read(values, left):
    """A whole tile needs no mask, which would keep CUDA from loading vectors when the count is ragged."""
    lanes = tl.arange(0, TILE)
    if left == TILE:  # noqa: SIM108
        bits = tl.load(values + lanes)
    else:
        bits = tl.load(values + lanes, lanes < left, 0)
    return bits.to(tl.int32)


@triton.jit
def pack_tile(
    bits, tile, raw, extra, codes, anchors, starts, nibbles, far, figures, tiles,
    WIDE: tl.constexpr, MANTISSA: tl.constexpr, ON_CHIP: tl.constexpr,
):  # fmt: skip
    lanes, start = tl.arange(0, TILE), tile * TILE
    uses_extra = 0
    if WIDE:
        tl.store(extra + start + lanes, _signed(bits))
        uses_extra = _sum(tl.minimum(bits & 0xFFFF, 1), 0, ON_CHIP)
        bits = bits >> 16
    rest = (bits & ((1 << MANTISSA) - 1)) | ((bits & 0x8000) >> (15 - MANTISSA))
    if MANTISSA > 7:
        tl.store(extra + start + lanes, (rest >> 8).to(tl.uint8))
        rest = rest & 255
    tl.store(raw + start + lanes, rest.to(tl.uint8))
    largest = tl.max(rest.to(tl.float32), 0).to(tl.int32) if ON_CHIP else tl.max(rest, 0)
    base, first, nibble_count, far_count = _pack_exponents(
        (bits & 0x7FFF) >> MANTISSA, codes + tile * WORDS, nibbles + tile * HALF, far + start, ON_CHIP
    )
    tl.store(anchors + tile, base.to(tl.uint8))
    tl.store(anchors + tiles + tile, first.to(tl.uint8))
    tl.store(starts + tile, start)
    tl.store(starts + tiles + tile, start)
    tl.store(figures + tile, (nibble_count + 1) & -2)
    tl.store(figures + tiles + tile, far_count)
    tl.store(figures + 2 * tiles + tile, largest)
    tl.store(figures + 3 * tiles + tile, uses_extra)


@triton.jit(do_not_specialize=["count", "tiles"])
def pack(
    values, raw, extra, codes, anchors, starts, nibbles, far, figures, count, tiles,
    MANTISSA: tl.constexpr, ON_CHIP: tl.constexpr,
):  # fmt: skip
    """`values` are int16 or int32, and `codes` int16. `figures` [4, tiles] gets a draft's figures for each tile."""
    WIDE: tl.constexpr = values.dtype.element_ty == tl.int32
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        start = tile * TILE
        bits = _read(values + start, tl.minimum(count - start, TILE))
        pack_tile(bits, tile, raw, extra, codes, anchors, starts, nibbles, far, figures, tiles, WIDE, MANTISSA, ON_CHIP)


@triton.jit
def _move(source, target, length, RUN: tl.constexpr):
    lanes = tl.arange(0, RUN)
    for done in range(0, length, RUN):
        tl.store(target + done + lanes, tl.load(source + done + lanes, lanes < length - done), lanes < length - done)


@triton.jit(do_not_specialize=["tiles"])
def trim(roomy_nibbles, roomy_far, sizes, ends, starts, nibbles, far, tiles, RUN: tl.constexpr):
    """`sizes` are the first two rows of `figures`, and `ends` their running sums."""
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        count, far_count = tl.load(sizes + tile), tl.load(sizes + tiles + tile)
        start, far_start = tl.load(ends + tile) - count, tl.load(ends + tiles + tile) - far_count
        _move(roomy_nibbles + tile * HALF, nibbles + start // 2, count // 2, RUN)
        _move(roomy_far + tile * TILE, far + far_start, far_count, RUN)
        tl.store(starts + tile, start)
        tl.store(starts + tiles + tile, far_start)


@triton.jit
def unpack_tile(
    tile, raw, extra, codes, anchors, starts, nibbles, far, tiles,
    WIDE: tl.constexpr, MANTISSA: tl.constexpr, HAS_EXTRA: tl.constexpr, ON_CHIP: tl.constexpr,
):  # fmt: skip
    lanes, start = tl.arange(0, TILE), tile * TILE
    rest = tl.load(raw + start + lanes).to(tl.int32) & 255
    base, first = tl.load(anchors + tile).to(tl.int32) & 255, tl.load(anchors + tiles + tile).to(tl.int32) & 255
    place, far_start = tl.load(starts + tile), tl.load(starts + tiles + tile)
    exponents = _unpack_exponents(
        base, first, codes + tile * WORDS, nibbles + place // 2, place & 1, far + far_start, ON_CHIP
    )
    if MANTISSA > 7:
        rest = rest | (tl.load(extra + start + lanes).to(tl.int32) << 8)
    bits = (rest & ((1 << MANTISSA) - 1)) + (exponents << MANTISSA) - ((rest >> MANTISSA) << 15)
    if WIDE:
        bits = bits << 16
        if HAS_EXTRA:
            bits = bits | (tl.load(extra + start + lanes).to(tl.int32) & 0xFFFF)
    return bits


@triton.jit(do_not_specialize=["count", "tiles"])
def unpack(
    values, raw, extra, codes, anchors, starts, nibbles, far, count, tiles,
    MANTISSA: tl.constexpr, HAS_EXTRA: tl.constexpr, ON_CHIP: tl.constexpr,
):  # fmt: skip
    WIDE: tl.constexpr = values.dtype.element_ty == tl.int32
    lanes = tl.arange(0, TILE)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        start = tile * TILE
        bits = unpack_tile(
            tile, raw, extra, codes, anchors, starts, nibbles, far, tiles, WIDE, MANTISSA, HAS_EXTRA, ON_CHIP
        )
        if count - start >= TILE:
            tl.store(values + start + lanes, bits.to(values.dtype.element_ty))
        else:
            tl.store(values + start + lanes, bits.to(values.dtype.element_ty), lanes < count - start)
