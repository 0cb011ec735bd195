"""In fp32 and under each layout, a model has the gradients of its plain formula. Stock's own do not, in places."""

from dataclasses import replace

import pytest
import torch

from conformance.contract import contract
from conformance.contracts.models.plain import DEEPSEEK, LATENT, YARN, follows_the_formula
from conformance.training import Job, Layout, Model, Run

DEFAULT, DEEP = pytest.mark.depth("default"), pytest.mark.depth("deep")
WHOLE, SLICED, SLICED_ONLY = Layout(replicas=2), Layout(tp=2), Layout(tp=2, sequence_parallel=False)
LLAMA3 = {
    "rope_scaling_type": "llama3",
    "original_max_position_embeddings": 256.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 8.0,
}
MTP = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.3}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}
AS_MINDSPEED_LLM = {"mtp_variant": "mindspeed-llm"}


def run(layout, config=None, options=None, *, dense_masks=False, **model):
    model = Model(**{"layers": 1, **model}, dtype=torch.float32, config=config or {})
    return Run(layout, model, options or {}, distributed=False, microbatches=layout.pp, dense_masks=dense_masks)


def cases(**by_name):
    """Each is a run, or a run and a depth."""
    listed = {name: case if isinstance(case, tuple) else (case, DEFAULT) for name, case in by_name.items()}
    return pytest.mark.parametrize("case", [pytest.param(c[0], id=name, marks=c[1:]) for name, c in listed.items()])


@contract("models", ranks=2)
@cases(
    sequence_parallel=(run(SLICED, LATENT, DEEPSEEK),),
    tensor_parallel=run(SLICED_ONLY, LATENT, DEEPSEEK),
    fused=run(SLICED_ONLY, LATENT, {**DEEPSEEK, "fused_norm_linear": True}),
    full_rank_queries=run(SLICED, {**LATENT, "q_lora_rank": None}, {**YARN, "fused_norm_linear": True}),
    without_norms=run(SLICED, {**LATENT, "qk_layernorm": False}, LLAMA3),
    unscaled=run(WHOLE, {**LATENT, "kv_channels": 6}, {"mindspeed_llm_spec": "deepseek_spec"}),
    megatrons_own=run(SLICED, {**LATENT, "rotary_scaling_factor": 1.0}),
    context_parallel=run(Layout(cp=2), LATENT, DEEPSEEK),
    recomputed=(
        run(
            SLICED,
            {**LATENT, "recompute_granularity": "selective", "recompute_modules": ["mla_up_proj", "core_attn"]},
            {**DEEPSEEK, "fused_norm_linear": True},
        ),
        DEEP,
    ),
)
def test_latent_attention(ranks, case):
    ranks.run(follows_the_formula, case)


@contract("models", ranks=2)
@cases(
    yarn=run(WHOLE, {}, {**YARN, "rope_scaling_beta_fast": 8}, gpt={"max_sequence_length": 16384}),
    yarn_fused=run(WHOLE, {}, {**YARN, "use_fused_rotary_pos_emb": True}, gpt={"max_sequence_length": 16384}),
    yarn_in_part=run(Layout(cp=2), {"kv_channels": 16}, YARN, gpt={"max_sequence_length": 8192, "rotary_percent": 0.5}),
    glm=run(WHOLE, {}, {"use_glm_rope": True}, gpt={"rotary_percent": 0.5}),
    llama3=run(WHOLE, {"kv_channels": 16}, LLAMA3, gpt={"rotary_base": 500, "rotary_percent": 0.5}),
)
def test_rotary_scaling(ranks, case):
    ranks.run(follows_the_formula, case)


@contract("models", ranks=2)
@cases(
    megatrons=run(SLICED, MTP, packed=True),
    mindspeed_llms=run(SLICED, {**LATENT, **MTP, **RECOMPUTE}, DEEPSEEK, packed=True, layers=2),
    dense_masks=run(WHOLE, MTP, AS_MINDSPEED_LLM, packed=True, dense_masks=True),
    pipeline=run(Layout(pp=2), MTP, layers=2),
    context_parallel=run(Layout(cp=2), MTP, AS_MINDSPEED_LLM, packed=True),
    virtual_stages=(run(Layout(pp=2, virtual_stages=2), MTP, AS_MINDSPEED_LLM, layers=4, tied_embeddings=False), DEEP),
    tensor_parallel=(run(SLICED_ONLY, MTP), DEEP),
    after_no_op_layers=(run(Layout(pp=2), MTP, {**AS_MINDSPEED_LLM, "noop_layers": "2,3"}, layers=4), DEEP),
)
def test_multi_token_prediction(ranks, case):
    ranks.run(follows_the_formula, case)


@contract("models", ranks=2, depth="default")
@pytest.mark.parametrize("ffn", [48, 50])
def test_the_embedding_of_two_stages_has_its_own_bucket_at_any_size(ranks, ffn):
    """The other parameters of a stage fill an odd multiple of 64 elements in one case, and an even one in the other."""
    ranks.run(follows_the_formula, replace(run(Layout(pp=2), MTP, layers=2, ffn=ffn), distributed=True))


def with_biases(subject, case):
    assert {"output_layer.bias", "decoder.layers.self_attention.linear_proj.bias"} <= set(
        Job(subject, case).parameter_map.shapes
    )
    follows_the_formula(subject, case)


@contract("models", ranks=2)
@cases(sequence_parallel=run(SLICED, {}, {"add_dense_bias": True, "add_output_layer_bias": True}))
def test_biases(ranks, case):
    ranks.run(with_biases, case)


@contract("models", ranks=2)
@cases(fused_bias=run(SLICED, {"bias_activation_fusion": True}, {"geglu": True}, activation="gelu", bias=True))
def test_geglu_takes_the_exact_gelu(ranks, case):
    ranks.run(follows_the_formula, case)
