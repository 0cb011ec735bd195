"""The arithmetic of aliased regions, at sizes that no test could allocate."""

import math
from itertools import pairwise

from hypothesis import example, given, settings
from hypothesis import strategies as st

from mindspeed_npu.master_weights.pieces import LARGEST_PIECE, piece_size, pieces
from mindspeed_npu.megatron.optimizer.layout import cut, first_borrowed_shard

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def tiles(spans, start, stop):
    spans = sorted(spans, key=lambda span: span.start)
    return (spans[0].start, spans[-1].stop) == (start, stop) and all(a.stop == b.start for a, b in pairwise(spans))


def test_every_rank_up_to_4096_borrows_an_aligned_pair_that_holds_its_own_shard():
    for world_size in range(2, 4097):
        # Megatron pads a bucket to a multiple of this, and odd multiples give the worst alignment.
        shard = math.lcm(world_size, 128) // world_size
        for rank in {0, 1, 2, world_size // 2, world_size - 3, world_size - 2, world_size - 1} - {-1, world_size}:
            first = first_borrowed_shard(rank, world_size)
            assert 0 <= first <= rank <= first + 1 < world_size
            assert first * shard % 2 == 0


@seeded
@given(world_size=st.integers(2, 4096), numel=st.integers(1, 2**35), position=st.floats(0, 1))
@example(world_size=4096, numel=3 * 4096, position=1.0)
@example(world_size=4095, numel=2**35, position=1.0)
def test_pieces_tile_the_region_and_overwrite_no_weight_before_it_is_merged(world_size, numel, position):
    unit = math.lcm(world_size, 128)
    count, rank = -(-numel // unit) * unit // world_size, round(position * (world_size - 1))
    first = first_borrowed_shard(rank, world_size)
    parts = cut(count, piece_size(count), weights_first=first == rank)

    assert first * count % 2 == 0
    assert tiles([part.elements for part in parts], 0, count)
    assert tiles([part.weight for part in parts], (rank - first) * count, (rank - first + 1) * count)
    for index, part in enumerate(parts):
        assert (part.master.start, part.master.stop) == (2 * part.elements.start, 2 * part.elements.stop)
        assert part.weight.start - (rank - first) * count == part.elements.start
        assert tiles([part.passing, part.seat], part.master.start, part.master.stop)
        assert {span.stop - span.start for span in (part.weight, part.passing, part.seat)} == {
            part.elements.stop - part.elements.start
        }
        if index:
            # Its own weights and those of the pieces still to be merged, which lie in one run.
            waiting = min(parts[0].weight.start, part.weight.start), max(parts[0].weight.stop, part.weight.stop)
            assert part.master.start >= waiting[1] or part.master.stop <= waiting[0]


@seeded
@given(st.integers(1, 2**34), st.integers(0, 2**34))
def test_pieces_are_bounded_and_start_on_words_of_carries(count, others):
    spans = pieces(count, count + others)
    assert spans[0].stop <= max(piece_size(count + others), piece_size(count))
    assert tiles(spans, 0, count)
    assert all(span.start % 64 == 0 and span.stop - span.start <= LARGEST_PIECE for span in spans)
