"""The inner loops of a bf16 matmul on AVX-512's dot product, which adds the products of two pairs to each fp32 lane.

The right operand is packed into *panels* of `PANEL` columns: 32-bit words [pairs of the depth, PANEL], each a column's
two values. The left operand's pairs are read where they lie. Missing values of a panel are zeros.

Other CPUs get the two instructions spelt out. That is too slow to use, but lets any machine test all the rest.
"""

from llvmlite import ir
from numba import types

from mindspeed_npu.backends.compiling import target_has
from mindspeed_npu.backends.cpu_floats import write
from mindspeed_npu.backends.tracing import LANES, LINE_BYTES, Code, Memory, Span, Total, compiled_inline
from mindspeed_npu.backends.vectors import INT16, INT32, Value, call

# A tile's sums take 24 of the 32 registers.
PANEL, TILE_ROWS = 4 * LANES, 6
# A panel's width in a bf16 matrix.
STRIP_BYTES = 2 * PANEL
PACE_BITS = 16
_HALVES = 2 * LANES
# Rows of a wide matrix lie on different pages, which the CPU's own prefetcher does not cross.
_ROWS_AHEAD = 8


@compiled_inline
def pack_rows(
    code: Code, source: Memory, start: Value, stride: Value, depth: Value, width: Value, panels: Memory, size: Value
) -> None:
    """Packs the matrix [depth, width] at `start` into panels that lie `size` words apart."""
    for pair in code.range((depth + 1) // 2):
        even = source + start + pair * 2 * stride
        odd_width = width.where(pair * 2 + 1 < depth, 0)
        for panel in code.range((width + (PANEL - 1)) // PANEL):
            target = panels + panel * size + pair * PANEL
            for row in (_ROWS_AHEAD, _ROWS_AHEAD + 1):
                (even + stride * row).prefetch(Span(panel * PANEL, lanes=PANEL))
            for half in range(0, PANEL, _HALVES):
                first = even[code.span_before(width, panel * PANEL + half, _HALVES)]
                second = (even + stride)[code.span_before(odd_width, panel * PANEL + half, _HALVES)]
                target[Span(half, lanes=_HALVES)] = first.interleaved(second).reinterpreted(INT32, _HALVES)


@compiled_inline
def pack_columns(
    code: Code, source: Memory, start: Value, depth: Value, width: Value, panels: Memory, size: Value
) -> None:
    """As `pack_rows`, from the contiguous transpose, [width, depth]. It writes whole squares of `LANES` pairs."""
    for square in code.range((width + (PANEL - 1)) // PANEL * (PANEL // LANES)):
        first, panel = square * LANES, square // (PANEL // LANES)
        target = panels + panel * size + (first - panel * PANEL)
        # Columns past the end repeat the last one. Their sums are never stored.
        columns = [source + start + (first + i).where(first + i < width, width - 1) * depth for i in range(LANES)]
        for step in code.range((depth + (_HALVES - 1)) // _HALVES):
            at = code.span_before(depth, step * _HALVES, _HALVES)
            for pair, words in enumerate(_transposed([column[at].reinterpreted(INT32, LANES) for column in columns])):
                target[Span((step * LANES + pair) * PANEL)] = words


def _transposed(rows: list[Value]) -> list[Value]:
    """Swaps the off-diagonal blocks of every size."""
    for block in (8, 4, 2, 1):
        upper = [lane - block + LANES if lane & block else lane for lane in range(LANES)]
        lower = [pick + block for pick in upper]
        rows = [rows[i & ~block].shuffled(rows[i | block], lower if i & block else upper) for i in range(LANES)]
    return rows


@compiled_inline
def multiply_tile(
    code: Code,
    left: Memory,
    left_layout: tuple[Value, Value, Value],
    panels: Memory,
    panel_start: Value,
    pairs: Value,
    out: Memory,
    tile: tuple[Value, Value, Value, Value],
    fetch: tuple[Value, Value, Value, Value],
) -> None:
    """Multiplies up to `TILE_ROWS` rows of words by one panel. The product replaces bf16, and is added to fp32.

    Meanwhile it fetches strips of `STRIP_BYTES` that lie `spacing` apart from `address` on. `position` and `pace`
    say which comes first and how many go by with each pair, in units of 2^-`PACE_BITS`.
    """
    (left_start, row_step, pair_step), (out_start, out_stride, height, width) = left_layout, tile
    address, spacing, position, pace = fetch
    for tile_row in code.range(height):
        (out + out_start + out_stride * tile_row).prefetch(Span(0, lanes=PANEL))
    for rows in range(1, TILE_ROWS + 1):
        with code.when(height == rows):
            sums = [[code.total() for _ in range(0, PANEL, LANES)] for _ in range(rows)]
            for pair in code.range(pairs):
                strip = address + ((position + pair * pace) >> PACE_BITS) * spacing
                for offset in range(0, STRIP_BYTES, LINE_BYTES):
                    code.prefetch(strip + offset, level=2)
                columns = [panels[Span(panel_start + pair * PANEL + lane)] for lane in range(0, PANEL, LANES)]
                for row, totals in enumerate(sums):
                    word = left[left_start + row_step * row + pair * pair_step].spread(LANES)
                    for total, column in zip(totals, columns, strict=True):
                        total.value = _dot(total.value, word, column)
            for row, totals in enumerate(sums):
                _store(code, out + out_start + out_stride * row, width, totals)


def _dot(total: Value, left: Value, right: Value) -> Value:
    if not target_has("avx512bf16"):
        total += (left >> 16 << 16).as_float() * (right >> 16 << 16).as_float()
        return total + (left << 16).as_float() * (right << 16).as_float()
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return total.wrap(call(total.builder, name, total.raw.type, total.raw, left.raw, right.raw))


def _store(code: Code, row: Memory, width: Value, totals: list[Total]) -> None:
    if row.dtype == types.float32:
        for index, total in enumerate(totals):
            row[code.span_before(width, index * LANES)] += total.value
        return
    if not target_has("avx512bf16"):
        for index, total in enumerate(totals):
            write(row, code.span_before(width, index * LANES), total.value)
        return
    name, halves = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(INT16, _HALVES)
    for index in range(0, len(totals), 2):
        rounded = call(code.builder, name, halves, totals[index + 1].value.raw, totals[index].value.raw)
        row[code.span_before(width, index * LANES, _HALVES)] = Value(code.builder, rounded)
