"""What went into the codec, or was saved by autograd, against what the run itself later got back."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from conformance.live import names, sampling
from conformance.live.case import Case
from conformance.live.inspector import Inspector, Sample
from conformance.live.verdict import Verdict
from conformance.run.subject import Subject
from mindspeed_npu.observers import Call

_WINDOW = 4096
_CODED_ALONE, _MOST_COPIES = 32768, 128
# Only later does it turn out whether a saved tensor is compressed, so a few in a row are sampled.
_SAVES_IN_A_ROW = 4


class RoundTrips:
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._sent: WeakKeyDictionary[Any, Sample] = WeakKeyDictionary()
        self._storages: WeakKeyDictionary[Any, StorageWeakRef] = WeakKeyDictionary()
        self._saves = 0

    def samplers(self) -> dict[str, Callable[[Call], object]]:
        return {
            "compress": self._on_compress,
            "decompress": partial(self._on_return, "compress", "compressed"),
            "save_activation": self._on_save,
            "read_activation": partial(self._on_return, "compress_activations", "view"),
        }

    def _on_compress(self, call: Call) -> None:
        def note(compressed: Any) -> None:
            self._send("compress", tensor, compressed)

        inspector, tensor = self._inspector, call.arguments["tensor"]
        if self._storages:
            inspector.guarded("compress_activations", self._sample_again)(tensor)
        # The codec has yet to refuse bad arguments.
        if isinstance(tensor, Tensor) and inspector.wants("compress", tensor.device) and tensor.numel():
            inspector.schedule.taken("compress")
            call.after(inspector.guarded("compress", note))

    def _sample_again(self, coded: object) -> None:
        """Until a saved tensor is coded, its holder may change it through `.data`, and backward must see that."""
        address = coded.untyped_storage()._cdata if isinstance(coded, Tensor) else None
        for view in [view for view, storage in self._storages.items() if storage.cdata == address]:
            case = self._sent[view].case
            case.tensors["values"] = sampling.take_windows(view.kept.tensor, case.settings["windows"])

    def _on_save(self, call: Call) -> None:
        def note(view: Any) -> None:
            if view is not None:
                self._send(row, tensor, view)
                self._storages[view] = StorageWeakRef(tensor.untyped_storage())

        inspector, row, tensor = self._inspector, "compress_activations", call.arguments["tensor"]
        if call.arguments["worthwhile"] and tensor.numel() and inspector.wants(row, tensor.device):
            self._saves += 1
            if self._saves % _SAVES_IN_A_ROW == 0:
                inspector.schedule.taken(row)
            call.after(inspector.guarded(row, note))

    def _send(self, operator: str, tensor: Tensor, holder: object) -> None:
        windows = sampling.windows(tensor.numel(), _WINDOW, self._inspector.random)
        settings = {"shape": list(tensor.shape), "windows": windows}
        sample = self._inspector.sample(operator, settings, tensor.device, names.of_running_module())
        sample.case.tensors["values"] = sampling.take_windows(tensor, windows)
        self._sent[holder] = sample

    def _on_return(self, row: str, argument: str, call: Call) -> None:
        def check(restored: Tensor) -> None:
            assert sample is not None
            # A tensor that something else held was never coded, and its holder may have changed it.
            is_held = original is not None and holder.kept.is_original
            if not is_held and (original is None or StorageWeakRef(restored.untyped_storage()) != original):
                sample.case.tensors["restored"] = sampling.take_windows(restored, sample.case.settings["windows"])
                self._inspector.submit(row, sample, judge)

        holder = call.arguments[argument]
        if sample := self._sent.pop(holder, None):
            original = self._storages.pop(holder, None)
            call.after(self._inspector.guarded(row, check))


def judge(case: Case, verdict: Verdict) -> None:
    verdict.identical("the restored values", case.tensors["restored"], case.tensors["values"])


def nbytes(case: Case) -> int:
    return int(prod(case.settings["shape"])) * case.tensors["values"].itemsize


def inputs(case: Case) -> dict[str, Tensor]:
    shape, windows = case.settings["shape"], case.settings["windows"]
    return {"values": sampling.restore_windows(case.tensors["values"], windows, prod(shape)).view(shape)}


def replay_compress(subject: Subject, case: Case, given: dict[str, Tensor], verdict: Verdict) -> None:
    restored = subject.impl.decompress(subject.impl.compress(subject.place(given["values"])))
    verdict.identical("the restored values", restored, given["values"])


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


def replay_activations(subject: Subject, case: Case, given: dict[str, Tensor], verdict: Verdict) -> None:
    anchor = torch.zeros(1, device=subject.device, requires_grad=True)
    # A small tensor may be coded only in the company of others, as it had in the live run.
    copies = range(min(max(_CODED_ALONE // given["values"].numel(), 1), _MOST_COPIES))
    with subject.impl.compress_activations():
        output = _Save.apply(anchor, *[subject.place(given["values"]) for _ in copies])  # type: ignore[no-untyped-call]
    restored = torch.stack([saved.cpu() for saved in output.grad_fn.saved_tensors])
    verdict.identical("the restored values", restored, given["values"].expand_as(restored))
