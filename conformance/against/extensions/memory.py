"""Lets one tensor live in the memory of another."""

import gc

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


def reuse_data_ptr(des: Tensor, src: Tensor, offset: int) -> None:
    """Moves the storage of `des`, with every view of it, to `offset` of its elements into the storage of `src`."""
    if offset < 0 or (offset + des.numel()) * des.element_size() > src.nbytes:
        raise RuntimeError(f"{des.nbytes} bytes do not fit into {src.nbytes} at element {offset}")
    old, start = StorageWeakRef(des.untyped_storage()), offset * des.element_size()
    # A storage of its own, as in the binding: torch.save refuses one storage under two dtypes.
    new = src.untyped_storage()[start : start + des.untyped_storage().nbytes()]
    _move(des, new)
    # torch 2.7 cannot repoint a storage from Python, so the tensors that keep it alive are moved one by one.
    for each in () if old.expired() else gc.get_objects():
        if (
            issubclass(type(each), Tensor)
            and torch._C._has_storage(each)
            and each.untyped_storage()._cdata == old.cdata
        ):
            _move(each, new)


def _move(tensor: Tensor, storage: torch.UntypedStorage) -> None:
    tensor.data = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
