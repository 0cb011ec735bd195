"""Agreement between ranks in plain PyTorch. No rank may wait for another, whatever each one watches."""

import gc
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import conformance
import mindspeed_npu
from conformance.live.case import Case
from conformance.live.operators.replicas import ALIKE, UNANSWERED
from conformance.live.replay import judge_recorded, judge_replayed
from conformance.meters import Collectives
from conformance.ranks import subgroup
from tests.watch.workload import also_emulated


def sync(subject, group, which=None):
    dense, expert = (torch.randn(4000).add(dist.get_rank()).bfloat16().to(subject.device) for _ in range(2))
    mindspeed_npu.sync_params(
        [dense, dense[:0]], [expert], dense_group=dist.group.WORLD, expert_group=group, which=which
    )


def wrong_gather(fault):
    correct = dist.all_gather_into_tensor

    def gather(whole, own, group, async_op):
        work = correct(whole, own, group=group, async_op=async_op)
        work.wait()
        if fault == "shards swapped everywhere":
            whole.copy_(whole.roll(len(own)))
        elif dist.get_rank() == 1:
            whole[2:3].add_(1)
        return work

    return mock.patch.object(dist, "all_gather_into_tensor", gather)


def in_two_groups(subject, folder):
    group = subgroup(2, stride=2)
    with Collectives() as plain:
        sync(subject, group)
    with conformance.watch(every=1, folder=folder) as watching:
        with Collectives() as watched:
            sync(subject, group)
        for which in ("dense", "moe", None):
            sync(subject, group, which)
        dist.barrier()
    assert watched.gathered_bytes == plain.gathered_bytes
    return watching.counts["sync_params"]


@pytest.mark.ranks(4)
def test_dense_and_expert_buckets_are_compared_in_their_own_groups(ranks, tmp_path):
    for count in ranks.run(in_two_groups, tmp_path):
        assert (count.calls, count.checks, count.mismatches, count.passed_over) == (6, 6, 0, {})


def with_wrong_gather(subject, folder, fault):
    with wrong_gather(fault), conformance.watch(every=1, folder=folder) as watching:
        sync(subject, None, "dense")
        dist.barrier()
    (case,) = map(Case.read, watching.files)
    assert (case.origin["rank"], case.origin["module"]) == (dist.get_rank(), "dense[0]")
    dist.barrier()
    (case,) = map(Case.read, folder.glob("*-rank0-*"))
    assert judge_replayed(subject, case).mismatches == []
    with wrong_gather(fault):
        return judge_recorded(case).mismatches[0], bool(judge_replayed(subject, case).mismatches)


@also_emulated
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("fault", "found", "reproduced"),
    [
        ("one element on one rank", "checksums against those of rank", [False, True]),
        ("shards swapped everywhere", "values against those of the shard that it sent", [True, True]),
    ],
)
def test_a_wrong_gather_is_caught_and_reproduced(ranks, tmp_path, fault, found, reproduced, run_on):
    results = ranks.run(with_wrong_gather, tmp_path, fault)
    assert all(message.startswith(found) for message, _ in results)
    assert [again for _, again in results] == reproduced


def unevenly(subject, folder, plans):
    """Each rank's plan is its rate, and the calls that it watches."""
    (every, watched), group, watching = plans[dist.get_rank()], dist.new_group(), None
    for call in range(8):
        if watched and call == watched.start:
            watching = conformance.watch(every, folder=folder)
        mindspeed_npu.sync_params([torch.randn(64).to(subject.device)], [], dense_group=group, expert_group=None)
        dist.barrier()
        if watched and call == watched[-1]:
            watching.stop()
    count = watching and watching.counts["sync_params"]
    return count and (count.checks, count.mismatches, count.passed_over[UNANSWERED])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("plans", "expected"),
    [
        ([(1, range(8)), (1, None)], [(0, 0, 8), None]),
        ([(2, range(8)), (2, range(3, 8))], [(2, 0, 2), (2, 0, 0)]),
        ([(2, range(8)), (3, range(8))], [(2, 0, 2), (2, 0, 1)]),
    ],
    ids=["one rank watches", "one begins late", "at different rates"],
)
def test_ranks_that_watch_differently_neither_hang_nor_raise_an_alarm(ranks, tmp_path, plans, expected):
    assert ranks.run(unevenly, tmp_path, plans) == expected


def with_torch_ddp(subject, folder):
    gc.collect()
    model = DistributedDataParallel(torch.nn.Linear(8, 8).to(subject.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with conformance.watch(every=1, folder=folder) as watching:
        for step in range(1, 4):
            with model.no_sync() if step == 2 else nullcontext():
                model(torch.randn(4, 8).add(dist.get_rank()).to(subject.device)).square().sum().backward()
            optimizer.step()
            dist.barrier()
    (case,) = map(Case.read, watching.files)
    return watching.counts["dense replicas"].checks, case.origin["step"], case.origin["module"]


@also_emulated
@pytest.mark.ranks(2)
def test_torchs_own_data_parallel_replicas_are_compared(ranks, tmp_path, run_on):
    assert ranks.run(with_torch_ddp, tmp_path) == [(3, 3, "weight and 1 more")] * 2


def with_two_torch_models(subject, folder):
    models = [DistributedDataParallel(torch.nn.Linear(3, 3).to(subject.device)) for _ in range(2)]
    with conformance.watch(every=1, folder=folder) as watching:
        torch.optim.SGD(models[0].parameters()).step()
    return watching.counts["dense replicas"]


@pytest.mark.ranks(2)
def test_models_that_ranks_could_confuse_are_passed_over(ranks, tmp_path):
    for count in ranks.run(with_two_torch_models, tmp_path):
        assert (count.checks, count.passed_over.total()) == (0, 2)
        assert set(count.passed_over) == {ALIKE}
