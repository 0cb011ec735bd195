"""Compressing and restoring one tensor."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.backends import codec
from mindspeed_npu.backends.codec.payloads import OpaquePayload, Segments
from mindspeed_npu.backends.codec.tables import SymbolTable
from mindspeed_npu.compression import container
from mindspeed_npu.observers import observed


@dataclass(frozen=True, eq=False)
class Compressed:
    """Every bit of one tensor. It never changes, and can be decompressed any number of times."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    _payload: Segments | OpaquePayload = field(repr=False)

    @property
    def nbytes(self) -> int:
        """Every byte held; on the CPU, also the length of `to_bytes()`. It waits for the encoding to end."""
        if isinstance(self._payload, OpaquePayload):
            return self._payload.device_nbytes + self._payload.host_nbytes
        return container.framing_nbytes(self.shape, self._payload) + self._payload.data.nbytes

    @property
    def device_nbytes(self) -> int:
        """The bytes on the tensor's own device: all of them, if that is the CPU."""
        return self._payload.device_nbytes if isinstance(self._payload, OpaquePayload) else self.nbytes

    @property
    def host_nbytes(self) -> int:
        """The bytes that an accelerator's tensor keeps in host memory."""
        return self.nbytes - self.device_nbytes

    @property
    def is_draft(self) -> bool:
        """Whether the device has yet to tell its size."""
        return isinstance(self._payload, OpaquePayload) and self._payload.is_draft

    def when_sized(self, listener: Callable[[int], None]) -> None:
        """Tells `device_nbytes` as soon as that needs no wait for the device."""
        if isinstance(self._payload, OpaquePayload):
            self._payload.when_sized(listener)
        else:
            listener(self.nbytes)

    def to_bytes(self) -> bytes:
        """Writes docs/internals/compression-format.md, whichever codec holds the tensor now."""
        if isinstance(self._payload, OpaquePayload):
            return container.write(self.shape, self.dtype, _segments_of(decompress(self).cpu()))
        return container.write(self.shape, self.dtype, self._payload)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> "Compressed":
        """Reads what either package's `to_bytes()` wrote; it will decompress to the CPU. Damage is a ValueError."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"data must be bytes, not {type(data).__name__}")
        shape, dtype, segments = container.read(bytes(data))
        return cls(shape, dtype, torch.device("cpu"), segments)

    def __deepcopy__(self, memo: object) -> "Compressed":
        # Nothing here changes, and swapped memory cannot be copied.
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if isinstance(self._payload, OpaquePayload):
            return _compress_again, (self.to_bytes(), self.device)
        return super().__reduce_ex__(protocol)


def compress(tensor: Tensor) -> Compressed:
    """Codes every bit of a bf16, fp16 or fp32 tensor of any shape and strides, and leaves the tensor as it is."""
    return compress_with(tensor, SymbolTable())


@eager
@observed("compress")
def compress_with(tensor: Tensor, table: SymbolTable) -> Compressed:
    """`compress`, but reusing the statistics in `table`, which spares a pass and, on Ascend, a wait for the device."""
    _check_tensor(tensor)
    payload = _encode(_flatten(tensor), table) if tensor.numel() else container.no_segments(tensor.dtype)
    return Compressed(tensor.shape, tensor.dtype, tensor.device, payload)


def decompress(compressed: Compressed) -> Tensor:
    """Returns a new contiguous tensor with the same bits, shape, dtype and device."""
    if not isinstance(compressed, Compressed):
        raise TypeError(f"compressed must be this package's Compressed, not {type(compressed).__name__}")
    # torch takes twice as long over a shape that is not passed by name.
    out = torch.empty(size=compressed.shape, dtype=compressed.dtype, device=compressed.device)
    return decompress_into(compressed, out)


@eager
@observed("decompress")
def decompress_into(compressed: Compressed, out: Tensor) -> Tensor:
    """`decompress`, but into `out`, which is returned. It must be contiguous and agree in size, dtype and device."""
    expected = compressed.shape.numel(), compressed.dtype, compressed.device
    if (out.numel(), out.dtype, out.device) != expected or not out.is_contiguous():
        raise ValueError("out must be contiguous, with {} values of {} on {}".format(*expected))
    if isinstance(compressed._payload, OpaquePayload):
        compressed._payload.decode(_flatten(out))
    elif out.numel():
        codec.decode(_flatten(out), compressed._payload)
    return out


def _encode(values: Tensor, table: SymbolTable) -> Segments | OpaquePayload:
    payload = codec.encode(values, table)
    # Our format tells its size for nothing, so a table that has stopped fitting need not wait for its refresh.
    if isinstance(payload, Segments) and table.has_worsened(payload.data.nbytes / values.nbytes):
        table.refresh()
        return _encode(values, table)
    return payload


def _segments_of(tensor: Tensor) -> Segments:
    from mindspeed_npu.backends.codec import cpu  # numba is slow to load

    return cpu.encode(_flatten(tensor), SymbolTable())


def _compress_again(data: bytes, device: torch.device) -> Compressed:
    return compress(decompress(Compressed.from_bytes(data)).to(device))


def _flatten(tensor: Tensor) -> Tensor:
    """A view if the tensor is contiguous. A copy moves integers, so that no device can touch up a NaN."""
    if tensor.stride() == (1,) and not (tensor.requires_grad or tensor.is_neg()) and _lies_in_storage(tensor):
        return tensor
    tensor = tensor.detach().resolve_neg()
    if not tensor.is_contiguous():
        tensor = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32).contiguous().view(tensor.dtype)
    # Unlike view(-1), this gives a lone value the stride 1 that views of another dtype need.
    return tensor.as_strided((tensor.numel(),), (1,))


def _lies_in_storage(flat: Tensor) -> bool:
    """A storage can be shrunk under its tensors. `as_strided` refuses those; the kernels would not notice."""
    return flat.storage_offset() * flat.itemsize + flat.nbytes <= flat.untyped_storage().nbytes()


def _check_tensor(tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a Tensor, not {type(tensor).__name__}")
    if tensor.dtype not in container.DTYPES:
        raise ValueError(f"tensor must be bf16, fp16 or fp32, not {tensor.dtype}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise ValueError("tensor must be dense and hold data")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError("tensor's storage has been emptied")
