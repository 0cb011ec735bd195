"""The flags of attention and the small fusions, in whole models."""

from dataclasses import replace

import pytest

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.training import Job, Layout, Model, Run, compare_with_stock, enable
from mindspeed_npu.backends import kernel_usage

FLASH, SWIGLU, ROTARY = ({name: True} for name in ("use_flash_attn", "use_fused_swiglu", "use_fused_rotary_pos_emb"))
KERNELS = {
    "use_flash_attn": {"attention.attend"},
    "use_fused_swiglu": {"experts.activate", "experts.activate_backward"},
    "use_fused_rotary_pos_emb": {"attention.rotate"},
}
GROUPED = Model(config={"num_query_groups": 2})
RUNS = {
    "flash-tp": Run(Layout(tp=2, sequence_parallel=False), GROUPED, FLASH),
    "flash-packed-window": Run(Layout(tp=2), replace(GROUPED, packed=True), FLASH | {"sliding_window": 3}),
    "swiglu-biases": Run(Layout(tp=2), Model(bias=True, config={"bias_activation_fusion": True}), SWIGLU),
    # So few tokens that some experts get none.
    "swiglu-experts": Run(
        Layout(ep=2),
        Model(experts=16, sequence=4, layers=1, config={"moe_shared_expert_intermediate_size": 32}),
        SWIGLU,
    ),
    "rotary": Run(model=GROUPED, options=ROTARY),
    "rotary-in-part": Run(
        model=Model(config={"rotary_interleaved": True}, gpt={"rotary_percent": 0.5}), options=ROTARY
    ),
}


def train(subject, run):
    before = kernel_usage()
    compare_with_stock(subject, run, steps=1)
    return {(use.kernel, use.backend) for use in kernel_usage() - before}


@contract("attention", ranks=2, depth="default")
@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_each_trains_as_stock_does_and_really_runs(subject, ranks, run):
    option = next(iter(run.options))
    for used in ranks.run(train, run):
        assert {kernel for kernel, _ in used} == KERNELS[option]
        assert subject.device.type != "npu" or {backend for _, backend in used} == {"ascend"}


def gradients(subject, run):
    job = Job(subject, run)
    job.forward_backward(0)
    return job.gradients()


def recompute(subject):
    run = Run(Layout(tp=2), replace(GROUPED, dropout=0.2, packed=True), FLASH | SWIGLU | ROTARY)
    expected = gradients(subject, run)
    full = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    for config, options in (
        ({"recompute_granularity": "selective"}, {}),
        (full, {}),
        ({}, {"recompute_activation_function": True, "compress_activation": "0", "npu_deterministic": True}),
    ):
        model = replace(run.model, config={**run.model.config, **config})
        actual = gradients(subject, replace(run, model=model, options=run.options | options))
        assert_identical(f"gradients under {config or options}", actual, expected)


@contract("attention", ranks=2, depth="default")
def test_a_recompute_draws_the_same_dropout_and_changes_no_bit(ranks):
    ranks.run(recompute)


def keep_options(subject):
    _fused, stock = Job(subject, Run(options=FLASH | SWIGLU | ROTARY)), Job(subject, Run())
    enable(subject, **FLASH, **SWIGLU, **ROTARY)
    before = kernel_usage()
    stock.forward_backward(0)
    enable(subject)
    assert not kernel_usage() - before


@contract("attention", ranks=1)
def test_a_model_built_without_them_stays_stock(ranks):
    ranks.run(keep_options)


def without_flash(subject):
    run = Run(model=Model(packed=True), options={"interleave_sliding_window": 3})
    assert_identical("gradients", gradients(subject, run), gradients(subject, replace(run, dense_masks=True)))


@contract("attention", ranks=1, depth="default")
def test_without_flash_document_numbers_act_as_their_dense_mask(ranks):
    ranks.run(without_flash)


def windows(subject):
    job = Job(subject, Run(Layout(pp=2), Model(layers=6), {"interleave_sliding_window": 3}))
    return [module.window for chunk in job.models for module in chunk.modules() if hasattr(module, "window")]


@contract("attention", ranks=2)
def test_every_other_layer_of_the_whole_model_has_the_interleaved_window(ranks):
    assert ranks.run(windows) == [[(2, 0), None, (2, 0)], [None, (2, 0), None]]
