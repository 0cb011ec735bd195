"""Gather and combine in Triton, for Ascend and CUDA. A tile is a run of one token's columns.

So every access is to contiguous memory at a scalar offset, which Ascend moves in bulk, and a token is read or written
once. `routed` points to the count of rows that are not spare, or is None if there are no others.
"""

# Triton evaluates a kernel's annotations, and gives them a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def gather(tokens, rows, places, routed, tiles, width, TOP_K: tl.constexpr, TILE: tl.constexpr):
    lanes, runs = tl.arange(0, TILE), tl.cdiv(width, TILE)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        token, start = tl.cast(tile // runs, tl.int64), tile % runs * TILE
        inside = lanes < width - start
        values = tl.load(tokens + token * width + start + lanes, inside)
        for slot in range(TOP_K):
            place = tl.load(places + token * TOP_K + slot)
            row = rows + place.to(tl.int64) * width + start
            if routed is None:  # noqa: SIM114 - Triton evaluates both sides of an `or`
                tl.store(row + lanes, values, inside)
            elif place < tl.load(routed):
                tl.store(row + lanes, values, inside)
            else:
                tl.store(row + lanes, tl.zeros_like(values), inside)


@triton.jit
def combine(rows, tokens, places, routed, tiles, width, TOP_K: tl.constexpr, TILE: tl.constexpr):
    lanes, runs = tl.arange(0, TILE), tl.cdiv(width, TILE)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        token, start = tl.cast(tile // runs, tl.int64), tile % runs * TILE
        total = tl.zeros([TILE], tl.float32)
        for slot in range(TOP_K):
            place, left = tl.load(places + token * TOP_K + slot), width - start
            if routed is not None:
                left = tl.where(place < tl.load(routed), left, 0)
            total += tl.load(rows + place.to(tl.int64) * width + start + lanes, lanes < left, 0).to(tl.float32)
        tl.store(tokens + token * width + start + lanes, total.to(tokens.dtype.element_ty), lanes < width - start)
