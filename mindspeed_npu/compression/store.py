"""Decides when saved storages are encoded and decoded.

There is one store a process, because a tensor that one layer saves is often let go only while a later one runs.
"""

import os
import threading
import weakref
from collections import defaultdict, deque
from itertools import count, islice

import torch
from torch import Tensor

from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.autograd.originals import Kept
from mindspeed_npu.backends import codec
from mindspeed_npu.backends.codec.portable import PART
from mindspeed_npu.backends.codec.tiled import trim_drafts
from mindspeed_npu.compression import side_work
from mindspeed_npu.compression.call_sites import CallSite
from mindspeed_npu.compression.passes import after_backward, in_backward
from mindspeed_npu.compression.saved import SavedStorage, SavedView, Tally, encode_together
from mindspeed_npu.observers import observed

# Most tensors are let go within a few saves. The rest wait for the end of a region, so that a save takes constant time.
_RECENT = 16
# Backward has this many storages decoded ahead, if it finds them within so many reads.
_PREFETCHED, _LOOKAHEAD = 2, 8
# Where a call is a chain of launches, fewer bytes than both this and this share of their region wait for the next one.
_WORTH_A_CHAIN, _SHARE_WORTH_A_CHAIN = 1 << 23, 1 / 32


class Store:
    """Holds everything weakly: what autograd drops is gone."""

    def __init__(self) -> None:
        # Backward runs on threads of its own.
        self._lock = threading.RLock()
        self._uncompressed: weakref.WeakValueDictionary[int, SavedStorage] = weakref.WeakValueDictionary()
        self._waiting: dict[int, weakref.ref[SavedStorage]] = {}
        self._serials = count()
        self._views: weakref.WeakValueDictionary[int, SavedView] = weakref.WeakValueDictionary()
        self._last_read: tuple[int, CallSite, int] | None = None
        self._just_read: deque[weakref.ref[SavedStorage]] = deque(maxlen=_RECENT)
        os.register_at_fork(before=self._pause, after_in_parent=self._resume, after_in_child=self._start_afresh)

    @observed("save_activation")
    def save(
        self, tensor: Tensor, is_original: bool, site: CallSite, tally: Tally, worthwhile: bool
    ) -> SavedView | None:
        """Takes a plain tensor in, unless its storage is known under another dtype."""
        with self._lock:
            storage = self._uncompressed.get(tensor.untyped_storage()._cdata)
            if storage is None:
                storage = SavedStorage(tensor, site)
                self._uncompressed[storage.address] = storage
                if worthwhile:
                    self._await_release(storage)
            elif storage.dtype != tensor.dtype:
                return None
            view = SavedView(Kept(tensor, is_original), storage, site, next(self._serials), tally)
            self._views[view.serial] = view
            self._encode_released(list(islice(reversed(self._waiting), _RECENT)), can_wait=True)
            return view

    @eager
    def encode_all_released(self, more_follows: bool = False) -> None:
        with self._lock:
            self._encode_released(list(self._waiting), can_wait=more_follows)

    @eager
    def finish(self, wait_for_sizes: bool = False) -> None:
        with self._lock:
            side_work.finish()
            trim_drafts(wait_for_sizes)

    @observed("read_activation")
    def read(self, view: SavedView) -> Tensor:
        with self._lock:
            storage = view.storage
            if storage.open():
                self._uncompressed[storage.address] = storage
                if in_backward():
                    after_backward(storage, self._close)
                else:
                    self._await_release(storage)
            tensor = view.kept.unpack()
            if (backward := torch._C._current_graph_task_id()) != -1:
                if torch._C._autograd._get_current_graph_task_keep_graph():
                    self._close_behind(view)
                self._learn_order(view, backward)
                if side_work.can_overlap(view.storage.device):
                    self._prefetch_after(view)
            return tensor

    def _close(self, storage: SavedStorage) -> None:
        """Compresses again what outlives a backward pass."""
        with self._lock:
            self._encode_again(storage)
            side_work.finish()

    def _close_behind(self, view: SavedView) -> None:
        """Under `retain_graph`, waiting for the end of the pass would leave the whole graph decoded."""
        for storage in [reference() for reference in self._just_read]:
            if storage is not None and storage is not view.storage:
                self._encode_again(storage)
        if view in view.storage.unread:
            view.storage.unread.remove(view)
            if not view.storage.unread:
                self._just_read.append(weakref.ref(view.storage))

    def _encode_again(self, storage: SavedStorage) -> None:
        if self._uncompressed.get(storage.address) is storage:
            self._await_release(storage)
            self._encode_released([storage.address], alone=True)

    def _await_release(self, storage: SavedStorage) -> None:
        self._waiting.pop(storage.address, None)
        self._waiting[storage.address] = weakref.ref(storage)

    def _pause(self) -> None:
        """A forked child has one thread, so it must inherit no job and no lock that waits for another."""
        self._lock.acquire()
        side_work.finish()

    def _resume(self) -> None:
        self._lock.release()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        side_work.forget_worker()

    def _encode_released(self, addresses: list[int], can_wait: bool = False, alone: bool = False) -> None:
        """Where a call is a chain of launches, storages share one unless `alone`: a full one, if they `can_wait`."""
        companies: defaultdict[object, list[SavedStorage]] = defaultdict(list)
        # The collector, or another thread's backward, could otherwise drop them half way.
        views: list[SavedView] = []
        for address in addresses:
            if (storage := self._waiting[address]()) is None:
                del self._waiting[address]
                continue
            views += storage.views()
            if not storage.is_released():
                continue
            if not storage.is_worth_encoding():
                self._forget(storage)
            elif not alone and storage.device.type != "cpu" and codec.is_a_chain(storage.values()):
                companies[_company(storage)].append(storage)
            else:
                self._encode([storage])
        for company in companies.values():
            for bundle in _bundles(company, can_wait):
                self._encode(bundle)

    def _encode(self, storages: list[SavedStorage]) -> None:
        # A later block may get here in inference mode, whose tensors have no version counter to keep.
        with torch.inference_mode(False):
            if len(storages) == 1:
                storages[0].encode()
            else:
                encode_together(storages)
        for storage in storages:
            self._forget(storage)

    def _forget(self, storage: SavedStorage) -> None:
        del self._waiting[storage.address]
        self._uncompressed.pop(storage.address, None)

    def _learn_order(self, view: SavedView, backward: int) -> None:
        if self._last_read is not None:
            last_backward, last_site, last_serial = self._last_read
            if last_backward == backward and last_serial != view.serial:
                last_site.distance_to_next_read = view.serial - last_serial
        self._last_read = backward, view.site, view.serial

    def _prefetch_after(self, view: SavedView) -> None:
        ahead = set()
        for _ in range(_LOOKAHEAD):
            distance = view.site.distance_to_next_read
            if distance is None or (following := self._views.get(view.serial + distance)) is None:
                return
            view = following
            if view.storage.prefetch():
                ahead.add(view.storage)
            if len(ahead) == _PREFETCHED:
                return


def _company(storage: SavedStorage) -> object:
    """fp32 that was cast up from bf16 keeps its zeros beside any that was not, so only its like go with it."""
    return storage.device, storage.dtype, storage.dtype == torch.float32 and storage.is_cast


def _bundles(storages: list[SavedStorage], can_wait: bool) -> list[list[SavedStorage]]:
    """In the order of their saves, as many as one chain of operators takes. The last may be left to grow."""
    bundles: list[list[SavedStorage]] = [[]]
    for storage in sorted(storages, key=lambda storage: min(view.serial for view in storage.views())):
        if bundles[-1] and sum(each.nbytes for each in (*bundles[-1], storage)) > PART * storage.coded_as.itemsize:
            bundles.append([])
        bundles[-1].append(storage)
    saved = max(view.tally.raw_bytes for storage in bundles[-1] for view in storage.views())
    enough = PART * bundles[-1][0].coded_as.itemsize if can_wait else min(_WORTH_A_CHAIN, saved * _SHARE_WORTH_A_CHAIN)
    return bundles if sum(storage.nbytes for storage in bundles[-1]) >= enough else bundles[:-1]


store = Store()
