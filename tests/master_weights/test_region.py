"""Regions on real memory, cut into many small pieces."""

from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_npu.master_weights import pieces
from mindspeed_npu.megatron.optimizer.masters import Masters
from mindspeed_npu.megatron.optimizer.region import Region


def random_bits(count, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)


def same_bits(a, b):
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(world_size=st.sampled_from((1, 2, 3, 4, 4096)), count=st.integers(2, 900), data=st.data())
def test_any_bits_survive_merging_and_splitting_and_so_do_the_neighbours(world_size, count, data):
    count += count * world_size % 2
    rank, border = data.draw(st.integers(0, world_size - 1)), data.draw(st.integers(1, count - 1))
    bucket = random_bits(count * world_size, torch.bfloat16, 0)
    with mock.patch.object(pieces, "LARGEST_PIECE", 64):
        region = Region(lambda: bucket, rank, world_size) if world_size > 1 else None
    expected_weights, own = bucket.clone(), slice(rank * count, (rank + 1) * count)
    masters, spans = Masters(), (slice(0, border), slice(border, count))
    mains = [torch.empty(span.stop - span.start) for span in spans]
    shards = [(main, partial(bucket[own].__getitem__, span), span) for main, span in zip(mains, spans, strict=True)]
    if region:
        masters.add_aliased(region, shards)
    else:
        for main, weights, _ in shards:
            masters.add_unaliased(main, weights)
    assert same_bits(torch.cat([masters.read(main) for main in mains]), bucket[own].float())

    written, stepped = (random_bits(count, torch.float32, seed) for seed in (1, 2))
    for main, span in zip(mains, spans, strict=True):
        masters.write(main, written[span])
    with masters.stepping(merge_all=True):
        assert same_bits(torch.cat(mains), written)
        for main, span in zip(mains, spans, strict=True):
            main.copy_(stepped[span])
    assert same_bits(torch.cat([masters.read(main) for main in mains]), stepped)
    expected_weights[own] = torch.where(stepped.isnan(), bucket[own], stepped.bfloat16())
    assert same_bits(bucket, expected_weights)


@pytest.mark.parametrize(("among", "count"), [(0, 2), (2**20, 1)])
def test_a_region_that_is_small_among_the_others_is_one_piece(among, count):
    weights = torch.zeros(2**18, dtype=torch.bfloat16)
    assert len(Region(lambda: weights, 1, 2, among).runs(slice(0, 2**17))) == count
