"""Lets one launch work on many flat tensors, by laying them end to end."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import torch
from torch import Tensor

from mindspeed_npu.backends.masters.portable import CARRIES_PER_WORD


@contextmanager
def joined(tensors: Sequence[Tensor], *, unit: int = CARRIES_PER_WORD, changed: bool = True) -> Iterator[Tensor]:
    """One flat tensor in which each starts at a multiple of `unit`, with zeros between. Changes are copied back."""
    first, gaps = tensors[0], [-len(tensor) % unit for tensor in tensors[:-1]]
    if not gaps:
        yield first
    elif not any(gaps) and all(_follows(*pair) for pair in pairwise(tensors)):
        yield first.as_strided((sum(map(len, tensors)),), (1,))
    else:
        zeros = zeros_of(first.dtype, unit, first.device) if any(gaps) else first
        padded = ([tensor, zeros[:gap]] if gap else [tensor] for tensor, gap in zip(tensors, [*gaps, 0], strict=True))
        whole = torch.cat([part for parts in padded for part in parts])
        yield whole
        if changed:
            torch._foreach_copy_(list(tensors), parted(whole, tensors, unit))


@contextmanager
def joined_masters(masters: Sequence[Sequence[Tensor]]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The weight, low halves and carries of one split master that holds all of these."""
    kinds, units = list(zip(*masters, strict=True)), (CARRIES_PER_WORD, CARRIES_PER_WORD, 1)
    with ExitStack() as stack:
        weight, low, carries = wholes = [
            stack.enter_context(joined(kind, unit=unit, changed=False)) for kind, unit in zip(kinds, units, strict=True)
        ]
        yield weight, low, carries
    # All have 16 bits, so one launch copies back those that were copied.
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    for whole, kind, unit in zip(wholes, kinds, units, strict=True):
        if whole.data_ptr() != kind[0].data_ptr():
            targets += [tensor.view(torch.int16) for tensor in kind]
            sources += parted(whole.view(torch.int16), kind, unit)
    if targets:
        torch._foreach_copy_(targets, sources)


def parted(whole: Tensor, tensors: Sequence[Tensor], unit: int = CARRIES_PER_WORD) -> list[Tensor]:
    """The views of `whole` in which `joined` would have laid `tensors`."""
    views, start = [], 0
    for tensor in tensors:
        views.append(whole[start : start + len(tensor)])
        start += len(tensor) + -len(tensor) % unit
    return views


def zeros_of(dtype: torch.dtype, count: int, device: torch.device) -> Tensor:
    """Ascend would zero int16 on its scalar cores."""
    return torch.zeros(count, dtype=torch.float16 if dtype == torch.int16 else dtype, device=device).view(dtype)


def _follows(before: Tensor, after: Tensor) -> bool:
    is_next = before.data_ptr() + before.nbytes == after.data_ptr()
    return is_next and before.untyped_storage().data_ptr() == after.untyped_storage().data_ptr()
