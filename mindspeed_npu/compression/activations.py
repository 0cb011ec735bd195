"""Compresses what autograd saves, through its saved-tensor hooks."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count

import torch
from torch import Tensor

from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.autograd.originals import Kept, begin_saving, is_weight
from mindspeed_npu.backends.codec import has_plain_format
from mindspeed_npu.compression.call_sites import Region
from mindspeed_npu.compression.saved import CODED_AS, SavedTensor, SavedView, Tally
from mindspeed_npu.compression.store import store

# Below this, the bookkeeping outweighs the saving.
_MIN_BYTES = 1024

_regions: defaultdict[tuple[str, int], Region] = defaultdict(Region)


class ActivationStats:
    """Counts each saved storage once, weights apart. The figures stay as they are when backward frees the storages."""

    def __init__(self, tallies: Iterable[Tally]) -> None:
        self._tallies = list(tallies)

    @property
    def raw_bytes(self) -> int:
        """What autograd would have kept."""
        return sum(tally.raw_bytes for tally in self._tallies)

    @property
    def stored_bytes(self) -> int:
        """What is kept on the tensors' device, after taking what has been let go since. The rest counts in full."""
        store.encode_all_released()
        store.finish(wait_for_sizes=True)
        return self.raw_bytes - sum(tally.freed_bytes for tally in self._tallies)

    def __repr__(self) -> str:
        return f"ActivationStats(raw_bytes={self.raw_bytes}, stored_bytes={self.stored_bytes})"


def compress_activations() -> AbstractContextManager[ActivationStats]:
    """Compresses what autograd saves inside the block. Backward may run inside it or later, and changes by no bit.

    Weights, and tensors that anything else still holds, are left alone. Symbol statistics and the order of backward
    are remembered for the line of code that calls this, and each call is one step of their schedule.
    """
    caller = sys._getframe(1)
    return _one_step(_regions[caller.f_code.co_filename, caller.f_lineno])


@contextmanager
def _one_step(region: Region) -> Iterator[ActivationStats]:
    region.begin_step()
    tally = Tally()
    with compressing(region, tally):
        yield ActivationStats([tally])
    store.finish()


@contextmanager
def compressing(
    region: Region, tally: Tally, wanted: Callable[[Tensor], bool] = lambda _: True, more_follows: bool = False
) -> Iterator[None]:
    """Runs the block under the hooks. Encoding may still be under way when it ends.

    `more_follows` says that another block comes next, with whose tensors the last of these may share a call.
    """
    positions = count()

    @eager
    def pack(tensor: Tensor) -> SavedTensor:
        position, is_original, view = next(positions), begin_saving(tensor), None
        if wanted(tensor) and _is_activation(tensor):
            view = store.save(tensor, is_original, region.sites[position], tally, _is_worthwhile(tensor))
        return view or SavedTensor(Kept(tensor, is_original))

    with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
        yield
    store.encode_all_released(more_follows)


@eager
def _unpack(saved: SavedTensor) -> Tensor:
    saved.check_unchanged()
    return store.read(saved) if isinstance(saved, SavedView) else saved.kept.unpack()


def _is_activation(tensor: Tensor) -> bool:
    """A plain view of plain memory that is no weight."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not torch._C._has_storage(tensor):
        return False
    if tensor.is_nested or tensor.is_meta or tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
        return False
    return not is_weight(tensor) and (tensor._base is None or not is_weight(tensor._base))


def _is_worthwhile(tensor: Tensor) -> bool:
    if tensor.dtype not in CODED_AS:
        return False
    storage = tensor.untyped_storage()
    rest = storage.nbytes() % CODED_AS[tensor.dtype].itemsize
    # Memory that cannot be resized has an owner outside torch, such as a NumPy array, and would not be freed.
    can_free = not rest and storage.resizable() and has_plain_format(tensor)
    return can_free and storage.nbytes() >= _MIN_BYTES
