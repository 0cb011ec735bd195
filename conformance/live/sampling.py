"""Copies small parts of live tensors to the host, and puts them back in place for a replay."""

from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor

ROWS, COLUMNS = 16, 16
_WINDOWS = 4
# Split masters keep one word of carries for this many elements.
_ALIGNMENT = 16
_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Windows = Sequence[Sequence[int]]


def spread(count: int, most: int, random: Random) -> list[int]:
    """Up to `most` positions, in order. Kernels go wrong at their edges, so the first and the last are among them."""
    if count <= most:
        return list(range(count))
    return [0, *sorted(random.sample(range(1, count - 1), most - 2)), count - 1]


def windows(count: int, length: int, random: Random) -> list[list[int]]:
    """The starts and stops of a few aligned runs of about `length` elements, the head and the tail among them."""
    assert length % _ALIGNMENT == 0
    starts = [index * length for index in spread(max(count // length, 1), _WINDOWS, random)]
    return [[start, count if start == starts[-1] else start + length] for start in starts]


def as_integers(tensor: Tensor) -> Tensor:
    """Moved as integers, a NaN keeps its bits on any device."""
    return tensor.detach().resolve_neg().view(_INTEGER_OF_WIDTH[tensor.element_size()])


def host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def take(tensor: Tensor, axis: int, positions: Sequence[int]) -> Tensor:
    """Slices, since `index_select` would first copy the whole of a strided tensor."""
    return torch.stack([tensor.detach().select(axis, position) for position in positions], axis).cpu()


def take_windows(tensor: Tensor, runs: Windows) -> Tensor:
    """Those elements of the flattened tensor, whatever its strides."""
    words = as_integers(tensor)
    if words.is_contiguous():
        sample = torch.cat([words.view(-1)[start:stop] for start, stop in runs])
    else:
        index = torch.unravel_index(positions_in(runs), words.shape)
        offsets = torch.stack([along * stride for along, stride in zip(index, words.stride(), strict=True)]).sum(0)
        sample = words.as_strided((int(offsets.max()) + 1,), (1,)).index_select(0, offsets.to(words.device))
    return sample.cpu().view(tensor.dtype)


def positions_in(runs: Windows) -> Tensor:
    return torch.cat([torch.arange(start, stop, device="cpu") for start, stop in runs])


def restore_windows(sample: Tensor, runs: Windows, count: int) -> Tensor:
    """`count` elements that hold the sample where it was taken, and repeat it elsewhere."""
    words = as_integers(sample)
    whole = words.repeat(-(-count // len(words)))[:count].clone()
    whole[positions_in(runs)] = words
    return whole.view(sample.dtype)


def finite(*tensors: Tensor | None) -> bool:
    return all(tensor is None or bool(tensor.isfinite().all()) for tensor in tensors)


def upstream_like(sample: Tensor | None, like: Tensor) -> Tensor:
    """The gradient that arrived, or a fixed random one where none did or it had overflowed."""
    if sample is not None and finite(sample):
        return sample
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like.dtype)
