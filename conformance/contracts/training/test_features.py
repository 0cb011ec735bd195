"""A dense and an MoE GPT train as stock Megatron does, with each feature alone and all together, on every axis."""

from dataclasses import replace

import pytest
import torch

from conformance.compare import assert_saving
from conformance.contract import contract
from conformance.contracts.training.features import ALL, OPTIONS, train_against_stock
from conformance.meters import Collectives, NewStorages, collect_garbage
from conformance.training import Job, Layout, Model, Run, enable
from mindspeed_npu.megatron.compression import activation_stats

DENSE = Model(norm="LayerNorm", bias=True, dropout=0.1)
MOE = Model(experts=4)
RUNS = {
    "dense-dp": Run(Layout(), DENSE, overlap=True, bucket_size=3000),
    "dense-tp-sp": Run(Layout(tp=2), DENSE),
    "dense-pp": Run(Layout(pp=2), DENSE),
    "moe-dp": Run(Layout(), replace(MOE, dispatcher="allgather")),
    "moe-tp-sp": Run(Layout(tp=2), MOE),
    "moe-pp": Run(Layout(pp=2), MOE),
    "moe-ep": Run(Layout(ep=2), MOE),
}
MOE_RUNS = [name for name in RUNS if name.startswith("moe")]


def runs(names, quick=(), default=()):
    """The rest are left to --deep, since `test_composition` has each flag on each axis too."""
    depths = dict.fromkeys(names, "deep") | dict.fromkeys(default, "default") | dict.fromkeys(quick, "quick")
    return pytest.mark.parametrize(
        "run", [pytest.param(RUNS[n], id=n, marks=pytest.mark.depth(depths[n])) for n in names]
    )


@runs(RUNS, quick=["moe-pp"])
@contract("compression", ranks=2)
def test_compression(ranks, run):
    ranks.run(train_against_stock, replace(run, options=OPTIONS["compression"]))


@runs(RUNS, quick=["dense-dp"], default=["moe-tp-sp"])
@contract("master-weights", ranks=2)
def test_master_weights(ranks, run):
    ranks.run(train_against_stock, replace(run, options=OPTIONS["master-weights"]))


@runs(MOE_RUNS, quick=["moe-ep"])
@contract("experts", ranks=2)
def test_experts(ranks, run):
    ranks.run(train_against_stock, replace(run, options=OPTIONS["experts"]))


@runs(RUNS, quick=["dense-pp"])
@contract("norm-linear", ranks=2)
def test_norm_linear(ranks, run):
    ranks.run(train_against_stock, replace(run, options=OPTIONS["norm-linear"]))


@runs(["dense-dp", "moe-tp-sp", "moe-pp", "moe-ep"])
@contract("param-sync", ranks=2)
def test_param_sync(ranks, run):
    ranks.run(train_against_stock, replace(run, options=OPTIONS["param-sync"]))


@runs(RUNS, quick=["moe-tp-sp"], default=["dense-dp", "moe-pp", "moe-ep"])
@contract(tuple(OPTIONS), ranks=2)
def test_all_together(ranks, run):
    ranks.run(train_against_stock, replace(run, options=ALL))


@contract(tuple(OPTIONS), ranks=1)
def test_all_together_on_one_rank(ranks):
    ranks.run(train_against_stock, Run(model=MOE, options=ALL))


@contract(tuple(OPTIONS), ranks=8, depth="deep")
def test_all_together_on_three_axes_at_once(ranks):
    ranks.run(train_against_stock, Run(Layout(tp=2, pp=2, ep=2), MOE, ALL))


def footprint(subject, run):
    """The bytes that a rank holds when backward begins, and those that it gathers in a step."""
    enable(subject)
    collect_garbage()
    memory, allocated = NewStorages(), torch.cuda.memory_allocated()
    job = Job(subject, run)
    job.forward_backward(0)
    with Collectives() as traffic:
        job.step()
    del job.parameter_map
    with memory:
        losses = job.forward(job.chunks[0], job.tokens(1)[0])
    assert losses.requires_grad
    # Asking also waits for the encoder, which runs on the side.
    stats = activation_stats(job.chunks[0])
    assert (stats.stored_bytes < stats.raw_bytes) == ("compress_activation" in run.options)
    # On a card, its allocator knows best: swapped memory is labelled with the card but lies on the host.
    held = memory.live_bytes() if losses.is_cpu else torch.cuda.memory_allocated() - allocated
    return held, traffic.gathered_bytes


@contract(tuple(OPTIONS), ranks=2, depth="default")
def test_each_feature_saves_and_all_together_save_most(subject, ranks):
    run = Run(Layout(ep=2), replace(MOE, layers=1, hidden=64, ffn=128, sequence=32), microbatches=1)
    stock, together = (ranks.run(footprint, replace(run, options=options))[0] for options in ({}, ALL))
    for feature in ("compression", "master-weights", "experts", "norm-linear"):
        held, _ = ranks.run(footprint, replace(run, options=OPTIONS[feature]))[0]
        assert_saving(subject, feature, "a small GPT's memory", baseline=stock[0], measured=held)
        assert together[0] < held, f"all features hold {together[0]} bytes, and {feature} alone {held}"
    assert_saving(subject, "param-sync", "gathered bytes", baseline=stock[1], measured=together[1])
