"""The optimizer state of grouped experts in 0.12's flattened checkpoints."""

import math
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from conformance.contracts.experts.test_construction import MODEL, TP2, Holder
from conformance.training import versions
from mindspeed_npu.megatron.versions import flattened

PLACEMENT = SimpleNamespace(offsets=(), local_experts=range(2, 4), all_experts=4, tp_rank=1, tp_size=2)


def pieces(linear, values, span):
    def record(key, data, shape, expert, tp, *, flattened_range, **_):
        return SimpleNamespace(key=key, data=data, shape=shape, expert=expert, tp=tp, range=flattened_range)

    with mock.patch.object(ShardedTensor, "from_rank_offsets_flat", record, create=True):
        return flattened.pieces(linear, PLACEMENT, "key", values, 0, span)


@pytest.mark.parametrize(("halves", "tp_axis"), [(2, 0), (1, 0), (1, 1)])
def test_every_span_is_cut_into_runs_of_its_matrices_and_joined_again(halves, tp_axis):
    linear = SimpleNamespace(stacked_shape=(2, 2, 6), halves=halves, gated=halves == 2, tp_axis=tp_axis)
    whole = torch.arange(1.0, 1 + math.prod(linear.stacked_shape))
    for start, stop in combinations(range(len(whole) + 1), 2):
        saved = pieces(linear, whole[start:stop], slice(start, stop))
        for run in saved["runs"]:
            (axis, position, count), (_, expert, _) = run.tp, run.expert
            assert (axis, position % 2, count, run.key) == (2 - tp_axis, 1, 2 * halves, "key")
            matrix = whole.view(linear.stacked_shape)[expert - 2].chunk(halves, dim=1)[position // 2]
            assert run.shape == (1, *matrix.shape)
            assert torch.equal(run.data, matrix.flatten()[run.range])
        loaded = {"runs": [run.data for run in saved["runs"]], "span": saved["span"].unwrap()}
        assert torch.equal(flattened.join(linear, loaded), whole[start:stop])


def test_square_state_does_not_pass_for_that_of_sequential_experts():
    linear = SimpleNamespace(stacked_shape=(2, 4, 2), halves=1, gated=False, tp_axis=0)
    assert pieces(linear, torch.ones(3), slice(0, 3))["runs"][0].key == "key_transposed"


def describe_runs(subject, kind, model):
    experts, described = Holder(kind, TP2).build(subject, model).experts, []
    for name in ("weight1", "weight2"):
        factory = experts.sharded_state_dict()[name]
        span = slice(5, factory.data.numel() - 7)
        values = torch.arange(factory.data.numel(), dtype=torch.float32)[span]
        for run in nested_values(replace(factory, data=values, flattened_range=span).build()):
            if isinstance(run, ShardedTensor) and run.data.numel():
                described.append((repr(run.without_data()), run.data.tolist()))
    return sorted(described)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_the_runs_are_those_of_megatrons_grouped_mlp(ranks, activation):
    versions.require(hasattr(ShardedTensor, "from_rank_offsets_flat"), "flattened checkpoints")
    model = replace(MODEL, activation=activation)
    assert ranks.run(describe_runs, "ours", model) == ranks.run(describe_runs, "GroupedMLP", model)
