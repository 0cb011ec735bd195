"""The vendor's HANS codec. It codes each value's top byte into a device buffer, and overflows into host memory.

It reports no size, and asking would stall the host, so the device buffer is sized beforehand from the statistics.
Only fitting those waits for the device.
"""

import math
from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from mindspeed_npu.backends.ascend_operators import HANS_FEWEST_ELEMENTS, objection
from mindspeed_npu.backends.codec.payloads import OpaquePayload
from mindspeed_npu.backends.codec.swapped import Pool, SwappedBuffer, pool_of
from mindspeed_npu.backends.codec.tables import SymbolTable, spread_sample
from mindspeed_npu.backends.dispatch import unless

_OPERATORS = ("npu_hans_encode", "npu_hans_decode", "empty_with_swapped_memory")
_HEADER_BYTES = 512
_BYTES_PER_CORE = 8448
# More than any chip has. Overrating them costs a little host memory.
_MOST_VECTOR_CORES = 64
# Noise is better sent to the host than given more room than this for each top byte.
_MOST_DEVICE_BITS = 4.0


class _Statistics(NamedTuple):
    # Never written again: whatever was encoded with it needs it to decode.
    histogram: Tensor
    device_bits: float
    widened: bool
    # More tensors will come from this source, so free host buffers are worth keeping.
    pool: Pool


def _objection(values: Tensor, *_: object) -> str | None:
    return next(filter(None, (objection(name, values) for name in _OPERATORS)), None)


@unless(_objection)
def encode(values: Tensor, table: SymbolTable) -> OpaquePayload:
    statistics = table.fitted(_fit, values)
    if statistics.widened:
        return _Halves(values, statistics)
    return _Hans(values, statistics.histogram, statistics.device_bits)


def _fit(values: Tensor) -> _Statistics:
    sample = spread_sample(values, HANS_FEWEST_ELEMENTS).cpu()
    counts = torch.bincount(sample.view(torch.uint8)[values.itemsize - 1 :: values.itemsize], minlength=256)
    # The room that an ideal code would need, so a tensor takes as little of the device here as in our own format.
    entropy = torch.special.entr(counts / len(sample)).sum().item() / math.log(2)
    widened = values.dtype == torch.float32 and not sample.view(torch.int16)[::2].any()
    return _Statistics(counts.int().to(values.device), min(entropy, _MOST_DEVICE_BITS), widened, pool_of(values.device))


class _Hans(OpaquePayload):
    """One call's buffers. With `device_bits` None, nothing but the header stays on the device."""

    device_nbytes = 0

    def __init__(self, values: Tensor, histogram: Tensor, device_bits: float | None) -> None:
        count, size = len(values), values.itemsize
        fixed_bytes = _HEADER_BYTES * (1 + math.ceil(count * (device_bits or 0) / 8 / _HEADER_BYTES))
        cores = min(count // HANS_FEWEST_ELEMENTS, _MOST_VECTOR_CORES)
        most_bytes = _HEADER_BYTES + count + count // 64 + _BYTES_PER_CORE * cores
        other_values = count * (size - 1) // size

        self._histogram = histogram
        self._fixed = values.new_empty(fixed_bytes // size)
        self._overflow = SwappedBuffer(math.ceil((most_bytes - fixed_bytes) / size), values.dtype, values.device)
        self.device_nbytes, self.host_nbytes = histogram.nbytes + fixed_bytes, self._overflow.nbytes
        self._other_bytes: Tensor | SwappedBuffer
        if device_bits is None:
            self._other_bytes = SwappedBuffer(other_values, values.dtype, values.device)
            self.host_nbytes += self._other_bytes.nbytes
        else:
            self._other_bytes = values.new_empty(other_values)
            self.device_nbytes += self._other_bytes.nbytes
        torch_npu.npu_hans_encode(values, False, False, out=(histogram, *self._buffers()))

    def decode(self, out: Tensor) -> None:
        torch_npu.npu_hans_decode(*self._buffers(), self._histogram, False, out=out)

    def _buffers(self) -> tuple[Tensor, Tensor, Tensor]:
        other = self._other_bytes
        return other if isinstance(other, Tensor) else other.use(), self._fixed, self._overflow.use()


class _Halves(OpaquePayload):
    """fp32 that looked like widened bf16. To make sure would stall the host, so the lower halves are kept, there."""

    device_nbytes = 0

    def __init__(self, values: Tensor, statistics: _Statistics) -> None:
        lower, upper = (half.contiguous().view(torch.bfloat16) for half in _halves(values))
        histogram = statistics.histogram
        self._parts = _Hans(lower, histogram, None), _Hans(upper, histogram, statistics.device_bits)
        self.device_nbytes = sum(part.device_nbytes for part in self._parts) - histogram.nbytes
        self.host_nbytes = sum(part.host_nbytes for part in self._parts)

    def decode(self, out: Tensor) -> None:
        scratch = out.new_empty(len(out), dtype=torch.bfloat16)
        for part, half in zip(self._parts, _halves(out), strict=True):
            part.decode(scratch)
            half.copy_(scratch.view(torch.int16))


def _halves(values: Tensor) -> tuple[Tensor, ...]:
    return values.view(torch.int16).view(-1, 2).unbind(1)
