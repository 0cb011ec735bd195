"""Where the traced loops prefetch. A wrong address changes no value, so here each is compiled to be written down."""

import numpy as np
import pytest
from numba import njit, types

from mindspeed_npu.backends.experts.cpu import activation, tiles
from mindspeed_npu.backends.masters import cpu as masters
from mindspeed_npu.backends.norm import cpu as norm
from mindspeed_npu.backends.tracing import Code, Memory
from mindspeed_npu.backends.vectors import INT64

ROWS, WIDTH = 3, 32


@pytest.fixture
def fetches(monkeypatch):
    """Compiles a kernel afresh and runs it. Returns the addresses that it asks for, with their level of cache."""
    log = np.zeros(4096, np.int64)

    def write_down(code, address, level):
        pointer = code.builder.inttoptr(INT64(log.ctypes.data), INT64.as_pointer())
        entries = Memory(code, pointer, INT64, types.int64)
        entries[0] = entries[0] + 2
        entries[entries[0] - 1], entries[entries[0]] = address, code.index(level)

    def run(kernel, *arguments):
        njit(getattr(kernel, "py_func", kernel), error_model="numpy")(*arguments)
        return set(map(tuple, log[1 : 1 + log[0]].reshape(-1, 2).tolist()))

    monkeypatch.setattr(Code, "prefetch", write_down)
    return run


def ahead(array, elements, step=64):
    """Every `step` bytes of an array, so many elements on."""
    return {(array.ctypes.data + elements * array.itemsize + offset, 1) for offset in range(0, array.nbytes, step)}


def floats(*shape):
    return np.ones(shape, np.float32)


def halves(*shape):
    return np.ones(shape, np.uint16)


def test_the_norm_fetches_two_rows_ahead(fetches):
    rows, normed, gain = floats(ROWS, WIDTH), floats(ROWS, WIDTH), floats(WIDTH)
    fetched = fetches(norm._forward, rows, gain, gain, np.float32(0), normed, None, floats(ROWS))
    assert fetched == ahead(rows, 2 * WIDTH) | ahead(normed, 2 * WIDTH)


def test_the_norms_backward_fetches_two_rows_ahead(fetches):
    grads, rows, out = (floats(ROWS, WIDTH) for _ in range(3))
    fetched = fetches(norm._backward, grads, rows, floats(WIDTH), None, floats(ROWS), out, floats(2, WIDTH))
    assert fetched == ahead(grads, 2 * WIDTH) | ahead(rows, 2 * WIDTH) | ahead(out, 2 * WIDTH)


def test_the_activation_fetches_both_halves_of_the_next_row(fetches):
    hidden = halves(ROWS, 2 * WIDTH)
    fetched = fetches(activation._forward, hidden, floats(ROWS), floats(2), halves(ROWS, WIDTH))
    assert fetched == ahead(hidden, 2 * WIDTH, step=32)


def test_the_activations_backward_fetches_both_halves_of_the_next_row(fetches):
    hidden, pairs, grad = halves(ROWS, 2 * WIDTH), np.ones(2, np.uint64), halves(ROWS, WIDTH)
    fetched = fetches(activation._backward, pairs, False, grad, hidden, floats(ROWS), hidden.copy(), floats(ROWS))
    assert fetched == ahead(hidden, 2 * WIDTH, step=32)


def test_adamw_fetches_each_of_its_streams(fetches):
    weight, low, others = halves(64), halves(64).view(np.int16), [floats(64) for _ in range(3)]
    fetched = fetches(masters._adamw, floats(8), weight, low, np.zeros(4, np.int16), *others)
    assert fetched == set().union(*(ahead(stream, 512) for stream in (weight, low, *others)))


def test_packing_fetches_eight_rows_ahead(fetches):
    pack, source = tiles.pack_rows, halves(4, 128)
    fetched = fetches(
        lambda source, panels: pack(source, 0, 128, 4, 128, panels, 128), source, np.empty(256, np.uint32)
    )
    assert fetched == ahead(source, 8 * 128)


def test_a_tile_fetches_its_result_and_at_its_pace_the_strips_that_it_is_told(fetches, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ROWS", 2)  # each height is compiled apart
    multiply, words, out = tiles.multiply_tile, np.zeros(8 * 64, np.uint32), floats(3, 64)
    fetch = 1 << 20, 1000, 3 << 16, 1 << 15

    def two_rows(words, out):
        multiply(words, (0, 1, 1), words, 0, 6, out, (64, 64, 2, 64), fetch)

    strips = {((1 << 20) + 1000 * strip + line, 2) for strip in (3, 4, 5) for line in (0, 64)}
    assert fetches(two_rows, words, out) == ahead(out[1:], 0) | strips
