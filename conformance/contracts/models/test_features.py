"""A DeepSeek-V3 in small trains with every feature as it does without, and loads what MindSpeed-LLM stores."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.master_weights.checkpoints import FILES
from conformance.contracts.models.plain import DEEPSEEK, LATENT
from conformance.contracts.training.features import ALL, train_against_stock
from conformance.contracts.training.test_resume import resume
from conformance.training import Job, Layout, Model, Run
from mindspeed_npu.fp8 import Fp8DenseFactory
from mindspeed_npu.megatron.layernorm_linear import LayerNormColumnParallelLinear

DEFAULT, DEEP = pytest.mark.depth("default"), pytest.mark.depth("deep")
MTP = {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 0.3}
CONFIG = {
    **LATENT,
    **MTP,
    "moe_router_load_balancing_type": "none",
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_dtype": "fp32",
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
KERNELS = dict.fromkeys(("use_flash_attn", "use_fused_rotary_pos_emb", "use_fused_swiglu", "use_fused_rmsnorm"), True)
OPTIONS = {**DEEPSEEK, "first_k_dense_replace": 1, "n_shared_experts": 1, "seq_aux": True, **ALL, **KERNELS}
V3 = Run(Layout(tp=2, ep=2, expert_tp=1), Model(experts=4, tied_embeddings=False, packed=True, config=CONFIG), OPTIONS)
DENSE = Run(Layout(tp=2), Model(layers=1, config={**LATENT, **MTP}), DEEPSEEK, microbatches=1)
NO_RECOMPUTE = dict.fromkeys(("recompute_granularity", "recompute_method", "recompute_num_layers"))


def varied(layout=V3.layout, options=None, config=None, **model):
    model = replace(V3.model, config={**CONFIG, **(config or {})}, **model)
    return replace(V3, layout=layout, model=model, options={**OPTIONS, **(options or {})})


@contract("models", ranks=2)
@pytest.mark.parametrize(
    "run",
    [
        pytest.param(replace(V3, microbatches=1), id="tensor-parallel", marks=DEFAULT),
        pytest.param(varied(Layout(pp=2), {"noop_layers": "3"}, layers=4), id="pipeline", marks=DEEP),
        pytest.param(varied(Layout(pp=2, virtual_stages=2), layers=4), id="virtual-stages", marks=DEEP),
        pytest.param(varied(Layout(cp=2, ep=2)), id="context-parallel", marks=DEEP),
        pytest.param(
            varied(
                options={"use_ascend_mc2": True, "recompute_norm": True, "mtp_variant": "megatron"}, config=NO_RECOMPUTE
            ),
            id="overlapped",
            marks=DEEP,
        ),
    ],
)
def test_every_feature_trains_as_stock(ranks, run):
    ranks.run(train_against_stock, run)


@contract("models", ranks=2, depth="deep")
@pytest.mark.parametrize("form", [FILES, "fully_reshardable"])
def test_it_resumes_bit_for_bit(ranks, form, tmp_path):
    run = varied(Layout(pp=2), config={"moe_router_enable_expert_bias": False})
    ranks.run(resume, run, run.layout, form, tmp_path)


def quantize_latents(subject):
    job = Job(subject, replace(DENSE, options={**DEEPSEEK, "fp8_format": "hybrid"}))
    attention = job.models[0].decoder.layers[0].self_attention
    for linear in (attention.linear_q_up_proj, attention.linear_kv_up_proj):
        assert isinstance(linear, LayerNormColumnParallelLinear)
        assert isinstance(linear.start_matmuls, Fp8DenseFactory)
    assert job.train(0).isfinite().all()


@contract("models", ranks=2, depth="default")
def test_the_latent_norms_are_fused_and_quantized(ranks):
    ranks.run(quantize_latents)


def as_mindspeed_llm_stores(model, config):
    """With --mla-mm-split."""

    def whole(part):
        parts = [torch.empty_like(part) for _ in range(config.tensor_model_parallel_size)]
        dist.all_gather(parts, part, group=parallel_state.get_tensor_model_parallel_group())
        return parts

    state = {
        key.replace("decoder.final_", "final_")
        .replace("mtp.layers.0.final_layernorm", "mtp.final_layernorms.0")
        .replace("mtp_model_layer", "transformer_layer"): value
        for key, value in model.state_dict().items()
        if "_proj._extra_state" not in key
    }
    for prefix in ("decoder.layers.0.self_attention.linear_", "mtp.layers.0.transformer_layer.self_attention.linear_"):
        down = [part for name in ("q", "kv") for part in whole(state.pop(f"{prefix}{name}_down_proj.weight"))]
        state[f"{prefix}qkv.weight"] = torch.cat(down)
        for name, first, second in (("q", "qk_nope", "qk_rope"), ("kv", "kv_nope", "v")):
            by_head = state.pop(f"{prefix}{name}_up_proj.weight").unflatten(0, (2, -1))
            state[f"{prefix}{first}.weight"] = by_head[:, : config.qk_head_dim].flatten(0, 1)
            state[f"{prefix}{second}.weight"] = by_head[:, config.qk_head_dim :].flatten(0, 1)
            state[f"{prefix}{first}._extra_state"] = None
    return state


def load_mindspeed_llms(subject):
    saved = Job(subject, DENSE)
    loaded = Job(subject, replace(DENSE, options={**DEEPSEEK, "fused_norm_linear": True}, seed=1))
    loaded.models[0].load_state_dict(as_mindspeed_llm_stores(saved.models[0], saved.config))
    assert_identical("weights", loaded.weights(), saved.weights())


@contract("models", ranks=2, depth="default")
def test_mindspeed_llms_weights_load(ranks):
    ranks.run(load_mindspeed_llms)
