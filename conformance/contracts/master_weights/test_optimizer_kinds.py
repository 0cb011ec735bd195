"""Each of Megatron's optimizer classes, under each of our flags, reloads and loads as stock's does."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.master_weights.bench import (
    COMPRESS,
    REUSE,
    SWAP,
    Bench,
    Param,
    Setup,
    assert_refused,
    assert_same_state,
)
from conformance.training import Job, Model, Run
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.optimizer import adapt_optimizer
from mindspeed_npu.megatron.versions import fsdp_flag

FEATURES = ("master-weights", "compression")
SETUP = Setup(((Param(300), Param(77)),), {**REUSE, **COMPRESS})
each_kind = pytest.mark.parametrize(
    "setup",
    [
        pytest.param(replace(SETUP, options=options, distributed=distributed), id=f"{name}-{kind}")
        for name, options in (("reuse", REUSE), ("compress", COMPRESS), ("swap", SWAP), ("swap+reuse", SWAP | REUSE))
        for kind, distributed in (("distributed", True), ("replicated", False))
    ],
)


def reload_changed_weights(subject, setup):
    benches = Bench(subject, setup).train(0), Bench(subject, setup.stock()).train(0)
    for bench in benches:
        for param in bench.params:
            param.data.mul_(2)
        bench.optimizer.reload_model_params()
    assert_same_state("after reloading", *(bench.train(1).snapshot() for bench in benches))


@contract(FEATURES, ranks=1)
@each_kind
def test_masters_are_reloaded_from_the_weights(ranks, setup):
    ranks.run(reload_changed_weights, setup)


def resume_replicated(subject, setup):
    source = Bench(subject, setup.stock()).train(0)
    saved = source.optimizer.state_dict()
    old_names = {"optimizer_state_dict": saved["optimizer"], "fp32_from_fp16": saved["fp32_from_fp16_params"]}
    old_names["grad_scaler"] = saved["grad_scaler"]
    benches = [Bench(subject, replace(setup, seed=1)) for _ in range(2)]
    for bench, state in zip(benches, (saved, old_names), strict=True):
        bench.models[0].load_state_dict(source.models[0].state_dict())
        bench.optimizer.load_state_dict(state)
    # The source moves on first, so a tensor that was not copied would carry its step along.
    expected = source.train(1).snapshot()
    for bench in benches:
        assert_same_state("a step after resuming", bench.train(1).snapshot(), expected)
    damaged = copy.deepcopy(saved)
    damaged["optimizer"]["param_groups"][0]["params"].pop()
    assert_refused(bench, "groups of", bench.optimizer.load_state_dict, damaged)
    for name in damaged["optimizer"]["state"][0].keys() - {"step"}:
        damaged = copy.deepcopy(saved)
        damaged["optimizer"]["state"][0][name] = torch.zeros(1)
        assert_refused(bench, f"{name} of parameter 0", bench.optimizer.load_state_dict, damaged)


@contract(FEATURES, ranks=1)
@pytest.mark.parametrize(
    ("optimizer", "options"), [("adam", COMPRESS), ("adam", REUSE), ("adam", SWAP), ("sgd", REUSE)], ids=str
)
def test_a_replicated_optimizer_resumes_from_a_copy_under_old_and_new_names(ranks, optimizer, options):
    ranks.run(resume_replicated, replace(SETUP, options=options, optimizer=optimizer, distributed=False))


def resume_fp32(subject, options):
    run = Run(model=Model(layers=1, dtype=torch.float32), distributed=False, microbatches=1)
    source = Job(subject, run)
    source.train(0)
    job = Job(subject, replace(run, options=options))
    job.models[0].load_state_dict(source.models[0].state_dict())
    job.optimizer.load_state_dict(source.optimizer.state_dict())
    for each in (source, job):
        each.train(1)
    for name in ("param", "exp_avg", "exp_avg_sq"):
        assert_identical(name, job.optimizer_state(name), source.optimizer_state(name))


@contract(FEATURES, ranks=1)
@pytest.mark.parametrize("options", [COMPRESS, SWAP], ids=["compress", "swap"])
def test_the_fp32_optimizer_resumes(ranks, options):
    ranks.run(resume_fp32, options)


def load_what_is_no_state(subject):
    for options in (REUSE, {}):
        bench = Bench(subject, replace(SETUP, options=options))
        assert_refused(bench, "must be a dict", bench.members[0].load_parameter_state_from_dp_zero, [])


@contract(FEATURES, ranks=2)
def test_a_gathered_state_that_is_no_dict_is_refused_on_every_rank(ranks):
    ranks.run(load_what_is_no_state)


def optimizer_with(config=(), ddp_config=(), **adam):
    return SimpleNamespace(
        is_stub_optimizer=False,
        config=SimpleNamespace(bf16=True, optimizer="adam", **dict(config)),
        ddp_config=SimpleNamespace(**dict(ddp_config)),
        optimizer=torch.optim.AdamW([torch.ones(1)], **adam),
    )


@contract(FEATURES, devices=["cpu"])
@pytest.mark.parametrize("flag", ["fused_adamw", "reuse_fp32_param", "compress_optimizer", "swap_optimizer"])
def test_settings_that_keep_the_state_elsewhere_are_refused_by_both_names(flag):
    for holder, setting in (
        ("config", "optimizer_cpu_offload"),
        ("config", "use_precision_aware_optimizer"),
        ("config", "reuse_grad_buf_for_mxfp8_param_ag"),
        ("ddp_config", fsdp_flag()),
        ("ddp_config", "fp8_param_gather"),
        ("ddp_config", "fp4_param_gather"),
    ):
        with pytest.raises(ValueError, match=f"^{flag} .* {setting} "):
            adapt_optimizer(optimizer_with(**{holder: {setting: True}}), Options(**{flag: True}))


@contract(FEATURES, devices=["cpu"])
@pytest.mark.parametrize("flag", ["fused_adamw", "compress_optimizer", "swap_optimizer"])
def test_variants_of_adam_that_are_not_stepped_in_pieces_are_refused(flag):
    for variant in ("amsgrad", "maximize", "capturable", "fused"):
        with pytest.raises(ValueError, match=f"^{flag} .* optimizer "):
            adapt_optimizer(optimizer_with(**{variant: True}), Options(**{flag: True}))
