"""Between tensors [..., K] and the rows [M, K] that kernels take."""

from math import prod

from torch import Tensor


def as_rows(tensor: Tensor) -> Tensor:
    """Either count may be zero, which is why neither is left to be inferred."""
    return tensor.reshape(prod(tensor.shape[:-1]), tensor.shape[-1])


def from_rows(rows: Tensor, leading: tuple[int, ...]) -> Tensor:
    """Returns no view: autograd forbids changing a custom function's view in place, and Megatron frees only bases."""
    return rows.reshape(*leading, rows.shape[1]).detach()
