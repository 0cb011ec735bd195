"""Split, merge and AdamW in Triton, one pass over memory each, for Ascend and CUDA. portable.py has the layout.

Halves travel as int16 and are worked on as int32, with masks, sums and shifts by a constant. Those are vector
instructions on Atlas A2 and A3, where a shift by a vector would be a scalar loop. Every value fits an int16 before it
is narrowed to one.

Each program takes every `num_programs`-th tile. A tile's start is 64 bits wide, and is added to the pointers.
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
    own_bit = packed[:, None] & tl.load(bit_values + tl.arange(0, WORD)).to(tl.int32)[None, :]
    carry = ((tl.reshape(own_bit, [TILE]) & 0xFFFF) + 0xFFFF) >> 16
    bits = ((high_half - carry) << 16) | low_half
    return tl.where(_carry(bits) == carry, bits, high_half << 16)


@triton.jit
def _write(bits, weight, low, carries, bit_values, start, left, TILE: tl.constexpr):
    """Stores `left` masters from `start` on. The `bits` after them must not carry."""
    lanes, words = tl.arange(0, TILE), tl.arange(0, TILE // WORD)
    carry = _carry(bits)
    own_bit = tl.reshape(carry, [TILE // WORD, WORD]) * tl.load(bit_values + tl.arange(0, WORD)).to(tl.int32)[None, :]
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
def adamw(
    grad,
    exp_avg,
    exp_avg_sq,
    beta1,
    gain1,
    beta2,
    gain2,
    root_scale,
    eps,
    decay,
    size,
    weight,
    low,
    carries,
    bit_values,
    count,
    TILE: tl.constexpr,
):
    """`grad` is fp32, or the bits of bf16 as int16."""
    lanes = tl.arange(0, TILE)
    for start in range(tl.program_id(0).to(tl.int64) * TILE, count, tl.num_programs(0).to(tl.int64) * TILE):
        left = tl.minimum(count - start, TILE).to(tl.int32)
        g = tl.load(grad + start + lanes, lanes < left, 0)
        if g.dtype == tl.int16:
            g = (g.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        first = tl.load(exp_avg + start + lanes, lanes < left, 0) * beta1 + g * gain1
        second = tl.load(exp_avg_sq + start + lanes, lanes < left, 0) * beta2 + g * gain2 * g
        master = _read(weight, low, carries, bit_values, start, left, TILE).to(tl.float32, bitcast=True)
        # The plain root and quotient are approximate on CUDA.
        master = master * decay - tl.div_rn(first, tl.sqrt_rn(second) * root_scale + eps) * size
        _write(master.to(tl.int32, bitcast=True), weight, low, carries, bit_values, start, left, TILE)
        tl.store(exp_avg + start + lanes, first, lanes < left)
        tl.store(exp_avg_sq + start + lanes, second, lanes < left)
