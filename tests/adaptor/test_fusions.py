"""What the flags of attention and the small fusions refuse or announce when a layer is built, on any device."""

import logging
import os
from unittest import mock

import pytest
import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.spec_utils import build_module

from conformance.training import Layout, Model, Run, enable, transformer_config, use_layout
from mindspeed_npu.megatron.attention import fusions

FLASH, SWIGLU, ROTARY = ({name: True} for name in ("use_flash_attn", "use_fused_swiglu", "use_fused_rotary_pos_emb"))


def build_layer(subject, options, spec=gpt_layer_specs.get_gpt_layer_local_spec, **fields):
    enable(subject, **options)
    try:
        use_layout(Layout())
        config = transformer_config(Run(model=Model(config={"use_cpu_initialization": True})))
        vars(config).update(fields)
        return build_module(spec(), config=config)
    finally:
        enable(subject)


def foreign_spec():
    spec = gpt_layer_specs.get_gpt_layer_local_spec()
    spec.submodules.self_attention.submodules.core_attention = type("Foreign", (torch.nn.Identity,), {})
    return spec


def refuse_other_formulas(subject):
    for name, value in {
        "softmax_type": "learnable",
        "qk_clip": True,
        "log_max_attention_logit": True,
    }.items():
        with pytest.raises(ValueError, match=f"--use-flash-attn.*{name}"):
            build_layer(subject, FLASH, **{name: value})
    with pytest.raises(ValueError, match="--window-size"):
        build_layer(subject, {}, window_size=(-2, 0))
    with pytest.raises(ValueError, match=r"--use-fused-rotary-pos-emb.*--mrope-section"):
        build_layer(subject, ROTARY, mrope_section=[2, 1, 1], rotary_interleaved=True)
    for name in ("sliding_window", "interleave_sliding_window"):
        with pytest.raises(ValueError, match=f"^{name}.*Foreign"):
            build_layer(subject, {name: 4}, foreign_spec)


@pytest.mark.ranks(1)
def test_a_model_that_the_flags_cannot_serve_is_refused(ranks):
    ranks.run(refuse_other_formulas)


def find_nothing_to_do(subject):
    fusions._warn_no_swiglu.cache_clear()
    with mock.patch.object(logging.getLogger("mindspeed_npu"), "warning") as warning:
        for fields in (
            {"gated_linear_unit": False},
            {"activation_func": torch.relu},
            {"glu_linear_offset": 1.0},
            {"activation_func_clamp_value": 7.0},
        ):
            assert not build_layer(subject, SWIGLU, **fields).mlp.fuses_swiglu
        build_layer(subject, FLASH, foreign_spec)
    swiglu, foreign = (call.args[0] % call.args[1:] for call in warning.mock_calls)
    assert "--use-fused-swiglu" in swiglu
    assert "Foreign" in foreign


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
