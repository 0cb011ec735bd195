"""Host memory that the vendor's codec can reach. Pinning it is slow, so buffers are reused, and kept for good."""

import threading
import weakref
from collections import defaultdict
from typing import Any

import torch
import torch_npu
from torch import Tensor

# Sizes are powers of two, and a buffer up to this many times too large will do, so changing row counts find one.
_OVERSIZE = (1, 2, 4)

# Each free buffer, with the streams that may still be working on it.
_free: defaultdict[tuple[torch.device, torch.dtype, int], list[tuple[Tensor, set[Any]]]] = defaultdict(list)
_taking = threading.Lock()


class SwappedBuffer:
    """A loan of `count` values, which ends with this object."""

    def __init__(self, count: int, dtype: torch.dtype, device: torch.device) -> None:
        whole = _take(1 << (count - 1).bit_length(), dtype, device)
        self.nbytes = whole.nbytes
        self._values = whole[:count]
        self._streams: set[Any] = set()
        weakref.finalize(self, _free[device, dtype, len(whole)].append, (whole, self._streams))

    def use(self) -> Tensor:
        """The values, for an operator on the current stream."""
        self._streams.add(torch_npu.npu.current_stream(self._values.device))
        return self._values


def _take(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with _taking:
        shelf = next(filter(None, (_free[device, dtype, count * factor] for factor in _OVERSIZE)), None)
        if shelf is None:
            fresh: Tensor = torch_npu.empty_with_swapped_memory([count], dtype=dtype, device=device)
            return fresh
        whole, streams = shelf.pop()
    # No allocator knows of this memory, so nothing else orders its new use after its last.
    current = torch_npu.npu.current_stream(device)
    for stream in streams - {current}:
        current.wait_stream(stream)
    return whole
