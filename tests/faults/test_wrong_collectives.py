"""Mistakes that show only on several ranks, each with the contract that must fail it."""

import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mindspeed_ref
from conformance.contracts.norm_linear import test_ranks as norm
from conformance.contracts.norm_linear import test_uses
from conformance.contracts.param_sync import test_sync_params as sync
from conformance.run.settings import Settings
from conformance.run.subject import Subject

WORKSPACES = {}


def none_is_the_world(group=None, **others):
    return mindspeed_ref.norm_linear(group=group or dist.group.WORLD, **others)


def one_buffer_for_every_call(**arguments):
    output = mindspeed_ref.norm_linear(**arguments)
    output.data = WORKSPACES.setdefault(output.shape, torch.empty_like(output)).copy_(output.detach())
    return output


def a_last_short_chunk_is_lost(**arguments):
    output = mindspeed_ref.norm_linear(**arguments)
    output.data[max(len(output) // 128, 1) * 128 :] = 0
    return output


def doubling_reaches_only_powers_of_two(dense, expert, **others):
    mindspeed_ref.sync_params(dense if others["dense_group"].size().bit_count() == 1 else [], expert, **others)


def with_operator(subject, operator, function, *arguments):
    module = SimpleNamespace(norm_linear=operator, sync_params=operator)
    with mock.patch.dict(sys.modules, wrong=module):
        return function(replace(subject, settings=replace(subject.settings, impl="wrong")), *arguments)


def mistake(operator, size, check, *arguments):
    return pytest.param(operator, check, arguments, id=operator.__name__, marks=pytest.mark.ranks(size))


@pytest.mark.parametrize(
    ("operator", "check", "arguments"),
    [
        mistake(none_is_the_world, 2, norm.test_no_group_is_no_parallelism_though_to_torch_it_is_the_world),
        mistake(
            one_buffer_for_every_call, 2, test_uses.test_any_use_on_several_ranks, Subject(Settings(depth="quick"))
        ),
        mistake(a_last_short_chunk_is_lost, 2, norm.test_rows_and_ranks_that_no_chunk_divides, True),
        mistake(doubling_reaches_only_powers_of_two, 3, sync.test_a_group_whose_size_is_no_power_of_two),
    ],
)
def test_the_contract_fails_the_mistake_and_passes_the_reference(ranks, operator, check, arguments, monkeypatch):
    monkeypatch.setattr("conformance.search.SHRINK_SECONDS", 0)

    def ranks_with(chosen):
        return SimpleNamespace(size=ranks.size, run=lambda *task: ranks.run(with_operator, chosen, *task))

    check(ranks_with(mindspeed_ref.sync_params if ranks.size == 3 else mindspeed_ref.norm_linear), *arguments)
    with pytest.raises(AssertionError, match=r"elements differ|exceeds its bound|stays in memory"):
        check(ranks_with(operator), *arguments)
