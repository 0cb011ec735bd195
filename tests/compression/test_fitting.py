"""The choice of levels against its definition. Any choice is lossless, so a round trip cannot judge it."""

from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.contracts.compression.samples import Sample
from mindspeed_npu.backends.codec import cpu
from mindspeed_npu.backends.codec.cpu import blocks, fitting, planes
from mindspeed_npu.backends.codec.cpu.segments import SLACK, encode_segment
from mindspeed_ref.compression.segments import decode_segment

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def row_of(*alphabets):
    row = [byte for alphabet in alphabets for byte in (len(alphabet).bit_length(), *alphabet)]
    return np.array(row + [0] * (fitting.LEVELS_BYTES - len(row)), np.uint8)


def alphabets_in(row):
    return [row[1 : 1 << int(row[0])].tolist(), *alphabets_in(row[1 << int(row[0]) :])] if row[0] else []


def planes_of(values):
    *rest, low, high = values.view(torch.uint8).view(-1, values.itemsize).unbind(1)
    return [plane.numpy() for plane in (high << 1 | low >> 7, high & 0x80 | low & 0x7F, *reversed(rest))]


def level_cost(width, reaching, share, price=8):
    """In bits: the codes with their toll, the alphabet, half a group of filling, and the price of any level."""
    return (width + 0.06) * reaching + share * (8 * 2**width + 32 * width) + price


def cheapest(counts, share, price=8):
    """The cost and the number of levels."""
    falling = sorted(counts.tolist(), reverse=True)

    @cache
    def beyond(rank):
        reaching = sum(falling[rank:])
        widths = [width for width in range(1, 8) if reaching and rank + 2**width - 1 <= 256]
        later = {width: beyond(rank + 2**width - 1) for width in widths}
        coded = [(level_cost(width, reaching, share, price) + bits, 1 + n) for width, (bits, n) in later.items()]
        return min([(8 * reaching, 0), *coded])

    return beyond(0)


@st.composite
def histograms(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    chances = draw(st.sampled_from([0.3, 0.5, 0.7, 0.9, 0.98, 1])) ** np.arange(draw(st.integers(1, 256)))
    counts = np.zeros(256, np.int32)
    total = draw(st.sampled_from([16, 256, 4096, 30000]))
    counts[rng.permutation(256)[: len(chances)]] = rng.multinomial(total, chances / chances.sum())
    return counts


@seeded
@given(histograms(), st.sampled_from([0.01, 0.25, 1.0]))
def test_the_cheapest_levels_that_the_format_allows_are_chosen_if_they_beat_the_target(counts, share):
    total, price = int(counts.sum()), 8
    while cheapest(counts, share, price)[1] > 8:
        price *= 2
    least, _ = cheapest(counts, share, price)
    equal_pairs = int((counts.astype(np.int64) * (counts - 1)).sum())
    for to_beat in (1.0, (least - 0.5) / total, (least + 0.5) / total):
        row = np.full(fitting.LEVELS_BYTES, 255, np.uint8)
        looks_like_noise = equal_pairs / (total * (total - 1)) <= 2.0**-to_beat
        is_wanted = 1 < to_beat > least / total and not looks_like_noise
        assert fitting.fit_plane(counts, total, share, to_beat, row) == is_wanted
        if not is_wanted:
            continue
        bits, charged, reaching = 0, 0, total
        for alphabet in alphabets_in(row):
            bits += len(alphabet).bit_length() * reaching
            charged += level_cost(len(alphabet).bit_length(), reaching, share, price)
            reaching -= counts[alphabet].sum()
        named = [symbol for alphabet in alphabets_in(row) for symbol in alphabet]
        assert len(set(named)) == len(named)
        assert charged + 8 * reaching == pytest.approx(least, rel=1e-12)
        assert fitting.bits_under(row, counts, total) == (bits + 8 * reaching) / total


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("count", "runs", "run"), [(63, 4, 16), (64, 4, 16), (65, 4, 16), (1000, 7, 16), (99, 9, 1)])
def test_symbols_are_counted_in_one_run_of_each_stretch(dtype, count, runs, run):
    values = torch.randint(256, [count * dtype.itemsize], generator=torch.Generator().manual_seed(0)).byte()
    starts = [planes._run_start(index, count // runs, run) for index in range(runs)]
    taken = np.arange(count) if count <= runs * run else (np.array(starts)[:, None] + np.arange(run)).ravel()
    counts = np.full((dtype.itemsize, 256), -1, np.int32)
    assert planes.count_symbols(values.numpy(), dtype.itemsize, runs, run, counts) == len(taken)
    expected = [np.bincount(plane[taken], minlength=256) for plane in planes_of(values.view(dtype))]
    np.testing.assert_array_equal(counts, expected)


def test_runs_take_every_place_in_their_stretches_by_the_golden_ratio():
    indices, places = np.arange(300), 40 - 16 + 1
    offsets = np.array([planes._run_start(index, 40, 16) - 40 * index for index in indices.tolist()])
    assert set(offsets) == set(range(places))
    assert np.mean(offsets == np.floor(indices * (5**0.5 - 1) / 2 % 1 * places)) > 0.95


@pytest.mark.parametrize("count", [40, 700, 5000, 40_000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_sample_bears_its_share_of_the_alphabets_of_a_segment(count, dtype):
    values, counts = Sample((count,), dtype).make(), np.empty((dtype.itemsize, 256), np.int32)
    total = planes.count_symbols(values.view(torch.uint8).numpy(), dtype.itemsize, 64, 16, counts)
    for row, plane_counts in zip(fitting.fit_levels(values, 1024), counts, strict=True):
        expected = row_of()
        fitting.fit_plane(plane_counts, total, total / min(count, 16384), 7.6, expected)
        np.testing.assert_array_equal(row, expected)


@pytest.mark.parametrize(
    ("dtype", "count", "size"),
    [(torch.bfloat16, 9, 1024), (torch.float16, 9, 4096), (torch.float32, 2**21, 8192), (torch.float16, 2**30, 16384)],
)
def test_the_sample_is_a_256th_of_the_tensor_within_limits(dtype, count, size):
    with mock.patch.object(cpu, "fit_levels", lambda values, size: size):
        assert cpu._fit(torch.empty(count, dtype=dtype, device="meta")) == size


def size_by_the_format(symbols, alphabets):
    size, count = 1, len(symbols)
    for alphabet in alphabets:
        if len(symbols):
            size += len(alphabet) + 1 + 8 * len(alphabet).bit_length() * -(-len(symbols) // 64)
            symbols = symbols[~np.isin(symbols, alphabet)]
    return min(size + len(symbols), count)


@pytest.mark.parametrize("alphabets", [[[0]], [[0], [1, 2, 3]], [[3, 2, 1], [0], [9]], [[*range(1, 8)]]], ids=str)
def test_the_reference_reads_a_segment_which_is_coded_only_if_that_is_shorter(alphabets):
    rng = np.random.default_rng(0)
    for count in [*range(2, 72), 128, 129]:
        symbols = np.r_[0, 1, rng.geometric(0.7, count - 2) - 1].astype(np.uint8)
        out, row = np.empty(count, np.uint8), np.pad(symbols, (0, SLACK))
        size = encode_segment(row, count, row_of(*alphabets), np.empty(256, np.uint8), out, 0)
        assert size == size_by_the_format(symbols, alphabets)
        if size < count:
            np.testing.assert_array_equal(decode_segment(out[:size].tobytes(), count), symbols)


@pytest.mark.parametrize(("dtype", "plane"), [(torch.bfloat16, 0), (torch.bfloat16, 1), (torch.float32, 3)])
@pytest.mark.parametrize(
    ("symbols", "given_width", "width"), [(3, 3, 3), (3, 4, 2), (3, 0, 2), (31, 0, 5), (127, 0, 0)]
)
def test_a_block_takes_levels_of_its_own_only_to_save_a_bit_a_symbol(dtype, plane, symbols, given_width, width):
    drawn = torch.randint(symbols, [4096], generator=torch.Generator().manual_seed(0))
    values = (drawn << 7 * (plane == 0)).to(torch.int16 if dtype.itemsize == 2 else torch.int32).view(dtype)
    levels = np.stack([row_of(range(2**given_width - 1))] * dtype.itemsize)
    segments = cpu.encode(values, SimpleNamespace(fitted=lambda *_: levels))
    start, size = segments.sizes[0, :plane].sum(), segments.sizes[0, plane]
    assert (0 if size == len(values) else segments.data[start]) == width


@pytest.mark.parametrize("count", [1, 2, 255, 256])
def test_a_constant_plane_takes_one_byte_at_any_length(count):
    levels = np.stack([row_of()] * 4)
    segments = cpu.encode(torch.full([count], 0.1), SimpleNamespace(fitted=lambda *_: levels))
    assert segments.sizes.tolist() == [[1] * 4]


def test_scratch_starts_on_a_cache_line():
    rooms = [blocks._scratch(size) for size in range(1, 200)]
    assert [(room.ctypes.data % 64, len(room)) for room in rooms] == [(0, size) for size in range(1, 200)]
