"""Saved tensors go through the codec on their way to backward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from mindspeed_ref.compression.tensors import DTYPES, compress, decompress


@dataclass
class ActivationStats:
    """The storages that autograd saved, weights apart, and what is kept for them."""

    raw_bytes: int = 0
    stored_bytes: int = 0


@contextmanager
def compress_activations() -> Iterator[ActivationStats]:
    """Keeps a compressed copy of each storage that autograd saves, in place of a reference to it."""
    stats = ActivationStats()
    counted: set[tuple[int, int]] = set()

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        alias, version = tensor.detach(), tensor._version
        restore = keep(tensor, alias) if _is_activation(tensor) else lambda: alias

        def unpack() -> Tensor:
            # Autograd leaves this check to the hooks.
            if alias._version != version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation"
                )
            return restore()

        return unpack

    def keep(tensor: Tensor, alias: Tensor) -> Callable[[], Tensor]:
        storage = tensor.untyped_storage()
        compressed = compress(alias.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0))
        if (identity := (storage.data_ptr(), hash(compressed))) not in counted:
            counted.add(identity)
            stats.raw_bytes += storage.nbytes()
            stats.stored_bytes += compressed.nbytes
        # Strides are kept too: they choose the kernel, and with it the order of a sum.
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        alias.data = alias.new_empty(0)  # lets the storage go, and still shares the version counter
        return lambda: decompress(compressed).as_strided(*geometry)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
        yield stats


def _is_activation(tensor: Tensor) -> bool:
    owner = tensor if tensor._base is None else tensor._base
    is_weight = isinstance(owner, torch.nn.Parameter) or (owner.is_leaf and owner.requires_grad)
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    is_special = tensor.is_nested or tensor.is_meta or tensor.is_neg()
    return is_plain and not is_special and not is_weight and tensor.dtype in DTYPES and tensor.numel() > 0
