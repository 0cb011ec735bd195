"""The weighted activation, its gradient and the accumulating weight gradient in Triton, for Ascend and CUDA.

Operands have 16 bits, and all arithmetic is fp32. Offsets of rows are 64 bits wide, and are added to the pointers.

Shapes: M rows, F inner width, K and N features, E experts.
"""

# Triton evaluates a kernel's annotations, and gives them a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def _nonlinearity(x, ACTIVATION: tl.constexpr):
    """The value and the slope. The compiler drops what goes unused."""
    if ACTIVATION == "squared_relu":
        share = tl.where(x <= 0, 0.0, x)
        return share * share, 2 * share
    elif ACTIVATION == "swiglu":  # noqa: RET505 - Triton compiles whatever follows a return
        share = 1 / (1 + tl.exp(-x))
        return x * share, share * (1 + x * (1 - share))
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        return x * share, share + x * tl.exp(-0.5 * x * x) * 0.3989422804014327


@triton.jit
def activate(
    hidden,
    probs,
    inner,
    count,
    width,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """From `hidden` [M, HALVES * F] and `probs` [M] or None, to `inner` [M, F]."""
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    for tile in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        first, left = tl.cast(tile, tl.int64) * ROWS, count - tile * ROWS
        if probs is not None:
            weight = tl.load(probs + first + rows, rows < left, 0).to(tl.float32)[:, None]
        for start in range(0, width, COLUMNS):
            inside = (rows[:, None] < left) & (columns[None, :] < width - start)
            gates = hidden + first * HALVES * width + start + (rows[:, None] * HALVES * width + columns[None, :])
            value, _ = _nonlinearity(tl.load(gates, inside, 0).to(tl.float32), ACTIVATION)
            if HALVES == 2:
                value *= tl.load(gates + width, inside, 0).to(tl.float32)
            if probs is not None:
                value *= weight
            results = inner + first * width + start + (rows[:, None] * width + columns[None, :])
            tl.store(results, value.to(inner.dtype.element_ty), inside)


@triton.jit
def activate_backward(
    grad,
    hidden,
    probs,
    grad_hidden,
    grad_probs,
    count,
    width,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program takes whole rows, so that it sums each probability's gradient alone, in a fixed order."""
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    for tile in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        first, left = tl.cast(tile, tl.int64) * ROWS, count - tile * ROWS
        terms = tl.zeros([ROWS, COLUMNS], tl.float32)
        if probs is not None:
            weight = tl.load(probs + first + rows, rows < left, 0).to(tl.float32)[:, None]
        for start in range(0, width, COLUMNS):
            inside = (rows[:, None] < left) & (columns[None, :] < width - start)
            corner, within = first * HALVES * width + start, rows[:, None] * HALVES * width + columns[None, :]
            gate = tl.load(hidden + corner + within, inside, 0).to(tl.float32)
            incoming = grad + first * width + start + (rows[:, None] * width + columns[None, :])
            flowing = tl.load(incoming, inside, 0).to(tl.float32)
            value, slope = _nonlinearity(gate, ACTIVATION)
            up = 1.0
            if HALVES == 2:
                up = tl.load(hidden + corner + width + within, inside, 0).to(tl.float32)
            if probs is not None:
                terms += flowing * (value * up)
                flowing *= weight
            grad_gate = flowing * up * slope
            if ACTIVATION == "squared_relu":
                # As in torch's ReLU, a closed unit passes nothing on, not even NaN.
                grad_gate = tl.where(gate <= 0, 0.0, grad_gate)
            tl.store(grad_hidden + corner + within, grad_gate.to(hidden.dtype.element_ty), inside)
            if HALVES == 2:
                tl.store(grad_hidden + corner + width + within, (flowing * value).to(hidden.dtype.element_ty), inside)
        if probs is not None:
            tl.store(grad_probs + first + rows, tl.sum(terms, 1), rows < left)


@triton.jit
def accumulate_wgrad(x, grad, ends, totals, tiles, count, depth, width, SIDE: tl.constexpr, ROWS: tl.constexpr):
    """Adds each expert's `x.T @ grad` to fp32 `totals` [E, K, N]. A tile is a square of one expert's total."""
    rows, side = tl.arange(0, ROWS), tl.arange(0, SIDE)
    down, across = tl.cdiv(depth, SIDE), tl.cdiv(width, SIDE)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        expert, top, edge = tile // (down * across), tile // across % down * SIDE, tile % across * SIDE
        # Nobody has checked counts that were on the device, and wrong ones must not lead outside the operands.
        begin = tl.where(expert > 0, tl.maximum(tl.load(ends + tl.maximum(expert - 1, 0)), 0), 0)
        end = tl.minimum(tl.load(ends + expert), count)
        total = tl.zeros([SIDE, SIDE], tl.float32)
        for start in range(begin, end, ROWS):
            first, is_own = tl.cast(start, tl.int64), rows[:, None] < end - start
            own_x = x + first * depth + top + (rows[:, None] * depth + side[None, :])
            own_grad = grad + first * width + edge + (rows[:, None] * width + side[None, :])
            left = tl.load(own_x, is_own & (side[None, :] < depth - top), 0)
            total = tl.dot(tl.trans(left), tl.load(own_grad, is_own & (side[None, :] < width - edge), 0), total)
        square = totals + (tl.cast(expert, tl.int64) * depth + top) * width + edge
        square += side[:, None] * width + side[None, :]
        inside = (side[:, None] < depth - top) & (side[None, :] < width - edge)
        tl.store(square, tl.load(square, inside, 0) + total, inside)
