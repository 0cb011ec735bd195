"""Launches the Triton kernels. A device must first show that they and the portable ones read each other's tiles."""

import torch
from torch import Tensor

from mindspeed_npu.backends.codec import triton_kernels
from mindspeed_npu.backends.codec.tables import SymbolTable
from mindspeed_npu.backends.codec.tiled import Tiled
from mindspeed_npu.backends.codec.tiles import TILE, Draft, Tiles, mantissa_bits
from mindspeed_npu.backends.codec.trial import first_disagreement
from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.triton_runtime import launch, tried, tuned

# Values in one launch, so that every offset fits 32 bits.
PART = 1 << 28
# The bytes that trimming moves at a time. An ordinary tile has about 300 bytes of nibbles.
_RUN = 512
# Eight values a thread. With sixteen, packing takes over 200 registers, and two programs would fill a multiprocessor.
_WARPS = 8


def on_chip(device: torch.device) -> bool:
    return tuned(device, cuda=False, ascend=True, interpreter=False)


def _integers(values: Tensor) -> Tensor:
    return values.view(torch.int16 if values.itemsize == 2 else torch.int32)


def buffers(tiles: Tiles) -> tuple[Tensor, ...]:
    """A kernel that has no `extra` is given a pointer that it does not follow."""
    raw, extra, codes, *rest = tiles
    return raw, raw if extra is None else extra, codes.view(torch.int16), *rest


def room_for(values: Tensor) -> tuple[Tiles, Tensor]:
    """What a kernel fills: the tiles, and the figures of each."""

    def new(*shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return values.new_empty(shape, dtype=dtype)

    number = -(-len(values) // TILE)
    room, extra_dtype = number * TILE, {torch.float16: torch.uint8, torch.float32: torch.int16}.get(values.dtype)
    extra = None if extra_dtype is None else new(room, dtype=extra_dtype)
    starts, figures = new(2, number, dtype=torch.int32), new(4, number, dtype=torch.int32)
    return Tiles(new(room), extra, new(room // 4), new(2, number), starts, new(room // 2 + 1), new(room + 1)), figures


def pack(values: Tensor) -> Draft:
    tiles, figures = room_for(values)
    device, number = values.device, figures.shape[1]
    arguments = _integers(values), *buffers(tiles), figures, len(values), number
    launch(
        triton_kernels.pack,
        number,
        *arguments,
        MANTISSA=mantissa_bits(values.dtype),
        ON_CHIP=on_chip(device),
        num_warps=_WARPS,
    )
    return draft_of(tiles, figures)


def draft_of(tiles: Tiles, figures: Tensor) -> Draft:
    starts, number, sizes = tiles.starts, figures.shape[1], figures[:2].clone()
    # A row at a time: torch scans a flat tensor with the whole device, but each row of a matrix with one block.
    for size, ends in zip(sizes, figures, strict=False):
        torch.cumsum(size, 0, dtype=torch.int32, out=ends)

    def trim(nibble_count: int, far_count: int) -> tuple[Tensor, Tensor, Tensor]:
        pools = tiles.nibbles, tiles.far
        trimmed = torch.empty_like(starts), pools[0].new_empty(nibble_count // 2 + 1), pools[1].new_empty(far_count + 1)
        launch(triton_kernels.trim, number, *pools, sizes, figures, *trimmed, number, RUN=_RUN, num_warps=4)
        return trimmed

    return Draft(tiles, figures.amax(1), trim)


def unpack(tiles: Tiles, out: Tensor) -> None:
    number = len(tiles.raw) // TILE
    mantissa, has_extra = mantissa_bits(out.dtype), tiles.extra is not None
    arguments = _integers(out), *buffers(tiles), len(out), number
    launch(
        triton_kernels.unpack,
        number,
        *arguments,
        MANTISSA=mantissa,
        HAS_EXTRA=has_extra,
        ON_CHIP=on_chip(out.device),
        num_warps=_WARPS,
    )


_device_objection = tried("the codec", lambda device: first_disagreement(pack, unpack, device))


@unless(lambda values, *_: _device_objection(values.device))
def encode(values: Tensor, table: SymbolTable) -> Tiled:
    return Tiled(values, pack, unpack, PART)
