"""The flags of the router and of the layers' places, on a namespace such as `job` has."""

import copy
from types import SimpleNamespace

import pytest

from mindspeed_npu.megatron.command_line import options_on_command_line
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.pipeline import PipelineFlags
from mindspeed_npu.megatron.flags.router import RouterFlags, unread

TYPE = "moe_router_load_balancing_type"
GROUPS = {"moe_router_num_groups": 4, "moe_router_group_topk": 1}
STAGES = {"pipeline_model_parallel_size": 2}
UNSET = """moe_ffn_hidden_size moe_shared_expert_intermediate_size moe_router_group_topk moe_router_topk_scaling_factor
    moe_router_enable_expert_bias moe_router_score_function moe_aux_loss_coeff"""


def configured(line, **settings):
    options = Options.from_names(options_on_command_line(line.split()))
    sizes = {"num_layers": 4, "num_moe_experts": 8, "hidden_size": 16, "ffn_hidden_size": 64}
    config = SimpleNamespace(**dict.fromkeys(UNSET.split()) | sizes | {"pipeline_model_parallel_size": 1} | settings)
    for group in (RouterFlags, PipelineFlags):
        group.configure(options, config)
        once = copy.deepcopy(config)
        group.configure(options, config)
        assert config == once
    return options, config


def problems(line, **settings):
    options, config = configured(line, **settings)
    return [problem for group in (RouterFlags, PipelineFlags) for problem in group.model_problems(options, config)]


def test_spellings_become_megatrons_settings():
    line = """--moe-intermediate-size 24 --n-shared-experts 2 --n-group 4 --topk-group 2 --routed-scaling-factor 2.5
        --router-gating-in-fp32 --first-k-dense-replace 1"""
    expected = {
        "moe_ffn_hidden_size": 24,
        "moe_shared_expert_intermediate_size": 48,
        "moe_router_num_groups": 4,
        "moe_router_group_topk": 2,
        "moe_router_topk_scaling_factor": 2.5,
        "moe_router_dtype": "fp32",
        "moe_layer_freq": [0, 1, 1, 1],
    }
    config = configured(line)[1]
    assert {name: getattr(config, name) for name in expected} == expected
    assert not problems(line)
    assert configured(line, num_moe_experts=None)[1].moe_ffn_hidden_size is None


@pytest.mark.parametrize(("first_k", "frequency"), [(-1, -1), (0, 1), (0, 2), (-1, 0)])
def test_a_model_without_dense_layers_gets_no_list(first_k, frequency):
    assert configured(f"--first-k-dense-replace {first_k}", moe_layer_freq=frequency)[1].moe_layer_freq == 1


def test_virtual_stages_at_pp_2_overlap_their_sends():
    config = configured("", **STAGES, num_layers_per_virtual_pipeline_stage=1, overlap_p2p_comm=False)[1]
    assert config.overlap_p2p_comm


@pytest.mark.parametrize(
    ("line", "settings", "cause"),
    [
        ("--first-k-dense-replace 4", {}, "leaves none of the 4 layers"),
        ("--n-shared-experts 1", {"moe_shared_expert_intermediate_size": 8}, "give only one"),
        ("--shared-expert-gate --shared-expert-gate-output-dimension 3", {}, "1 or the hidden size"),
        ("--seq-aux", {TYPE: ["aux_loss", "none"]}, "only one type"),
        ("--seq-aux", {"moe_router_score_function": "sqrtsoftplus"}, "softmax or sigmoid"),
        ("", {TYPE: ["softmax_topk"], "moe_expert_capacity_factor": 1.0}, "--moe-expert-capacity-factor"),
        ("", {TYPE: "group_limited_greedy"}, "--moe-router-group-topk"),
        ("", {**GROUPS, "moe_router_topk": 3}, "leaves 2 experts"),
        ("--topk-softmax-in-fp32", {**GROUPS, "moe_router_topk": 1}, "2 best experts"),
        ("--fix-router", {"moe_pad_expert_input_to_capacity": True}, "--moe-pad-expert-input"),
        ("--noop-layers 4", {}, "counts from 0"),
        ("--noop-layers 0,1,2,3", {}, "every layer"),
        ("--num-layer-list 1,3", {}, "has 2 stages"),
        ("--num-layer-list 1,2", STAGES, "places 3 layers"),
        ("--num-layer-list 1,3", {**STAGES, "virtual_pipeline_model_parallel_size": 2}, "virtual chunks"),
        ("--num-layer-list 4,0", {**STAGES, "mtp_num_layers": 1}, "--mtp-num-layers"),
        ("--num-layer-list 1,3", {**STAGES, "num_layers_in_first_pipeline_stage": 1}, "--decoder-first-pipeline"),
        (
            "--num-layer-list 1,3",
            {**STAGES, "recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2},
            "does not divide",
        ),
    ],
)
def test_what_cannot_work_is_named(line, settings, cause):
    (problem,) = problems(line, **settings)
    assert cause in problem


def test_flags_that_a_router_passes_over_are_listed():
    line, scaled = "--norm-topk-prob --seq-aux", {"moe_router_topk_scaling_factor": 2.5}
    biased = {"moe_router_enable_expert_bias": True}
    assert unread(*configured(line, **{TYPE: "none"}, **scaled, **biased, moe_router_score_function="sigmoid")) == [
        "--norm-topk-prob"
    ]
    assert unread(*configured(line, **scaled, **biased)) == [
        "--seq-aux",
        "--moe-router-enable-expert-bias",
        "--moe-router-topk-scaling-factor",
    ]


def test_lists_are_read_as_typed():
    assert Options(noop_layers=" 3, 1,3").noops() == {1, 3}
    assert Options(pipeline_num_transformer_layers="[[0, 1], [1,2]*2]").stages() == ((0, 1), (1, 2), (1, 2))


@pytest.mark.parametrize("name", ["noop_layers", "num_layer_list", "pipeline_num_transformer_layers"])
@pytest.mark.parametrize(
    "text", ["1 2", "1,,2", "-1", "1-3", "[[1],2]", "[" * 99, "1," * 9999 + "1"], ids=lambda t: t[:8]
)
def test_other_text_is_refused(name, text):
    with pytest.raises(ValueError, match=name):
        Options(**{name: text})
