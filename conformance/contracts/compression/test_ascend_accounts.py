"""What the vendor's codec is given room for, and reports, against the definition of each figure."""

import math
import weakref
from unittest import mock

import pytest
import torch

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.meters import collect_garbage
from mindspeed_npu.compression import Compressed, SymbolTable, compress, compress_with, decompress

COUNT, HEADER, HISTOGRAM = 3 * 32768, 512, 1024


def with_top_bytes(kinds, dtype, low_bits):
    """Values whose top bytes are equally often each of `kinds`, so that an ideal code needs log2(kinds) bits."""
    raw = torch.full((COUNT, dtype.itemsize), low_bits, dtype=torch.uint8)
    raw[:, -2], raw[:, -1] = 7, torch.arange(COUNT) * kinds // COUNT
    return raw.view(dtype).flatten()


def encode_and_watch(subject, values):
    """Returns the sizes in bytes of each call's buffers, the reported sizes, and what was borrowed from the host."""
    import torch_npu

    from mindspeed_npu.backends.codec import swapped

    with (
        mock.patch.dict(swapped._pools, clear=True),
        mock.patch.object(torch_npu, "npu_hans_encode", wraps=torch_npu.npu_hans_encode) as encode,
        mock.patch.object(torch_npu, "empty_with_swapped_memory", wraps=torch_npu.empty_with_swapped_memory) as borrow,
    ):
        compressed = compress(subject.place(values))
        assert_identical("the restored tensor", decompress(compressed), values)
        assert_identical("through bytes", decompress(Compressed.from_bytes(compressed.to_bytes())), values)
    assert {call.kwargs["device"] for call in borrow.call_args_list} == {subject.device}
    assert compressed.nbytes == compressed.device_nbytes + compressed.host_nbytes
    sizes = [[buffer.nbytes for buffer in call.kwargs["out"]] for call in encode.call_args_list]
    return sizes, compressed.device_nbytes, compressed.host_nbytes


def borrow_and_drop(subject):
    """The host buffers that are alive after each of two tensors, and after their table is dropped."""
    import torch_npu

    from mindspeed_npu.backends.codec import swapped

    allocate, alive, table, counts = torch_npu.empty_with_swapped_memory, weakref.WeakSet(), SymbolTable(), []

    def borrow(*args, **kwargs):
        alive.add((buffer := allocate(*args, **kwargs)).untyped_storage())
        return buffer

    with mock.patch.dict(swapped._pools, clear=True), mock.patch.object(torch_npu, "empty_with_swapped_memory", borrow):
        for _ in range(2):
            compress_with(subject.place(with_top_bytes(3, torch.bfloat16, 1)), table)
            counts.append(len(alive))
        del table
        collect_garbage()
        return [*counts, len(alive)], bool(swapped._kept_for_good)


@contract("compression", chip="a2", ranks=1)
def test_host_buffers_are_freed_with_the_last_table_that_could_use_them(ranks):
    ((counts, cannot_free),) = ranks.run(borrow_and_drop)
    assert counts == [1, 1, int(cannot_free)]


def buffers_for(bits, itemsize):
    fixed = HEADER + HEADER * math.ceil(COUNT * bits / 8 / HEADER)
    # The vendor's bound on both parts of the stream, with one core for each 32,768 values.
    return [HISTOGRAM, COUNT * (itemsize - 1), fixed, COUNT + COUNT // 64 + 8448 * 3 + HEADER - fixed]


def borrowed(*sizes):
    return sum(2 ** math.ceil(math.log2(size)) for size in sizes)


@contract("compression", chip="a2", ranks=1)
@pytest.mark.parametrize(
    ("kinds", "dtype"), [(1, torch.bfloat16), (3, torch.float32), (6, torch.float16), (96, torch.bfloat16)]
)
def test_the_device_has_room_for_an_ideal_code_and_the_host_for_the_worst_case(ranks, kinds, dtype):
    ((sizes, on_device, on_host),) = ranks.run(encode_and_watch, with_top_bytes(kinds, dtype, 1))
    expected = buffers_for(min(math.log2(kinds), 4), dtype.itemsize)
    assert (sizes, on_device, on_host) == ([expected], sum(expected[:3]), borrowed(expected[3]))


@contract("compression", chip="a2", ranks=1)
def test_the_lower_halves_of_widened_values_stay_on_the_host(ranks):
    ((sizes, on_device, on_host),) = ranks.run(encode_and_watch, with_top_bytes(3, torch.float32, 0))
    lower, upper = buffers_for(0, 2), buffers_for(math.log2(3), 2)
    assert (sizes, on_device) == ([lower, upper], sum(upper[:3]) + lower[2])
    assert on_host == borrowed(lower[1], lower[3], upper[3])
