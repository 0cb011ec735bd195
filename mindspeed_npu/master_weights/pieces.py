"""Large tensors are worked on a piece at a time, which bounds every temporary."""

from mindspeed_npu.backends.masters import CARRIES_PER_WORD

SMALLEST_PIECE = 2**16
LARGEST_PIECE = 2**24
# Enough pieces that temporaries are a small share of the tensor, and few enough that launches stay cheap.
_PIECES_PER_TENSOR = 8


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def piece_size(count: int) -> int:
    """The size that cuts `count` elements into the most even pieces, each starting on a whole word of carries.

    It is also a multiple of every vector width, so an elementwise operator treats a piece as it would the whole.
    """
    unit = 4 * CARRIES_PER_WORD
    num_pieces = max(min(count // SMALLEST_PIECE, _PIECES_PER_TENSOR), ceil_div(count, LARGEST_PIECE), 1)
    return max(ceil_div(count, num_pieces * unit), 1) * unit


def pieces(count: int) -> list[slice]:
    size = piece_size(count)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
