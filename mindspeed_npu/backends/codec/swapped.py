"""Host memory that the vendor's codec can reach. Pinning it is slow, so buffers are reused while they may be needed."""

import threading
import weakref
from collections import defaultdict
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.torch_version import TorchVersion

# Sizes are powers of two, and a buffer up to this many times too large will do, so changing row counts find one.
_OVERSIZE = (1, 2, 4)

# The releases of torch_npu that free such memory. With any other, dropping a buffer would only lose it.
_FREEING = (("2.7.1.post4", "2.8"), ("2.8.0.post4", "2.9"), ("2.9.0.post2", "99"))


class Pool:
    """It lives, with its buffers, as long as a loan or a table's statistics hold it."""

    def __init__(self) -> None:
        # Each free buffer, with the streams that may still be working on it.
        self.free: defaultdict[tuple[torch.dtype, int], list[tuple[Tensor, set[Any]]]] = defaultdict(list)


_pools: weakref.WeakValueDictionary[torch.device, Pool] = weakref.WeakValueDictionary()
_kept_for_good: set[Pool] = set()
_taking = threading.Lock()


def pool_of(device: torch.device) -> Pool:
    if (pool := _pools.get(device)) is None:
        pool, release = _pools.setdefault(device, Pool()), TorchVersion(torch_npu.__version__)
        if not any(first <= release < end for first, end in _FREEING):
            _kept_for_good.add(pool)
    return pool


class SwappedBuffer:
    """A loan of `count` values, which ends with this object."""

    def __init__(self, count: int, dtype: torch.dtype, device: torch.device) -> None:
        self._pool = pool_of(device)
        whole = _take(self._pool, 1 << (count - 1).bit_length(), dtype, device)
        self.nbytes = whole.nbytes
        self._values = whole[:count]
        self._streams: set[Any] = set()
        weakref.finalize(self, self._pool.free[dtype, len(whole)].append, (whole, self._streams))

    def use(self) -> Tensor:
        """The values, for an operator on the current stream."""
        self._streams.add(torch_npu.npu.current_stream(self._values.device))
        return self._values


def _take(pool: Pool, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with _taking:
        shelf = next(filter(None, (pool.free[dtype, count * factor] for factor in _OVERSIZE)), None)
        if shelf is None:
            fresh: Tensor = torch_npu.empty_with_swapped_memory([count], dtype=dtype, device=device)
            return fresh
        whole, streams = shelf.pop()
    # No allocator knows of this memory, so nothing else orders its new use after its last.
    current = torch_npu.npu.current_stream(device)
    for stream in streams - {current}:
        current.wait_stream(stream)
    return whole
