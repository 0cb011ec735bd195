"""The codec fetches what it reads next. A wrong address changes no byte, so the kernels run here as plain Python."""

from types import FunctionType

import numpy as np
import pytest

from mindspeed_npu.backends.codec.cpu import blocks, planes, segments

UPCOMING = 1 << 20
# Addresses do not depend on what the groups hold.
IDLE = ("load", "load_word", "load_chosen", "store", "store_word", "store_chosen", "look_up", "repeat", "copy")
IDLE += ("neither", "having_bit", "with_bit", "choose", "count_bits", "fit_plane", "bits_under", "count_symbols")


def in_python(kernel, **replaced):
    names = kernel.py_func.__globals__ | dict.fromkeys(IDLE, lambda *_: 0)
    names |= dict.fromkeys(("unzip", "to_symbols"), lambda *_: (0, 0))
    names |= {"as_int": int, "address_of": lambda array: array.ctypes.data}
    return FunctionType(kernel.py_func.__code__, names | replaced)


def zeros(*shape):
    return np.zeros(shape, np.uint8)


@pytest.mark.parametrize("itemsize", [2, 4])
def test_a_plane_is_taken_a_page_behind_its_fetches(itemsize):
    values, fetched = zeros(192 * itemsize), []
    in_python(planes.take_plane, prefetch=fetched.append)(values, itemsize, 0, zeros(192))
    assert fetched == [values.ctypes.data + 4096 + line for line in range(0, len(values), 64)]


@pytest.mark.parametrize("run", [1, 2, 16])
def test_both_ends_of_each_run_of_a_sample_are_fetched_first(run):
    values, fetched = zeros(4 * 300), []
    in_python(planes.count_symbols, prefetch=fetched.append)(values, 4, 3, run, np.empty((4, 256), np.int32))
    starts = [values.ctypes.data + 4 * planes._run_start(index, 100, run) for index in range(3 * (run > 1))]
    assert fetched == [end for start in starts for end in (start, start + 4 * run - 1)]


@pytest.mark.parametrize("width", [1, 2, 3])
def test_each_group_of_a_level_fetches_the_next_line(width):
    header, codes, fetched = np.full(1 << width, width, np.uint8), zeros(3 * 8 * width), []
    encode, decode = (
        in_python(kernel, prefetch=fetched.append) for kernel in (segments._encode_level, segments._decode_level)
    )
    encode(zeros(256), 130, header, zeros(256), codes, UPCOMING)
    assert decode(np.r_[header, codes], zeros(256), zeros(256), zeros(256), UPCOMING) == 3 * 64
    assert fetched == 2 * [UPCOMING, UPCOMING + 64, UPCOMING + 128]


def test_each_level_fetches_on_from_where_the_last_stopped():
    starts, segment = [], zeros(500)
    encode = in_python(segments.encode_segment, _encode_level=lambda *given: starts.append(given[-1]) or 100)
    encode(zeros(564), 500, np.array([1, 0, 1, 1, 1, 2, 0], np.uint8), zeros(256), segment, UPCOMING)
    assert starts == [UPCOMING, UPCOMING + 500, UPCOMING + 600]

    starts, segment = [], np.array(3 * [1, 0, *[255] * 8] + [0] * 65, np.uint8)
    decode = in_python(segments.decode_segment, _decode_level=lambda *given: starts.append(given[-1]) or 64)
    assert decode(segment, 64, zeros(256), zeros(128), zeros(128))
    assert starts == [segment.ctypes.data + len(segment) + offset for offset in (0, 64, 128)]


def test_a_block_fetches_the_next_of_its_own_part():
    starts = []
    code = in_python(
        blocks.code_blocks,
        bytes_at=lambda address, nbytes: zeros(nbytes),
        encode_segment=lambda *given: starts.append(given[-1] - UPCOMING) or 1,
    )
    code(UPCOMING, 5 * 1024, 512, np.empty((5, 2), np.uint32), zeros(2, 265), zeros(5 * 1024), 1, 4)
    assert starts == [2048, 3072, 3072]
