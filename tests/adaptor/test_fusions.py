"""The flags of attention and the small fusions, in whole models. Like a contract, each test runs on any device."""

import logging
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.spec_utils import build_module

from conformance.compare import assert_identical
from conformance.training import Job, Layout, Model, Run, compare_with_stock, enable, transformer_config, use_layout
from mindspeed_npu.backends import kernel_usage
from mindspeed_npu.megatron.attention import flash as attention
from mindspeed_npu.megatron.attention import fusions

FLASH, SWIGLU, ROTARY = ({name: True} for name in ("use_flash_attn", "use_fused_swiglu", "use_fused_rotary_pos_emb"))
KERNELS = {
    "use_flash_attn": {"attention.attend"},
    "use_fused_swiglu": {"experts.activate", "experts.activate_backward"},
    "use_fused_rotary_pos_emb": {"attention.rotate"},
}
GROUPED = Model(config={"num_query_groups": 2})
RUNS = {
    "flash-tp": Run(Layout(tp=2, sequence_parallel=False), GROUPED, FLASH),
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


@pytest.mark.ranks(2)
@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_each_trains_as_stock_does_and_really_runs(subject, ranks, run):
    (option,) = run.options
    for used in ranks.run(train, run):
        assert {kernel for kernel, _ in used} == KERNELS[option]
        assert subject.device.type != "npu" or {backend for _, backend in used} == {"ascend"}


def gradients(subject, run):
    job = Job(subject, run)
    job.forward_backward(0)
    return job.gradients()


def recompute(subject):
    run = Run(Layout(tp=2), replace(GROUPED, dropout=0.2), FLASH | SWIGLU | ROTARY)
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


@pytest.mark.ranks(2)
def test_a_recompute_draws_the_same_dropout_and_changes_no_bit(ranks):
    ranks.run(recompute)


def keep_options(subject):
    _fused, stock = Job(subject, Run(options=FLASH | SWIGLU | ROTARY)), Job(subject, Run())
    enable(subject, **FLASH, **SWIGLU, **ROTARY)
    before = kernel_usage()
    stock.forward_backward(0)
    enable(subject)
    assert not kernel_usage() - before


@pytest.mark.ranks(1)
def test_a_model_built_without_them_stays_stock(ranks):
    ranks.run(keep_options)


def build_layer(subject, options, spec=gpt_layer_specs.get_gpt_layer_local_spec, **fields):
    enable(subject, **options)
    try:
        use_layout(Layout())
        config = transformer_config(Run(model=Model(config={"use_cpu_initialization": True})))
        vars(config).update(fields)
        return build_module(spec(), config=config)
    finally:
        enable(subject)


def refuse_other_formulas(subject):
    for name, value in {
        "context_parallel_size": 2,
        "softmax_type": "learnable",
        "multi_latent_attention": True,
        "qk_clip": True,
        "log_max_attention_logit": True,
        "window_size": (-1, 0),
    }.items():
        with pytest.raises(ValueError, match=f"--use-flash-attn.*{name}"):
            build_layer(subject, FLASH, **{name: value})


@pytest.mark.ranks(1)
def test_flash_attention_refuses_a_model_with_another_formula(ranks):
    ranks.run(refuse_other_formulas)


def find_nothing_to_do(subject):
    fusions._warn_no_swiglu.cache_clear()
    with mock.patch.object(logging.getLogger("mindspeed_npu"), "warning") as warning:
        for fields in ({"gated_linear_unit": False}, {"glu_linear_offset": 1.0}, {"activation_func_clamp_value": 7.0}):
            assert not build_layer(subject, SWIGLU, **fields).mlp.fuses_swiglu
        attention.adapt(torch.nn.Bilinear(1, 1, 1))
    swiglu, foreign = (call.args[0] % call.args[1:] for call in warning.mock_calls)
    assert "--use-fused-swiglu" in swiglu
    assert "Bilinear" in foreign


@pytest.mark.ranks(1)
def test_a_flag_that_finds_nothing_to_do_says_so(ranks):
    ranks.run(find_nothing_to_do)


def ask_for_missing_libraries(subject):
    enable(subject)
    config = transformer_config(Run(model=Model(config={"apply_rope_fusion": True, "masked_softmax_fusion": True})))
    assert (config.apply_rope_fusion, config.masked_softmax_fusion) == (False, False)
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec
    layer = build_layer(subject, {}, lambda: spec(None, False, True, use_te_op_fuser=False), qk_layernorm=True)
    assert type(layer.self_attention.core_attention) is DotProductAttention
    assert isinstance(layer.self_attention.q_layernorm, torch.nn.RMSNorm)
    assert gpt_layer_specs.get_gpt_decoder_block_spec(config, True).layer_norm is gpt_layer_specs.LNImpl
    for call in (lambda: spec(use_te_op_fuser=True), lambda: spec(None, False, False, False, None, True)):
        with pytest.raises(ValueError, match="without TransformerEngine"):
            call()


@pytest.mark.ranks(1)
def test_megatrons_plain_layers_stand_in_for_transformer_engine(ranks):
    ranks.run(ask_for_missing_libraries)


def be_deterministic(subject):
    before = dict(os.environ)
    enable(subject, npu_deterministic=True)
    assert torch.are_deterministic_algorithms_enabled()
    assert subject.device.type != "npu" or os.environ["HCCL_DETERMINISTIC"] == "true"
    enable(subject)
    assert not torch.are_deterministic_algorithms_enabled()
    assert os.environ == before


@pytest.mark.ranks(1)
def test_determinism_holds_while_its_option_is_on(ranks):
    ranks.run(be_deterministic)
