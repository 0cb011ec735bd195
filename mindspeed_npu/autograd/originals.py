"""Gives back, under saved-tensor hooks, the very tensors that autograd gives back without them.

Without hooks a node keeps an input or a leaf itself, so backward sees its attributes, its `.grad` and a new `.data`.
Of its own output it keeps an alias, since the tensor would make a cycle. With hooks torch does not say which is which,
and wraps what they return in a new tensor at each read.
"""

import inspect
import sys
import threading
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

# What stands between torch and this module when it calls a hook.
_HOOK_MODULES = (
    __name__,
    "mindspeed_npu.compression.",
    "mindspeed_npu.autograd.eager",
    "mindspeed_npu.observers",
    "mindspeed_npu.recompute",
    "torch._dynamo.",
)
_SAVED_ITS_RESULT = "mindspeed_npu.saved_its_result"
_reading = threading.local()


class Kept:
    """A saved tensor: the original, or an alias with its version counter."""

    def __init__(self, tensor: Tensor, is_original: bool) -> None:
        self.tensor, self.is_original = tensor if is_original else tensor.detach(), is_original
        self._attributes: dict[str, Any] | None = None
        self._held_once = object()

    def let_go(self) -> None:
        """Trades an original that only we hold for an alias. The next read makes a new one, which nobody can tell."""
        is_ours_alone = sys.getrefcount(self.tensor) == sys.getrefcount(self._held_once)
        is_ours_alone = is_ours_alone and self.tensor._use_count() == 1  # type: ignore[attr-defined]
        if self.is_original and is_ours_alone and not is_weight(self.tensor):
            with torch.inference_mode(False):
                self._attributes, self.tensor, self.is_original = vars(self.tensor), self.tensor.detach(), False

    def unpack(self) -> Tensor:
        """What the unpack hook is to return."""
        if (caller := _caller()) is not None and caller.f_code.co_name == _saved_tensors.__name__:
            _reading.kept.append(self)
        return self.tensor if self.is_original else self.tensor.detach()

    def _in_place_of(self, unpacked: Tensor) -> Tensor:
        if self._attributes is not None:
            unpacked.__dict__ = self._attributes
            self._attributes, self.tensor, self.is_original = None, unpacked, True
        if self.is_original and unpacked is not self.tensor:
            _forget_accumulator(unpacked)
        return self.tensor if self.is_original else unpacked


def _forget_accumulator(unpacked: Tensor) -> None:
    """Torch 2.7 unpacks a leaf as a second leaf on the same accumulator, whose end clears the first's hooks."""
    if unpacked.is_leaf and unpacked.requires_grad and type(unpacked) is Tensor and unpacked.layout == torch.strided:
        # Only a change of type or device parts a leaf from its accumulator.
        unpacked.data = unpacked.new_empty(0, dtype=torch.half if unpacked.dtype == torch.float else torch.float)


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)


def begin_saving(tensor: Tensor) -> bool:
    """For a pack hook, once a tensor. Returns whether the original is to be kept. In doubt it is not: it could leak."""
    node: Any = tensor.grad_fn
    caller = _caller()
    if caller and caller.f_code.co_name == "apply" and caller.f_globals is vars(torch.autograd.function):
        context_type, args = caller.f_locals["cls"]._backward_cls, caller.f_locals["args"]
        if "gives_originals" not in vars(context_type):
            plain = inspect.getattr_static(context_type, "saved_tensors")
            context_type.saved_tensors, context_type.gives_originals = property(partial(_saved_tensors, plain)), True
        if type(node) is context_type:
            return tensor._version == 0 and any(tensor is arg for arg in args)
        if not tensor._is_view():
            return True
    return node is None or not _may_be_saving(node, tensor)


def _may_be_saving(node: Any, output: Tensor) -> bool:
    """An operator saves while its node is the newest, but for the nodes that it makes on the way."""
    if output._version and hasattr(node, "_raw_saved_result") and _SAVED_ITS_RESULT not in node.metadata:
        # In place, those are a copy of the operand, or the other nodes of a `_foreach` call.
        node.metadata[_SAVED_ITS_RESULT] = True
        return True
    # Otherwise, the new history of a view whose base has changed, or anything at all in a C++ extension.
    nodes = [node, *(each for each, _ in node.next_functions if each is not None)]
    newest = torch._C._autograd._get_sequence_nr() - 1
    return type(node).__name__ == "CppFunction" or any(each._sequence_nr() == newest for each in nodes)


def _saved_tensors(plain: Any, ctx: Any) -> tuple[Tensor | None, ...]:
    """Becomes `ctx.saved_tensors` of each autograd function that has saved under our hooks."""
    outer = getattr(_reading, "kept", None)
    kept: list[Kept] = []
    _reading.kept = kept
    try:
        tensors: tuple[Tensor | None, ...] = plain.__get__(ctx)
    finally:
        _reading.kept = outer
    if len(kept) != sum(tensor is not None for tensor in tensors):  # this call saved under other hooks, or none
        return tensors
    return tuple(None if tensor is None else kept.pop(0)._in_place_of(tensor) for tensor in tensors)


def _caller() -> FrameType | None:
    """The Python code for which torch is calling a hook. None on a thread of autograd's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not _saved_tensors.__code__:
        if not frame.f_globals.get("__name__", "").startswith(_HOOK_MODULES):
            break
        frame = frame.f_back
    return frame
