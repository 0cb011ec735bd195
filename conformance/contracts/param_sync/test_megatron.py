"""`--split-param-sync`: each chained optimizer gathers its own buckets, once a step, and nothing else changes."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from megatron.core.optimizer import ChainedOptimizer, OptimizerConfig

from conformance import tolerances
from conformance.compare import assert_identical, assert_saving
from conformance.contract import contract
from conformance.meters import Collectives
from conformance.training import Job, Layout, Model, Run, compare_with_stock, enable

SPLIT = {"split_param_sync": True}
MOE = Run(Layout(ep=2), Model(layers=1, experts=4), SPLIT, microbatches=1)
# Experts in the first chunk only: a later, dense chunk must not hide them.
CHUNKED = Run(
    Layout(pp=2, virtual_stages=2, ep=2), Model(layers=4, experts=4, config={"moe_layer_freq": [1, 1, 0, 0]}), SPLIT
)


def buckets_of(job):
    """The address of each bucket, with its group and number."""
    return {
        bucket.param_data.data_ptr(): (name, index, number)
        for name, attribute in (("dense", "buffers"), ("moe", "expert_parallel_buffers"))
        for index, buffer in enumerate(buffer for chunk in job.chunks for buffer in getattr(chunk, attribute))
        for number, bucket in enumerate(buffer.buckets)
    }


@contextmanager
def gathers(job):
    """Yields a list that ends up holding the buckets gathered inside the block, in order."""
    gathered, buckets = [], buckets_of(job)
    gather = torch.distributed.all_gather_into_tensor

    def recording(output, *args, **kwargs):
        gathered.append(buckets[output.data_ptr()])
        return gather(output, *args, **kwargs)

    with mock.patch("megatron.core.distributed.param_and_grad_buffer.dist_all_gather_func", recording):
        yield gathered


def groups_in(gathered):
    return [name for name, *_ in gathered]


def runs(world):
    layouts = [Layout(ep=2), Layout(), Layout(tp=2, expert_tp=1, ep=2), Layout(pp=2, virtual_stages=2)]
    if world > 2:
        layouts = [Layout(ep=2), Layout(ep=4), Layout(tp=2, ep=2), Layout(cp=2, ep=2), CHUNKED.layout]

    def model(layout):
        layers = layout.pp * layout.virtual_stages
        frozen = st.sampled_from(((), ("linear_qkv",), ("experts.linear_fc1",)))
        return st.builds(Model, layers=st.just(layers), experts=st.just(4), frozen=frozen)

    return st.sampled_from(layouts).flatmap(
        lambda layout: st.builds(
            Run,
            st.just(layout),
            model(layout),
            st.just(SPLIT),
            overlap=st.booleans(),
            bucket_size=st.sampled_from((None, 2000)),
            microbatches=st.just(layout.pp),
        )
    )


def gather_each_bucket_once(subject, run):
    job = Job(subject, run)
    job.forward_backward(0)
    for batch in (1, 2):
        with gathers(job) as gathered:
            job.step()
            job.forward_backward(batch)
        assert Counter(gathered) == Counter(buckets_of(job).values()), f"gathered after step {batch}: {gathered}"
        assert_identical("weights", job.weights(), job.optimizer_state().bfloat16().float())


def gather_once_and_equal_stock(subject, run):
    gather_each_bucket_once(subject, run)
    compare_with_stock(subject, run, steps=1 + run.overlap, baseline={})


@contract("param-sync", ranks=(2, 4), cases=runs, examples=2)
def test_each_bucket_is_gathered_once_and_training_is_unchanged(ranks, case):
    ranks.run(gather_once_and_equal_stock, case)


@contract("param-sync", ranks=8, depth="deep", cases=runs, examples=1)
def test_the_same_on_eight_ranks(ranks, case):
    ranks.run(gather_once_and_equal_stock, case)


@contract("param-sync", ranks=4, depth="default")
def test_experts_in_only_the_first_of_two_chunks(ranks):
    ranks.run(gather_once_and_equal_stock, CHUNKED)


@contract("param-sync", ranks=4, depth="default")
def test_a_stage_without_experts(ranks):
    model = Model(experts=2, config={"moe_layer_freq": [0, 1]})
    ranks.run(gather_each_bucket_once, Run(Layout(pp=2, ep=2), model, SPLIT, microbatches=1))


@contract("param-sync", ranks=8, depth="default")
def test_a_gather_that_overlaps_the_step_follows_its_own_update(ranks):
    """Stock sends the first chunk's experts before their update, and then trains on stale ones."""
    run = replace(CHUNKED, overlap=True, optimizer_config={"overlap_param_gather_with_optimizer_step": True})
    ranks.run(gather_each_bucket_once, run)


def bytes_gathered_by_a_step(subject):
    measured, weights = [], []
    for options in ({}, SPLIT):
        job = Job(subject, replace(MOE, options=options))
        job.forward_backward(0)
        with Collectives() as meter:
            job.step()
        measured.append(meter.gathered_bytes)
        weights.append(job.weights())
    assert_identical("weights", *weights)
    return measured


@contract("param-sync", ranks=4)
def test_half_of_stocks_bytes_at_dp2_ep2(subject, ranks):
    for stock, split in ranks.run(bytes_gathered_by_a_step):
        share = tolerances.SPLIT_SYNC_SHARE
        assert_saving(subject, "param-sync", "gathered bytes", baseline=stock, measured=split, at_most=share)


def select_groups(subject):
    job = Job(subject, MOE)
    (chunk,) = job.chunks
    for selector, expected in ((None, ["dense", "moe"]), ("dense", ["dense"]), ("moe", ["moe"])):
        with gathers(job) as gathered:
            chunk.start_param_sync(dense_or_moe_group=selector)
        assert groups_in(gathered) == expected
    with gathers(job) as gathered, pytest.raises(ValueError, match=r"dense_or_moe_group.*'expert'"):
        chunk.start_param_sync(dense_or_moe_group="expert")
    assert not gathered


@contract("param-sync", ranks=2)
def test_the_selector_picks_a_group_and_refuses_an_unknown_one(ranks):
    ranks.run(select_groups)


def force(subject):
    job = Job(subject, replace(MOE, overlap=True))
    (chunk,) = job.chunks
    chunk.overlap_param_gather_with_optimizer_step = True
    for keywords, expected, pending in (
        ({}, [], [False, False]),
        ({"force_dispatch": True, "dense_or_moe_group": "moe"}, ["moe"], [False, True]),
        ({"force_sync": True, "dense_or_moe_group": "dense"}, ["dense"], [False, True]),
        ({"force_sync": True}, ["dense"], [False, False]),
    ):
        with gathers(job) as gathered:
            chunk.start_param_sync(**keywords)
        assert groups_in(gathered) == expected, keywords
        groups = chunk.bucket_groups + chunk.expert_parallel_bucket_groups
        assert [group.param_gather_handle is not None for group in groups] == pending, keywords


@contract("param-sync", ranks=2)
def test_force_dispatch_starts_a_gather_and_force_sync_ends_it(ranks):
    ranks.run(force)


def fail_inside_each_step(subject):
    job = Job(subject, MOE)
    assert [optimizer.is_moe_param for optimizer in job.optimizer.chained_optimizers] == ["dense", "moe"]
    for optimizer in job.optimizer.chained_optimizers:
        job.forward_backward(0)
        with mock.patch.object(optimizer.optimizer, "step", side_effect=MemoryError), pytest.raises(MemoryError):
            job.step()
        with gathers(job) as gathered:
            job.chunks[0].start_param_sync(force_sync=True)
        assert groups_in(gathered) == ["dense", "moe"]


@contract("param-sync", ranks=2)
def test_after_an_exception_in_the_step_a_sync_reaches_both_groups(ranks):
    ranks.run(fail_inside_each_step)


class ShardOptimizer:
    """As much of an optimizer over FSDP shards as a chain uses. FSDP itself needs CUDA."""

    def __init__(self, chunks, *originals_are_dense):
        self.config, self.model_chunks = OptimizerConfig(), chunks
        # A shard's own mark is a decoy.
        self.shards = [
            SimpleNamespace(allreduce=not dense, orig_param=SimpleNamespace(allreduce=dense))
            for dense in originals_are_dense
        ]

    def get_parameters(self):
        return self.shards

    def step_with_ready_grads(self):
        for chunk in self.model_chunks:
            chunk.start_param_sync()
        return True


def step_over_shards(subject):
    job, without_selector = Job(subject, MOE), mock.Mock(["start_param_sync"])
    chunks = [*job.chunks, without_selector]
    enable(subject, **SPLIT)
    for optimizers, expected in (
        ([ShardOptimizer(chunks, True), ShardOptimizer(chunks, False, False)], ["dense", "moe"]),
        ([ShardOptimizer(chunks, False), ShardOptimizer(chunks, True)], ["moe", "dense"]),
        ([ShardOptimizer(chunks, True, False)], ["dense", "moe"]),
    ):
        without_selector.reset_mock()
        with gathers(job) as gathered:
            ChainedOptimizer(chained_optimizers=optimizers).step_with_ready_grads()
        assert groups_in(gathered) == expected
        assert without_selector.start_param_sync.mock_calls == [mock.call()] * len(optimizers)
    enable(subject)


@contract("param-sync", ranks=2)
def test_fsdp_shards_are_judged_by_their_original_parameters(ranks):
    ranks.run(step_over_shards)
