"""Lets one tensor live in the memory of another."""

from torch import Tensor


def reuse_data_ptr(des: Tensor, src: Tensor, offset: int) -> None:
    """Moves `des` to `offset` of its own elements into the storage of `src`, without copying."""
    if offset < 0 or (offset + des.numel()) * des.element_size() > src.numel() * src.element_size():
        raise RuntimeError(f"{des.nbytes} bytes do not fit into {src.nbytes} at element {offset}")
    moved = des.new_empty(0).set_(src.untyped_storage(), offset + des.storage_offset(), des.shape, des.stride())
    des.data = moved
