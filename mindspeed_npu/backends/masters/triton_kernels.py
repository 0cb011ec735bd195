"""Split, merge and AdamW in Triton, one pass over memory each, for Ascend and CUDA. portable.py has the layout.

Halves travel as int16 and are worked on as int32, with masks, sums and shifts by a constant. Those are vector
instructions on Atlas A2 and A3, where a shift by a vector would be a scalar loop. Every value fits an int16 before it
is narrowed to one.

Each program takes every `num_programs`-th tile, or chunk of tiles. Starts are 64 bits wide.
"""

# Triton evaluates a kernel's annotations, and gives them a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

WORD = tl.constexpr(16)


@triton.jit
def _carry(bits):
    past_half = ((bits & 0xFFFF) + 0x7FFF + ((bits >> 16) & 1)) >> 16
    # A NaN is cut short, unless that would leave an infinity. Both masks are all ones where they hold.
    is_nan = (0x7F800000 - (bits & 0x7FFFFFFF)) >> 31
    no_high_payload = ((bits & 0x7F0000) - 1) >> 31
    return past_half + (is_nan & (-no_high_payload - past_half))


@triton.jit
def _read(weight, low, carries, bit_values, start, left, TILE: tl.constexpr):
    """The bits of the `left` masters from `start` on, and zeros after them."""
    lanes, words = tl.arange(0, TILE), tl.arange(0, TILE // WORD)
    high_half = tl.load(weight + start + lanes, lanes < left, 0).to(tl.int32)
    low_half = tl.load(low + start + lanes, lanes < left, 0).to(tl.int32) & 0xFFFF
    packed = tl.load(carries + start // WORD + words, words < tl.cdiv(left, WORD), 0).to(tl.int32)
    own_bit = packed[:, None] & tl.load(bit_values + tl.arange(0, WORD))[None, :]
    carry = ((tl.reshape(own_bit, [TILE]) & 0xFFFF) + 0xFFFF) >> 16
    bits = ((high_half - carry) << 16) | low_half
    return tl.where(_carry(bits) == carry, bits, high_half << 16)


@triton.jit
def _write(bits, weight, low, carries, bit_values, start, left, TILE: tl.constexpr):
    """Stores `left` masters from `start` on. The `bits` after them must not carry."""
    lanes, words = tl.arange(0, TILE), tl.arange(0, TILE // WORD)
    carry = _carry(bits)
    own_bit = tl.reshape(carry, [TILE // WORD, WORD]) * tl.load(bit_values + tl.arange(0, WORD))[None, :]
    # The sum is exact in fp32, for which A2 and A3 have a reducing instruction.
    packed = tl.sum(own_bit.to(tl.float32), 1).to(tl.int32)
    tl.store(weight + start + lanes, ((bits >> 16) + carry).to(tl.int16), lanes < left)
    tl.store(low + start + lanes, ((bits & 0x7FFF) - (bits & 0x8000)).to(tl.int16), lanes < left)
    tl.store(carries + start // WORD + words, packed.to(tl.int16), words < tl.cdiv(left, WORD))


@triton.jit
def split(master, weight, low, carries, bit_values, count, TILE: tl.constexpr):
    lanes = tl.arange(0, TILE)
    for start in range(tl.program_id(0).to(tl.int64) * TILE, count, tl.num_programs(0).to(tl.int64) * TILE):
        left = tl.minimum(count - start, TILE).to(tl.int32)
        _write(tl.load(master + start + lanes, lanes < left, 0), weight, low, carries, bit_values, start, left, TILE)


@triton.jit
def merge(master, weight, low, carries, bit_values, count, TILE: tl.constexpr):
    lanes = tl.arange(0, TILE)
    for start in range(tl.program_id(0).to(tl.int64) * TILE, count, tl.num_programs(0).to(tl.int64) * TILE):
        left = tl.minimum(count - start, TILE).to(tl.int32)
        tl.store(master + start + lanes, _read(weight, low, carries, bit_values, start, left, TILE), lanes < left)


@triton.jit
def step_tile(
    first, second, weight, low, carries, grad, bit_values, start, left,
    beta1, gain1, beta2, gain2, eps, decay, size, root_scale, scale, TILE: tl.constexpr,
):  # fmt: skip
    """Returns the new moments. Every sum is an explicit `fma`, so that all kernels that use this round alike."""
    lanes = tl.arange(0, TILE)
    g = tl.load(grad + start + lanes, lanes < left, 0).to(tl.float32) * scale
    first, second = tl.fma(first, beta1, g * gain1), tl.fma(second, beta2, g * gain2 * g)
    master = _read(weight, low, carries, bit_values, start, left, TILE).to(tl.float32, bitcast=True)
    # The plain root and quotient are approximate on CUDA.
    master = tl.fma(master, decay, tl.div_rn(first, tl.fma(tl.sqrt_rn(second), root_scale, eps)) * -size)
    _write(master.to(tl.int32, bitcast=True), weight, low, carries, bit_values, start, left, TILE)
    if scale != 1:
        tl.store(grad + start + lanes, g.to(grad.dtype.element_ty), lanes < left)
    return first, second


@triton.jit(do_not_specialize=["chunks"])
def adamw(
    table, weight, low, carries, grad, exp_avg, exp_avg_sq, bit_values, factors, chunks,
    beta1, gain1, beta2, gain2, eps, decay, size, root_scale, scale,
    TILE: tl.constexpr, CHUNK: tl.constexpr, UNIT: tl.constexpr,
):  # fmt: skip
    """Works through the chunks of many runs, which `table` locates: see triton_table.py. `factors` may be None."""
    lanes = tl.arange(0, TILE)
    if factors is not None:
        size, root_scale, scale = tl.load(factors), tl.load(factors + 1), tl.load(factors + 2)
        chunks = tl.where(tl.load(factors + 3) == 0, chunks, 0)
    for chunk in range(tl.program_id(0), chunks, tl.num_programs(0)):
        row = table + tl.load(table + chunk)
        begin = (chunk - tl.load(row + 7)) * CHUNK
        end = tl.minimum(tl.load(row + 6) * UNIT, begin + CHUNK)
        weights, lows, words = weight + tl.load(row) * UNIT, low + tl.load(row + 1) * UNIT, carries + tl.load(row + 2)
        grads = grad + tl.load(row + 3) * UNIT
        firsts, seconds = exp_avg + tl.load(row + 4) * UNIT, exp_avg_sq + tl.load(row + 5) * UNIT
        for start in range(begin, end, TILE):
            left = tl.minimum(end - start, TILE).to(tl.int32)
            first = tl.load(firsts + start + lanes, lanes < left, 0)
            second = tl.load(seconds + start + lanes, lanes < left, 0)
            first, second = step_tile(
                first, second, weights, lows, words, grads, bit_values, start, left,
                beta1, gain1, beta2, gain2, eps, decay, size, root_scale, scale, TILE,
            )  # fmt: skip
            tl.store(firsts + start + lanes, first, lanes < left)
            tl.store(seconds + start + lanes, second, lanes < left)
