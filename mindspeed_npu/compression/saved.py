"""What autograd holds in place of a saved tensor, and the storage behind it.

A storage is compressed only once autograd is its last holder. Until then a copy would add memory, not save it. From
then on nobody can change it, empty it or miss it, so the codec can read it at leisure. The first read makes it an
ordinary storage again, since backward may write to it.
"""

import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from mindspeed_npu.autograd.originals import Kept
from mindspeed_npu.compression import side_work
from mindspeed_npu.compression.bundles import Bundle, Member
from mindspeed_npu.compression.call_sites import CallSite
from mindspeed_npu.compression.container import DTYPES
from mindspeed_npu.compression.holders import count_holders
from mindspeed_npu.compression.passes import after_backward
from mindspeed_npu.compression.tensors import Compressed, compress_with, decompress_into

# The codec takes any bits, so the masks of dropout and attention go through it two entries to a value.
CODED_AS = {**{dtype: dtype for dtype in DTYPES}, torch.bool: torch.bfloat16}
# Statistics such as a norm's are not worth a codec call beside a real model's activations; a toy model has only such.
_SMALL_VALUES, _NEGLIGIBLE_SHARE = 32768, 1 / 16


@dataclass(eq=False)
class Tally:
    """The accounts of one run of a region."""

    raw_bytes: int = 0
    freed_bytes: int = 0
    largest_storage: int = 0


class SavedTensor:
    """A tensor that is kept as it is."""

    def __init__(self, kept: Kept) -> None:
        self.kept, self._version = kept, kept.tensor._version

    def check_unchanged(self) -> None:
        """Autograd leaves this to the hooks."""
        tensor = self.kept.tensor
        if tensor._version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of {tensor.dtype} is at version {tensor._version}; expected version {self._version} instead"
            )


class SavedView(SavedTensor):
    """A view of a `SavedStorage`. While that is compressed, its tensor is empty but for the version counter."""

    def __init__(self, kept: Kept, storage: "SavedStorage", site: CallSite, serial: int, tally: Tally) -> None:
        super().__init__(storage.shared(kept))
        self.storage, self.site, self.serial, self.tally = storage, site, serial, tally
        self.geometry: tuple[torch.Size, tuple[int, ...], int]
        storage.add(self)


class SavedStorage:
    """One storage, however many views of it are saved. It lives as long as they do."""

    def __init__(self, tensor: Tensor, site: CallSite) -> None:
        self.dtype, self.device, self.table = tensor.dtype, tensor.device, site.table
        self.is_cast = type((tensor if tensor._base is None else tensor._base).grad_fn).__name__ == "ToCopyBackward0"
        self._original: torch.UntypedStorage | None = tensor.untyped_storage()
        self.address, self.nbytes = self._original._cdata, self._original.nbytes()
        self._views: weakref.WeakSet[SavedView] = weakref.WeakSet()
        self.streams: set[side_work.Stream] = set()
        self._credited: set[Tally] = set()
        self._wait_for_encoding: side_work.Wait | None = None
        self._wait_for_decoding: side_work.Wait | None = None
        self._compressed: Compressed | Member | None = None
        self._decoded: Tensor | None = None
        self.unread: weakref.WeakSet[SavedView] = weakref.WeakSet()

    def shared(self, kept: Kept) -> Kept:
        """A tensor that is saved twice comes back as one tensor."""
        return next((view.kept for view in self._views if view.kept.tensor is kept.tensor), kept)

    def add(self, view: SavedView) -> None:
        if all(other.tally is not view.tally for other in self._views):
            view.tally.raw_bytes += self.nbytes
            view.tally.largest_storage = max(view.tally.largest_storage, self.nbytes)
        self._views.add(view)
        self.streams.add(side_work.current_stream(self.device))

    def is_released(self) -> bool:
        """Whether no tensor but our aliases holds the storage, no Python name does, and it is whole."""
        assert self._original is not None
        # A tensor that has been given other `.data` is kept as it now is.
        self._views -= [view for view in self._views if not self._backs(view.kept.tensor)]
        views = list(self._views)
        if not views:
            self._original = None
            return True
        tensors = {view.kept for view in views}
        # Views first: they hold their base.
        for kept in sorted(tensors, key=lambda kept: not kept.tensor._is_view()):
            kept.let_go()
        return (
            not any(kept.is_original for kept in tensors)
            and count_holders(self.address) == len(tensors) + 1  # its Python object counts as one
            and sys.getrefcount(self._original) == _references_of_one_holder()
            and self._original.nbytes() == self.nbytes
        )

    def is_worth_encoding(self) -> bool:
        view = next(iter(self._views), None)
        return self._original is not None and view is not None and not self._is_negligible(view.tally)

    def _backs(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage()._cdata == self.address and tensor.dtype == self.dtype

    def _is_negligible(self, tally: Tally) -> bool:
        is_small = self.nbytes < _SMALL_VALUES * self.coded_as.itemsize
        return is_small and self.nbytes < _NEGLIGIBLE_SHARE * tally.largest_storage

    @property
    def coded_as(self) -> torch.dtype:
        return CODED_AS[self.dtype]

    def views(self) -> list[SavedView]:
        return list(self._views)

    def values(self) -> Tensor:
        """All of a released storage, as the codec takes it."""
        whole = next(iter(self._views)).kept.tensor.as_strided((self.nbytes // self.dtype.itemsize,), (1,), 0)
        return whole.view(self.coded_as)

    def encode(self) -> None:
        """Starts encoding a released storage."""
        values, views = self.values(), self.views()

        def encode() -> None:
            compressed = compress_with(values, self.table)
            if compressed.is_draft or compressed.device_nbytes < self.nbytes:
                self.replace_by(compressed, views, compressed)

        if side_work.can_overlap(self.device):
            streams = {*self.streams, side_work.current_stream(self.device)}
            self._wait_for_encoding = side_work.start(encode, values, streams)
        else:
            encode()

    def replace_by(
        self, source: Compressed | Member, views: list[SavedView], compressed: Compressed, share: float = 1
    ) -> None:
        """Lets the original go. It is accounted for by its `share` of what `compressed` turns out to take."""
        self._compressed, self._original = source, None
        nbytes = self.nbytes
        for view in views:
            view.geometry = view.kept.tensor.shape, view.kept.tensor.stride(), int(view.kept.tensor.storage_offset())
        for view in views:
            view.kept.tensor.data = view.kept.tensor.new_empty(0)
        tallies = {view.tally for view in views} - self._credited
        self._credited |= tallies

        def credit(device_nbytes: int) -> None:
            for tally in tallies:
                tally.freed_bytes += nbytes - round(share * device_nbytes)

        compressed.when_sized(credit)

    def prefetch(self) -> bool:
        """Starts decoding, during backward. Returns whether there is anything to decode."""
        if self._compressed is not None and self._decoded is None:
            self._decode(self._compressed, beside=True)
            # This pass may never read it.
            after_backward(self, SavedStorage._forget_decoded)
        return self._compressed is not None

    def open(self) -> bool:
        """Makes every view readable on the current stream. Returns whether the storage was compressed."""
        # Decoding follows encoding on the side stream, so there only a storage that did not shrink has to wait.
        if self._wait_for_encoding is not None and (self.device.type == "cpu" or self._compressed is None):
            self._wait_for_encoding()
        compressed = self._compressed
        if compressed is not None and self._decoded is None:
            self._decode(compressed, beside=self.device.type != "cpu")
        if self._wait_for_decoding is not None:
            self._wait_for_decoding()
        if self._decoded is not None:
            self._refill(self._decoded)
        stream = side_work.current_stream(self.device)
        if self._wait_for_decoding is not None and stream is not None:
            self.streams.add(stream)
            for view in self._views:
                view.kept.tensor.record_stream(stream)
        return compressed is not None

    def _decode(self, compressed: Compressed | Member, beside: bool) -> None:
        """An accelerator always decodes `beside`: the compressed buffers then never leave the side stream."""
        if isinstance(compressed, Member):
            self._decoded, self._wait_for_decoding = compressed.take()
            return
        with torch.inference_mode(False):
            values = torch.empty(self.nbytes // self.coded_as.itemsize, dtype=self.coded_as, device=self.device)

        def decode() -> None:
            decompress_into(compressed, values)

        if beside:
            self._wait_for_decoding = side_work.start(decode, values, [side_work.current_stream(self.device)])
        else:
            decode()
        self._decoded = values

    def _refill(self, values: Tensor) -> None:
        with torch.inference_mode(False):
            for view in self._views:
                view.kept.tensor.data = values.view(self.dtype).as_strided(*view.geometry)
        self._original, self.unread = values.untyped_storage(), self._views.copy()
        self.address = self._original._cdata
        self._compressed = self._decoded = self._wait_for_encoding = None

    def _forget_decoded(self) -> None:
        if self._decoded is not None:
            self._decoded = self._wait_for_decoding = None


def encode_together(storages: Sequence[SavedStorage]) -> None:
    """Starts encoding released storages of one dtype and accelerator, in one call."""
    flats = [storage.values() for storage in storages]

    def encode() -> None:
        bundle, starts = Bundle(flats, storages[0].table), accumulate(map(len, flats), initial=0)
        total = sum(storage.nbytes for storage in storages)
        for storage, start, flat in zip(storages, starts, flats, strict=False):
            member = Member(bundle, start, len(flat))
            storage.replace_by(member, storage.views(), bundle.compressed, storage.nbytes / total)

    streams = {stream for storage in storages for stream in storage.streams}
    side_work.start(encode, flats[0], {*streams, side_work.current_stream(storages[0].device)}, *flats[1:])


@cache
def _references_of_one_holder() -> int:
    """What `sys.getrefcount` gives for a storage in one attribute. It varies with the versions of torch and Python."""
    tensor = torch.empty(1, device="cpu")
    holder = SavedStorage(tensor, CallSite())
    return sys.getrefcount(holder._original)
