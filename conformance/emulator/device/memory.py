"""Device memory as the host sees it: CPU tensors on the same bytes, and poison in bytes that nobody has written."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from conformance.emulator.device.history import History
from conformance.emulator.device.views import View
from conformance.emulator.errors import RefusedError

# All ones is NaN in fp32, fp16, bf16 and the IEEE-like 8-bit floats, and -1 in the integers.
POISON = 0xFF

_FIRST_PAGE = 4096
_ADDRESS_SPACE = (ctypes.c_char * (1 << 56)).from_address(_FIRST_PAGE)
_MAX_CACHED_VIEWS = 256


class Block:
    """One allocation. It hangs on its storage, and so ends when the storage is freed or moved."""

    __slots__ = ("address", "history", "nbytes", "swapped", "views")

    def __init__(self, address: int, nbytes: int) -> None:
        self.address = address
        self.nbytes = nbytes
        self.swapped = False
        self.views: dict[tuple[Any, ...], View] = {}
        self.history: History | None = None


def block_of(storage: torch.UntypedStorage) -> Block:
    block: Block | None = storage.__dict__.get("_emulated")
    address = storage.data_ptr()
    if block is None or block.address != address:
        block = storage.__dict__["_emulated"] = Block(address, storage.nbytes())
    return block


def locate(tensor: Tensor) -> tuple[Block, View]:
    """The block and the view that a tensor on the device, or in pinned memory, stands for."""
    block = block_of(tensor.untyped_storage())
    key = (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)
    view = block.views.get(key)
    if view is None:
        if len(block.views) >= _MAX_CACHED_VIEWS:
            block.views.clear()
        view = block.views[key] = _view(block, *key)
    return block, view


def _view(block: Block, shape: torch.Size, strides: tuple[int, ...], offset: Any, dtype: torch.dtype) -> View:
    if 0 in shape:
        return View(torch.empty_strided(shape, strides, dtype=dtype, device="cpu"), 0, 0)
    count = 1
    for size, stride in zip(shape, strides, strict=True):
        count += (size - 1) * stride
    start = offset * dtype.itemsize
    stop = start + count * dtype.itemsize
    if stop > block.nbytes:
        raise RefusedError(
            f"A tensor of shape {tuple(shape)} needs {stop} bytes, but its storage holds {block.nbytes}: "
            "it was freed or shrunk, and a device would use memory that is no longer its own."
        )
    flat = torch.frombuffer(_ADDRESS_SPACE, dtype=dtype, count=count, offset=block.address + start - _FIRST_PAGE)
    return View(flat.as_strided(shape, strides), start, stop)


def host(tensor: Tensor) -> Tensor:
    """A CPU tensor on a device tensor's memory, valid for as long as that memory is."""
    return locate(tensor)[1].host


def poison_from(storage: torch.UntypedStorage, start: int = 0) -> None:
    if storage.nbytes() > start:
        ctypes.memset(storage.data_ptr() + start, POISON, storage.nbytes() - start)


def poison(target: Tensor) -> None:
    """Poisons exactly the elements of a CPU tensor."""
    if target.is_contiguous():
        ctypes.memset(target.data_ptr(), POISON, target.nbytes)
    else:
        target.unsqueeze(-1).view(torch.uint8).fill_(POISON)
