"""Large tensors are worked on a piece at a time, which bounds every temporary."""

import torch

from mindspeed_npu.backends.masters import CARRIES_PER_WORD

SMALLEST_PIECE = 2**16
LARGEST_PIECE = 2**24
# Enough pieces that temporaries are a small share of the tensor, and few enough that launches stay cheap.
_PIECES_PER_TENSOR = 8


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def piece_size(count: int, among: int = 0) -> int:
    """The size that cuts `count` elements into the most even pieces, each starting on a whole word of carries.

    It is also a multiple of every vector width, so an elementwise operator treats a piece as it would the whole.

    `among` is the number of elements in all the tensors that are worked on in turn. Temporaries need only be small
    beside that, and every piece costs launches.
    """
    unit = 4 * CARRIES_PER_WORD
    num_pieces = max(min(count // SMALLEST_PIECE, _PIECES_PER_TENSOR), ceil_div(count, LARGEST_PIECE), 1)
    if among > count:
        num_pieces = min(num_pieces, max(ceil_div(count, piece_size(among)), 1))
    return max(ceil_div(count, num_pieces * unit), 1) * unit


def pieces(count: int, among: int = 0) -> list[slice]:
    size = piece_size(count, among)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def elements_of(optimizer: torch.optim.Optimizer) -> int:
    """What its tensors are `among`."""
    return sum(param.numel() for group in optimizer.param_groups for param in group["params"])
