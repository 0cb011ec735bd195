"""RMSNorm and LayerNorm in Triton, for Ascend and CUDA. Rows are contiguous, and all arithmetic is fp32.

A tile has ROWS rows and COLUMNS columns. If that is their WHOLE width, each pass reads them once. `means` is None for
RMSNorm, and `offset` is 1 for a zero-centred weight. A tile's start is 64 bits wide, and is added to the pointers.
"""

# Triton evaluates a kernel's annotations, and gives them a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def _tile(first, start, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Where the tile from row `first` and column `start` begins, the places of its elements, and which exist."""
    lines, lanes = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    left = tl.minimum(count - first, ROWS).to(tl.int32)
    return first * width + start, lines * width + lanes, (lines < left) & (lanes < width - start)


@triton.jit
def _read(rows, first, start, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    corner, places, inside = _tile(first, start, count, width, ROWS, COLUMNS)
    return tl.load(rows + corner + places, inside, 0.0).to(tl.float32)


@triton.jit
def _write(rows, values, first, start, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    corner, places, inside = _tile(first, start, count, width, ROWS, COLUMNS)
    tl.store(rows + corner + places, values.to(rows.dtype.element_ty), inside)


@triton.jit
def _get(vector, start, length, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    return tl.load(vector + start + lanes, lanes < tl.minimum(length - start, SIZE).to(tl.int32), 0.0).to(tl.float32)


@triton.jit
def _put(vector, values, start, length, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    tl.store(vector + start + lanes, values, lanes < tl.minimum(length - start, SIZE).to(tl.int32))


@triton.jit
def _centred(values, mean, start, width, COLUMNS: tl.constexpr):
    """The padding stays zero. A2 and A3 compare integers on their scalar cores, and floats on the vector cores."""
    is_inside = tl.arange(0, COLUMNS).to(tl.float32) < (width - start).to(tl.float32)
    return tl.where(is_inside[None, :], values - mean[:, None], 0.0)


@triton.jit
def _mean(values, width):
    # The plain root and quotient are approximate on CUDA.
    return tl.div_rn(tl.sum(values, 1), width.to(tl.float32))


@triton.jit(do_not_specialize=["count"])
def forward(
    rows, weight, bias, normed, means, rstds, count, width, eps, offset,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    """Wider rows are read again for each statistic and for the result, while the cache still holds them."""
    width, zero = tl.cast(width, tl.int32), tl.cast(0, tl.int32)
    for first in range(tl.program_id(0).to(tl.int64) * ROWS, count, tl.num_programs(0).to(tl.int64) * ROWS):
        values = _read(rows, first, zero, count, width, ROWS, COLUMNS)
        if means is not None:
            total = values
            if not WHOLE:
                for start in range(COLUMNS, width, COLUMNS):
                    total += _read(rows, first, start, count, width, ROWS, COLUMNS)
            mean = _mean(total, width)
            _put(means, mean, first, count, ROWS)
            values = _centred(values, mean, zero, width, COLUMNS)
        squares = values * values
        if not WHOLE:
            for start in range(COLUMNS, width, COLUMNS):
                more = _read(rows, first, start, count, width, ROWS, COLUMNS)
                if means is not None:
                    more = _centred(more, mean, start, width, COLUMNS)
                squares += more * more
        rstd = tl.div_rn(tl.full([ROWS], 1.0, tl.float32), tl.sqrt_rn(_mean(squares, width) + eps))
        _put(rstds, rstd, first, count, ROWS)

        for start in range(0, 1 if WHOLE else width, COLUMNS):
            if not WHOLE:
                values = _read(rows, first, start, count, width, ROWS, COLUMNS)
                if means is not None:
                    values -= mean[:, None]
            result = values * rstd[:, None] * (_get(weight, start, width, COLUMNS) + offset)[None, :]
            if bias is not None:
                result += _get(bias, start, width, COLUMNS)[None, :]
            _write(normed, result, first, start, count, width, ROWS, COLUMNS)


@triton.jit
def _unit(rows, means, rstd, first, start, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The normalized tile, before its gain."""
    values = _read(rows, first, start, count, width, ROWS, COLUMNS)
    if means is not None:
        values = _centred(values, _get(means, first, count, ROWS), start, width, COLUMNS)
    return values * rstd[:, None]


@triton.jit(do_not_specialize=["count"])
def projections(
    grads, rows, weight, means, rstds, slopes, levels, count, width, offset, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """For rows wider than a tile: the means over each row of the scaled gradient times the unit row, and alone."""
    for first in range(tl.program_id(0).to(tl.int64) * ROWS, count, tl.num_programs(0).to(tl.int64) * ROWS):
        rstd = _get(rstds, first, count, ROWS)
        along, alone = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, width, COLUMNS):
            gain = _get(weight, start, width, COLUMNS) + offset
            scaled = _read(grads, first, start, count, width, ROWS, COLUMNS) * gain[None, :]
            along += scaled * _unit(rows, means, rstd, first, start, count, width, ROWS, COLUMNS)
            alone += scaled
        _put(slopes, _mean(along, width), first, count, ROWS)
        if means is not None:
            _put(levels, _mean(alone, width), first, count, ROWS)


@triton.jit(do_not_specialize=["count", "parts"])
def backward(
    grads, rows, weight, means, rstds, slopes, levels, grad_rows, weight_sums, bias_sums, count, width, parts, offset,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The rows are dealt out to `parts`, each of which sums the parameters' gradients into a row of its own.

    So no sum is atomic, and each keeps its order. `slopes` is None if a tile has the whole width.
    """
    width = tl.cast(width, tl.int32)
    for task in range(tl.program_id(0), parts * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        part, start = (task % parts).to(tl.int64), task // parts * COLUMNS
        gain = _get(weight, start, width, COLUMNS) + offset
        weight_sum, bias_sum = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in tl.range(part * ROWS, count, tl.cast(parts, tl.int64) * ROWS, num_stages=STAGES):
            grad, rstd = _read(grads, first, start, count, width, ROWS, COLUMNS), _get(rstds, first, count, ROWS)
            unit = _unit(rows, means, rstd, first, start, count, width, ROWS, COLUMNS)
            weight_sum += grad * unit
            bias_sum += grad
            scaled = grad * gain[None, :]
            slope = _mean(scaled * unit, width) if slopes is None else _get(slopes, first, count, ROWS)
            result = scaled - unit * slope[:, None]
            if means is not None:
                result -= (_mean(scaled, width) if slopes is None else _get(levels, first, count, ROWS))[:, None]
            _write(grad_rows, result * rstd[:, None], first, start, count, width, ROWS, COLUMNS)
        _put(weight_sums + part * width, tl.sum(weight_sum, 0), start, width, COLUMNS)
        if bias_sums is not None:
            _put(bias_sums + part * width, tl.sum(bias_sum, 0), start, width, COLUMNS)
