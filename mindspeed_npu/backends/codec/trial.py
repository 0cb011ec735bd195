"""A short trial of a device's kernels against the portable ones on the host, before they are trusted with tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from mindspeed_npu.backends.codec import portable
from mindspeed_npu.backends.codec.tiled import Unpack
from mindspeed_npu.backends.codec.tiles import TILE, Draft, Tiles


def first_disagreement(pack: Callable[[Tensor], Draft], unpack: Unpack, device: torch.device) -> str | None:
    """What the kernels first get wrong. It leaves the global generator alone."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        values = awkward_values(dtype)
        ours, theirs = pack(values.to(device)), portable.pack(values)
        figures, expected = ours.figures.tolist(), theirs.figures.tolist()
        if figures[2] != expected[2] or (dtype == torch.float32 and not figures[3]):
            return f"the survey of {dtype}"
        starts, nibbles, far = ours.trim(*figures[:2])
        trimmed = ours.tiles._replace(starts=starts, nibbles=nibbles, far=far)
        for what, tiles, reader, place in (
            ("packing", ours.tiles, portable.unpack, values.device),
            ("trimming", trimmed, portable.unpack, values.device),
            ("unpacking", theirs.tiles, unpack, device),
        ):
            out = torch.zeros_like(values, device=place)
            reader(_moved(tiles, place), out)
            if not torch.equal(out.cpu().view(torch.int16), values.view(torch.int16)):
                return f"the {what} of {dtype}"
    return None


def awkward_values(dtype: torch.dtype) -> Tensor:
    """A tile each of ordinary values, of half zeros, and of any bits, and then a ragged one."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(3 * TILE + 37, generator=generator, dtype=torch.float32, device="cpu").to(dtype)
    values[TILE : 2 * TILE].relu_()
    values[2 * TILE : 3 * TILE].view(torch.uint8).random_(generator=generator)
    return values


def _moved(tiles: Tiles, device: torch.device) -> Tiles:
    return Tiles._make(None if buffer is None else buffer.to(device) for buffer in tiles)
