"""The ring's plan and kernels, on one process."""

from itertools import pairwise, product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from conformance.training.batches import held_by
from mindspeed_npu.backends.ring_attention import portable
from mindspeed_npu.context_parallel import blocks
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.context_parallel import ContextParallelFlags


def times_seen(documents, ranks):
    """[samples, queries, keys]: in how many blocks of the whole ring each pair lies."""
    samples, length = documents.shape
    plan, counts = blocks.Plan(ranks, length // ranks, documents), torch.zeros(samples, length, length)
    for rank, source in product(range(ranks), repeat=2):
        for (queries, rows), (keys, _), ends in plan.blocks(rank, source):
            queries, keys = held_by(rank, ranks, length)[queries], held_by(source, ranks, length)[keys]
            seen = torch.ones(len(queries), len(keys))
            assert seen.numel()
            if ends:
                assert len(ends) <= blocks._MOST_DOCUMENTS
                seen = torch.block_diag(*(seen[a:b, a:b].tril() for a, b in pairwise([0, *ends])))
            counts[rows, queries[:, None], keys] += seen
    return counts


@pytest.mark.parametrize(("ranks", "length"), [(2, 8), (3, 6), (4, 8)])
def test_the_blocks_cover_what_is_visible_once_for_every_packing(ranks, length):
    documents = torch.tensor([(0, *starts) for starts in product((0, 1), repeat=length - 1)]).cumsum(1)
    with mock.patch.object(blocks, "_MOST_DOCUMENTS", 3):
        counts = times_seen(documents, ranks)
    assert torch.equal(counts, (documents[:, :, None] == documents[:, None, :]).tril().float())


@pytest.mark.parametrize("ends", [None, [3, 11]])
def test_a_block_is_computed_a_few_queries_at_a_time(ends):
    query, key, value, grad = torch.randn(4, 11, 1, 2, 4, generator=torch.Generator().manual_seed(0))

    def results():
        *forward, draw = portable.attend_block(query, key, value, ends, 0.5, 0.0)
        return *forward, *portable.attend_block_backward(query, key, value, ends, 0.5, 0.0, draw, *forward, grad)

    at_once = results()
    with mock.patch.object(portable, "_SCORES_AT_ONCE", 70):
        assert max(scores.numel() for *_, scores in portable._tiles(query[:, :, :, None], key, ends, 0.5)) <= 70
        torch.testing.assert_close(results(), at_once)


@pytest.mark.parametrize(("tp", "length", "fits"), [(1, 8, True), (1, 12, False), (2, 8, True), (4, 8, False)])
def test_the_sequence_must_divide_into_chunks_and_slices(tp, length, fits):
    args = SimpleNamespace(context_parallel_size=4, tensor_model_parallel_size=tp, sequence_parallel=True)
    args.seq_length = length
    assert any("--seq-length" in problem for problem in ContextParallelFlags.run_problems(Options(), args)) != fits
