"""Compression changes no saved tensor, so its formula is to keep each as autograd does, and to count its bytes."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_ref.compression.tensors import DTYPES, compress


@dataclass
class ActivationStats:
    """The storages that autograd saved, weights apart, and their size in the codec."""

    raw_bytes: int = 0
    stored_bytes: int = 0


class _Saved(NamedTuple):
    tensor: Tensor
    version: int
    is_output: bool


@contextmanager
def compress_activations() -> Iterator[ActivationStats]:
    """Compresses each storage that autograd saves, for its size. It frees no memory."""
    stats = ActivationStats()
    counted: set[tuple[int, int]] = set()

    def pack(tensor: Tensor) -> _Saved:
        if _is_activation(tensor):
            storage = tensor.untyped_storage()
            compressed = compress(tensor.detach().as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0))
            if (identity := (storage.data_ptr(), hash(compressed))) not in counted:
                counted.add(identity)
                stats.raw_bytes += storage.nbytes()
                stats.stored_bytes += compressed.nbytes
        # A node keeps an input itself, and an alias of its own output, which would otherwise keep the node alive.
        is_output = _is_output(tensor, sys._getframe(1))
        return _Saved(tensor.detach() if is_output else tensor, tensor._version, is_output)

    with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
        yield stats


def _is_output(tensor: Tensor, saver: FrameType) -> bool:
    node: Any = tensor.grad_fn
    if saver.f_globals is vars(torch.autograd.function) and saver.f_code.co_name == "apply":
        context = saver.f_locals["cls"]._backward_cls
        if "unwraps_saved" not in vars(context):
            getter = partial(_saved_tensors, inspect.getattr_static(context, "saved_tensors"))
            context.saved_tensors, context.unwraps_saved = property(getter), True
        return type(node) is context and (tensor._version > 0 or all(tensor is not x for x in saver.f_locals["args"]))
    return node is not None and node._sequence_nr() == torch._C._autograd._get_sequence_nr() - 1


def _unpack(saved: _Saved) -> Tensor:
    # Autograd leaves this check to the hooks.
    if saved.tensor._version != saved.version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation"
        )
    # The other package's getter may stand between torch's and ours.
    reader = sys._getframe().f_back
    while reader is not None and reader.f_code.co_name == _saved_tensors.__name__:
        if reader.f_globals is globals():
            reader.f_locals["unpacked"].append(saved)
        reader = reader.f_back
    return saved.tensor.detach() if saved.is_output else saved.tensor


def _saved_tensors(descriptor: Any, ctx: Any) -> tuple[Tensor | None, ...]:
    """Torch wraps what a hook returns in a new tensor. This undoes that, for functions that have saved in a block."""
    unpacked: list[_Saved] = []
    tensors = list(descriptor.__get__(ctx))
    places = [place for place, tensor in enumerate(tensors) if tensor is not None]
    for place, saved in zip(places, unpacked, strict=False):
        if not saved.is_output:
            tensors[place] = saved.tensor
    return tuple(tensors)


def _is_activation(tensor: Tensor) -> bool:
    owner = tensor if tensor._base is None else tensor._base
    is_weight = isinstance(owner, torch.nn.Parameter) or (owner.is_leaf and owner.requires_grad)
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    is_special = tensor.is_nested or tensor.is_meta or tensor.is_neg()
    return is_plain and not is_special and not is_weight and tensor.dtype in DTYPES and tensor.numel() > 0
