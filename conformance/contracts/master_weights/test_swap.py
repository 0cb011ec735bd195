"""Swapping the optimizer's state to the host changes no bit, whatever else is on and whatever a run does."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from megatron.core.transformer import TransformerConfig

from conformance.contract import contract
from conformance.contracts.master_weights import checkpoints
from conformance.contracts.master_weights.bench import (
    COMPRESS,
    NO_GLOO,
    REUSE,
    SWAP,
    Bench,
    Param,
    Setup,
    assert_same_state,
)
from conformance.contracts.master_weights.checkpoints import FILES, SHARDED
from conformance.contracts.master_weights.test_checkpoints import CHUNKS, cross, reshard
from conformance.contracts.master_weights.test_megatron_steps import MIXED, setups
from conformance.contracts.master_weights.test_optimizer_kinds import reload_changed_weights
from conformance.training import Job, Layout, Model, Run, compare_with_stock, versions

FUSED = {"fused_adamw": True}
COMPANIONS = ({}, REUSE, FUSED, COMPRESS, REUSE | COMPRESS, FUSED | COMPRESS)
# On each of two ranks, more pieces than the device holds at once, and a last one that is short.
LARGE = ((Param(70), Param(2**19 + 77), Param(40, "fp32"), Param(300, "expert")),)
IN_DEFAULT_RUN, IN_DEEP_RUN = pytest.mark.depth("default"), pytest.mark.depth("deep")


def train_beside_unswapped(subject, setup):
    benches = Bench(subject, replace(setup, options=setup.options | SWAP)), Bench(subject, setup)
    for batch in (0, 2):
        assert_same_state(f"batch {batch}", *(bench.train(batch).snapshot() for bench in benches))
        for bench in benches:
            bench.overflow(batch + 1)


@contract(
    "master-weights",
    ranks=(2, 1),
    examples=3,
    cases=st.builds(replace, setups, options=st.sampled_from(COMPANIONS)),
    always=[Setup(LARGE), Setup(MIXED, REUSE, distributed=False)],
)
def test_training_and_skipped_steps_are_as_without_it(ranks, case):
    ranks.run(train_beside_unswapped, case)


@contract(("master-weights", "compression"), ranks=2, depth="default")
@pytest.mark.parametrize("options", [REUSE | COMPRESS, FUSED], ids="+".join)
def test_it_composes_over_many_pieces(ranks, options):
    ranks.run(train_beside_unswapped, Setup(LARGE, options, bucket_size=2**19, overlap_gather=True))


@contract("master-weights", ranks=2, depth="default")
@pytest.mark.parametrize(
    "run",
    [
        Run(Layout(ep=2), Model(layers=1, experts=2), SWAP, microbatches=1),
        Run(model=Model(layers=1, dtype=torch.float16), options=SWAP, optimizer_config={"loss_scale": 1.0}),
    ],
    ids=["experts", "fp16"],
)
def test_a_gpt_trains_as_in_stock(ranks, run):
    ranks.run(compare_with_stock, run)


@contract("master-weights", ranks=2)
@pytest.mark.parametrize(
    ("setup", "form"),
    [
        pytest.param(Setup(CHUNKS, SWAP, bucket_size=1000, overlap_gather=True), FILES, id="gathered"),
        pytest.param(Setup(CHUNKS, SWAP | REUSE | NO_GLOO), FILES, id="reuse", marks=IN_DEFAULT_RUN),
        pytest.param(Setup(CHUNKS, SWAP | COMPRESS, distributed=False), FILES, id="replicated", marks=IN_DEFAULT_RUN),
        pytest.param(Setup(CHUNKS, SWAP), SHARDED[0], id=SHARDED[0], marks=IN_DEFAULT_RUN),
        pytest.param(Setup(CHUNKS, SWAP | REUSE | COMPRESS), SHARDED[1], id=SHARDED[1], marks=IN_DEFAULT_RUN),
        pytest.param(Setup(CHUNKS, SWAP), SHARDED[2], id=SHARDED[2], marks=IN_DEEP_RUN),
        pytest.param(Setup(CHUNKS[1:], SWAP, distributed=False), SHARDED[1], id="sharded_replicas", marks=IN_DEEP_RUN),
    ],
)
def test_checkpoints_cross_with_stock_both_ways(ranks, setup, form, tmp_path):
    ranks.run(cross, setup, form, tmp_path)


def load_many_pieces(subject, setup, folder):
    reload_changed_weights(subject, setup)
    source, bench = Bench(subject, setup.stock()).train(0), Bench(subject, replace(setup, seed=1))
    checkpoints.save(source, folder)
    checkpoints.load(bench, folder)
    assert_same_state("as loaded", bench.snapshot(), source.snapshot())


@contract("master-weights", ranks=1, depth="default")
@pytest.mark.parametrize("options", [SWAP, SWAP | REUSE], ids="+".join)
def test_reloading_and_loading_reach_every_piece(ranks, options, tmp_path):
    ranks.run(load_many_pieces, Setup(((Param(2**17 + 77),),), options), tmp_path)


@contract("master-weights", ranks=2, depth="deep")
def test_a_checkpoint_loads_at_another_layout(ranks, tmp_path):
    ranks.run(reshard, Run(options=SWAP), Layout(tp=2), tmp_path)


def fail_in_the_second_piece(subject, setup):
    bench, twin = (Bench(subject, each).train(0) for each in (setup, setup.stock()))
    expected, updated = twin.snapshot(), twin.train(1).snapshot()
    bench.backward(1)
    inner = bench.members[0].optimizer
    failure = mock.patch.object(inner, "step", wraps=inner.step, side_effect=[mock.DEFAULT, MemoryError])
    with failure, pytest.raises(MemoryError):
        bench.optimizer.step()
    for name, values in expected.items():
        if values.dim():
            values[: 2**16] = updated[name][: 2**16]
    assert_same_state("after the failure", bench.snapshot(), expected)


@contract("master-weights", ranks=1, depth="default")
def test_an_exception_leaves_each_piece_updated_or_as_it_was(ranks):
    ranks.run(fail_in_the_second_piece, Setup(((Param(2**18),),), SWAP | COMPRESS))


def clip_queries_and_keys(subject):
    with pytest.raises(ValueError, match=r"swap_optimizer .* qk_clip"):
        Job(subject, Run(model=Model(layers=1, config={"qk_clip": True}), options=SWAP))


@contract("master-weights", ranks=1, depth="default")
def test_clipping_that_would_miss_the_masters_is_refused(ranks):
    versions.require(hasattr(TransformerConfig, "qk_clip"), "qk_clip")
    ranks.run(clip_queries_and_keys)
