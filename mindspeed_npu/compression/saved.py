"""What autograd holds in place of a saved tensor, and the storage behind it.

A storage is compressed only once autograd is its last holder. Until then a copy would add memory, not save it. From
then on nobody can change it, empty it or miss it, so the codec can read it at leisure.
"""

import sys
import weakref
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from mindspeed_npu.compression import side_work
from mindspeed_npu.compression.call_sites import CallSite
from mindspeed_npu.compression.container import DTYPES
from mindspeed_npu.compression.holders import count_holders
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

    def __init__(self, tensor: Tensor) -> None:
        # A weight stays itself, so that a later change of its `.data` shows, as it would in autograd. Anything else
        # could be the output of the node that holds us, and that cycle would never be collected.
        self.alias = tensor if is_weight(tensor) else tensor.detach()
        self._version = tensor._version

    def check_unchanged(self) -> None:
        """Autograd leaves this to the hooks."""
        if self.alias._version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of {self.alias.dtype} is at version {self.alias._version}; "
                f"expected version {self._version} instead"
            )


class SavedView(SavedTensor):
    """A view of a `SavedStorage`. When that is compressed, the alias keeps only the original's version counter."""

    def __init__(self, tensor: Tensor, storage: "SavedStorage", site: CallSite, serial: int, tally: Tally) -> None:
        super().__init__(tensor)
        self.storage, self.site, self.serial, self.tally = storage, site, serial, tally
        self.geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        storage.add(self)


class SavedStorage:
    """One storage, however many views of it are saved. It lives as long as they do."""

    def __init__(self, tensor: Tensor, site: CallSite) -> None:
        self.dtype, self.device, self._table = tensor.dtype, tensor.device, site.table
        self._original: torch.UntypedStorage | None = tensor.untyped_storage()
        self.address, self.nbytes = self._original._cdata, self._original.nbytes()
        self._views: weakref.WeakSet[SavedView] = weakref.WeakSet()
        self._streams: set[side_work.Stream] = set()
        self._wait_for_encoding: side_work.Wait | None = None
        self._compressed: Compressed | None = None
        self._restored: tuple[Tensor, side_work.Wait | None] | None = None
        self._unread: weakref.WeakSet[SavedView] = weakref.WeakSet()

    def add(self, view: SavedView) -> None:
        if all(other.tally is not view.tally for other in self._views):
            view.tally.raw_bytes += self.nbytes
            view.tally.largest_storage = max(view.tally.largest_storage, self.nbytes)
        self._views.add(view)
        self._streams.add(side_work.current_stream(self.device))

    def encode_if_released(self) -> bool:
        """Starts encoding if no tensor but our aliases holds the storage, no Python name does, and it is whole."""
        assert self._original is not None
        views = list(self._views)
        released = (
            count_holders(self.address) == len(views) + 1  # its Python object counts as one
            and sys.getrefcount(self._original) == _references_of_one_holder()
            and self._original.nbytes() == self.nbytes
        )
        if released and views and not self._is_negligible(views[0].tally):
            # A later block may get here in inference mode, whose tensors have no version counter to keep.
            with torch.inference_mode(False):
                self._start_encoding(views)
        return released

    def _is_negligible(self, tally: Tally) -> bool:
        is_small = self.nbytes < _SMALL_VALUES * CODED_AS[self.dtype].itemsize
        return is_small and self.nbytes < _NEGLIGIBLE_SHARE * tally.largest_storage

    def _start_encoding(self, views: list[SavedView]) -> None:
        values = views[0].alias.as_strided((self.nbytes // self.dtype.itemsize,), (1,), 0).view(CODED_AS[self.dtype])

        def encode() -> None:
            compressed = compress_with(values, self._table)
            if compressed.device_nbytes < self.nbytes:
                self._compressed, self._original = compressed, None
                nothing = views[0].alias.new_empty(0)
                for view in views:
                    view.alias.data = nothing
                for tally in {view.tally for view in views}:
                    tally.freed_bytes += self.nbytes - compressed.device_nbytes

        if side_work.can_overlap(self.device):
            streams = {*self._streams, side_work.current_stream(self.device)}
            self._wait_for_encoding = side_work.start(encode, values, streams)
        else:
            encode()

    def prefetch(self) -> bool:
        """Starts decoding, during backward. Returns whether there is anything to decode."""
        if self._compressed is not None and self._restored is None:
            self._restore(self._compressed, beside=True)
        return self._compressed is not None

    def read(self, view: SavedView) -> Tensor:
        """The view's tensor, with its strides and its version counter."""
        # Decoding follows encoding on the side stream, so there only a storage that did not shrink has to wait.
        if self._wait_for_encoding is not None and (self.device.type == "cpu" or self._compressed is None):
            self._wait_for_encoding()
        tensor = view.alias.detach()
        if self._compressed is None:
            return tensor
        values, wait = self._restored or self._restore(self._compressed, beside=self.device.type != "cpu")
        if wait is not None:
            wait()
        if not values.is_cpu:
            values.record_stream(side_work.current_stream(self.device))
        self._unread.discard(view)
        if not self._unread:
            self._restored = None
        tensor.data = values.view(self.dtype).as_strided(*view.geometry)
        return tensor

    def _restore(self, compressed: Compressed, beside: bool) -> tuple[Tensor, side_work.Wait | None]:
        """An accelerator always decodes `beside`: the compressed buffers then never leave the side stream."""
        values = torch.empty(compressed.shape, dtype=compressed.dtype, device=self.device)

        def decode() -> None:
            decompress_into(compressed, values)

        wait = None
        if beside:
            wait = side_work.start(decode, values, [side_work.current_stream(self.device)])
        else:
            decode()
        if in_backward():
            # Kept for the other views, but not past this pass, which may never read them.
            self._restored, self._unread = (values, wait), self._views.copy()
            this = weakref.ref(self)
            torch.autograd.Variable._execution_engine.queue_callback(lambda: _forget_restored(this()))
        return values, wait


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _forget_restored(storage: SavedStorage | None) -> None:
    if storage is not None:
        storage._restored = None


@cache
def _references_of_one_holder() -> int:
    """What `sys.getrefcount` gives for a storage in one attribute. It varies with the versions of torch and Python."""
    tensor = torch.empty(1, device="cpu")
    holder = SavedStorage(tensor, CallSite())
    return sys.getrefcount(holder._original)
