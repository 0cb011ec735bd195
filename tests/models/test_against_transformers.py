"""Tiny Qwen3-MoE and DeepSeek-V3 models give the logits and gradients of transformers' on the same weights.

The flags are those of MindSpeed-LLM's pretraining scripts, less the losses that transformers lacks: balancing and MTP.
"""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from megatron.core.transformer.moe.router import TopKRouter

from conformance.contracts.models.plain import LATENT, Plain, assert_as_accurate
from conformance.contracts.training.features import ALL
from conformance.training import Job, Model, Run, batches
from mindspeed_npu.megatron.command_line import options_on_command_line
from mindspeed_ref.models import rotary_scaling

SPEC = "--spec mindspeed_llm.tasks.models.spec.{}_spec layer_spec"
KERNELS = """--use-flash-attn --use-fused-rotary-pos-emb --use-fused-swiglu --use-fused-rmsnorm --moe-grouped-gemm
    --gemm-gradient-accumulation-fusion"""
EXPERTS, TOPK = 16, 4
SHARED = {
    "layernorm_epsilon": 1e-6,
    "qk_layernorm": True,
    "attention_softmax_in_fp32": True,
    "moe_ffn_hidden_size": 24,
    "moe_router_topk": TOPK,
    "moe_aux_loss_coeff": 0.0,
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_experts_per_tok": TOPK,
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "use_cache": False,
}
# Each has the script's flags of ours, its flags of Megatron's as a config, its rotary base and transformers' config.
QWEN3 = (
    f"{SPEC.format('qwen3')} --norm-topk-prob --first-k-dense-replace -1",
    {"kv_channels": 16, "num_query_groups": 2, "moe_layer_freq": -1, "moe_router_load_balancing_type": "aux_loss"},
    1_000_000,
    {"model_type": "qwen3_moe", "head_dim": 16, "num_key_value_heads": 2, "num_experts": EXPERTS},
)
DEEPSEEK = (
    f"""{SPEC.format("deepseek")} --beta-fast 32 --beta-slow 1 --rope-scaling-factor 40 --rope-scaling-mscale 1.0
    --rope-scaling-mscale-all-dim 1.0 --rope-scaling-original-max-position-embeddings 4096 --rope-scaling-type yarn
    --first-k-dense-replace 1 --n-shared-experts 1 --seq-aux --norm-topk-prob""",
    {
        **LATENT,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "moe_router_num_groups": 4,
        "moe_router_group_topk": 2,
        "moe_router_topk_scaling_factor": 2.5,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
    },
    10_000,
    {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        **{name: LATENT[name] for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")},
        "qk_nope_head_dim": LATENT["qk_head_dim"],
        "qk_rope_head_dim": LATENT["qk_pos_emb_head_dim"],
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 1,
        "max_position_embeddings": 163840,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 40.0,
            "original_max_position_embeddings": 4096,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
)
THEIR_NAMES = {
    "input_layernorm.weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.experts.experts.linear_fc1.weight": "mlp.experts.gate_up_proj",
    "mlp.experts.experts.linear_fc2.weight": "mlp.experts.down_proj",
    "mlp.shared_experts.linear_fc2.weight": "mlp.shared_experts.down_proj.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.linear_q_down_proj.weight": "self_attn.q_a_proj.weight",
    "self_attention.linear_q_up_proj.layer_norm_weight": "self_attn.q_a_layernorm.weight",
    "self_attention.linear_q_up_proj.weight": "self_attn.q_b_proj.weight",
    "self_attention.linear_kv_down_proj.weight": "self_attn.kv_a_proj_with_mqa.weight",
    "self_attention.linear_kv_up_proj.layer_norm_weight": "self_attn.kv_a_layernorm.weight",
    "self_attention.linear_kv_up_proj.weight": "self_attn.kv_b_proj.weight",
}


def renamed(key, weight):
    if key == "self_attention.linear_qkv.weight":
        # Each of the two groups has two query heads, a key and a value.
        parts = weight.unflatten(0, (2, 4, -1)).split([2, 1, 1], 1)
        return {f"self_attn.{name}_proj.weight": part.flatten(0, 2) for name, part in zip("qkv", parts, strict=True)}
    if key not in THEIR_NAMES:
        names = (key.replace("linear_fc1", name) for name in ("gate_proj", "up_proj"))
        return dict(zip(names, weight.chunk(2), strict=True))
    return {THEIR_NAMES[key]: weight}


def their_weights(job, whole):
    ours = Plain(job, job.parameter_map.by_key(whole))
    weights = {
        "model.embed_tokens.weight": ours.weights["embedding.word_embeddings.weight"],
        "model.norm.weight": ours.weights["decoder.final_layernorm.weight"],
        "lm_head.weight": ours.weights["output_layer.weight"],
    }
    for index in range(job.run.model.layers):
        for key, weight in ours.decoder_layer(index).items():
            weights |= {f"model.layers.{index}.{name}": part for name, part in renamed(key, weight).items()}
    return weights


def their_results(job, settings, dtype, biases, choices):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    whole, (rows,) = job.weights().to(dtype).requires_grad_(), job.tokens(0).cpu()
    weights = their_weights(job, whole)
    assert weights.keys() == dict(model.named_parameters()).keys()
    for name, bias in biases.items():
        weights[f"model.layers.{name.split('.')[2]}.mlp.gate.e_score_correction_bias"] = bias
    with mock.patch.object(torch, "topk", partial(following, iter(choices), torch.topk)) if choices else nullcontext():
        logits = torch.func.functional_call(model, weights, rows[:, :-1]).logits
    F.cross_entropy(logits.mT.to(torch.promote_types(dtype, torch.float32)), rows[:, 1:]).backward()
    return {"logits": logits.detach(), **job.parameter_map.by_key(whole.grad)}


def following(choices, topk, scores, k, **keywords):
    if scores.shape[-1] != EXPERTS:
        return topk(scores, k, **keywords)
    chosen = next(choices)
    return scores.gather(-1, chosen), chosen


def our_logits_and_choices(job):
    (rows,), choices = job.tokens(0), []

    def note(router, args, scores_and_map):
        by_row = scores_and_map[1].cpu().unflatten(0, (-1, len(rows))).transpose(0, 1)
        choices.append(by_row.nonzero()[:, -1].view(-1, TOPK))

    hooks = [each.register_forward_hook(note) for each in job.models[0].modules() if isinstance(each, TopKRouter)]
    with torch.no_grad():
        logits = job.chunks[0](rows[:, :-1], batches.positions(job.run, rows), batches.attention_mask(job.run, rows))
    for hook in hooks:
        hook.remove()
    return logits.cpu(), choices


def compare(subject, case, dtype):
    flags, config, base, theirs = case
    has_features = dtype != torch.float32
    given = options_on_command_line(f"{flags} {KERNELS if has_features else ''}".split())
    model = Model(
        experts=EXPERTS, tied_embeddings=False, dtype=dtype, config={**SHARED, **config}, gpt={"rotary_base": base}
    )
    options = {**given, **(ALL if has_features else {})}
    job = Job(subject, Run(model=model, options=options, distributed=has_features, microbatches=1, microbatch_size=4))
    # A backward pass updates them.
    biases, (logits, choices) = job.buffers(), our_logits_and_choices(job)
    job.forward_backward(0)
    rope = {"rope_type": "default", "rope_theta": float(base), **theirs.get("rope_parameters", {})}
    settings = {**SIZES, **theirs, "rope_parameters": rope}
    # In 16 bits a token near a tie may choose otherwise. In fp32 the choices are compared too.
    usual, exact = (their_results(job, settings, t, biases, has_features and choices) for t in (dtype, torch.float64))
    assert_as_accurate(
        "against transformers,", {"logits": logits, **job.parameter_map.by_key(job.gradients())}, usual, exact, dtype
    )


@pytest.mark.ranks(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16-with-features"])
@pytest.mark.parametrize("case", [QWEN3, DEEPSEEK], ids=["qwen3-moe", "deepseek-v3"])
def test_logits_and_gradients(ranks, case, dtype):
    ranks.run(compare, case, dtype)


def their_frequencies(width, rope):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = LlamaConfig(head_dim=width, max_position_embeddings=163840, rope_parameters=rope)
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)


@pytest.mark.parametrize(
    ("width", "base", "factor", "length", "fast", "slow", "mscale", "of_all"),
    [
        (64, 1e4, 40.0, 4096, 32, 1, 0.707, 0.707),
        (128, 1e6, 4.0, 40960, 16, 2, 1.0, 0.5),
        (64, 5e4, 32.0, 5120, 1, 1, 1.0, 0.0),
    ],
)
def test_the_yarn_formula(width, base, factor, length, fast, slow, mscale, of_all):
    rope = {"rope_type": "yarn", "rope_theta": base, "factor": factor, "original_max_position_embeddings": length}
    rope |= {"beta_fast": fast, "beta_slow": slow, "mscale": mscale, "mscale_all_dim": of_all}
    frequencies, magnitude = their_frequencies(width, rope)
    ours = rotary_scaling.yarn(width, base, factor, length, fast, slow)
    torch.testing.assert_close(frequencies / ours.float(), torch.ones(width // 2))
    magnitudes = [rotary_scaling.yarn_magnitude(factor, each) for each in (mscale, of_all)]
    assert magnitudes[0] / magnitudes[1] == pytest.approx(magnitude)


@pytest.mark.parametrize(("width", "factor", "low", "high"), [(128, 8.0, 1.0, 4.0), (64, 32.0, 2.0, 16.0)])
def test_the_llama3_formula(width, factor, low, high):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": factor, "original_max_position_embeddings": 8192}
    frequencies, _ = their_frequencies(width, {**rope, "low_freq_factor": low, "high_freq_factor": high})
    ours = rotary_scaling.llama3(width, 5e5, factor, 8192, low, high)
    torch.testing.assert_close(frequencies / ours.float(), torch.ones(width // 2))
