"""Tiny models of four families. transformers is optional and slow to import, so only a running contract asks for it."""

from contextlib import contextmanager

import pytest
import torch

import mindspeed_npu

VOCABULARY, EXPERTS, TOP_K = 64, 8, 2
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": TOP_K,
    "use_cache": False,
}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_GROUPED = {"n_routed_experts": EXPERTS, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
# The first two have square weights, where only values can show a transposition.
FAMILIES = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 16, "head_dim": 16},
    "gpt_oss": {"num_local_experts": EXPERTS, "intermediate_size": 32, "head_dim": 16},
    "mixtral": {"num_local_experts": EXPERTS},
    "deepseek_v3": {"moe_intermediate_size": 24, **_LATENT, **_GROUPED},
}


def needing(name):
    oldest = "5.7" if name == "transformers" else None
    return pytest.importorskip(name, oldest, reason=f'needs {name}: pip install ".[transformers]" peft')


@contextmanager
def enabled(**options):
    needing("transformers")
    mindspeed_npu.transformers.enable(**options)
    try:
        yield
    finally:
        mindspeed_npu.transformers.disable()


def randomize(module, seed):
    """Biases and LoRA's second factors start as zeros, which would hide them. Every value is exact in bf16."""
    generator = torch.Generator().manual_seed(seed)
    for name, param in module.named_parameters():
        values = torch.randn(param.shape, generator=generator) * 0.15 + ("norm" in name)
        param.data = values.bfloat16().to(param.dtype)
    return module


def model_of(family, implementation, seed, **sizes):
    transformers = needing("transformers")
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES[family] | sizes)
    chosen = {"experts_implementation": implementation, "attn_implementation": "eager"}
    return randomize(transformers.AutoModelForCausalLM.from_config(config, **chosen), seed)


def with_lora(model, where, seed):
    peft = needing("peft")
    targets = {
        "attention": {"target_modules": ["o_proj"]},
        "experts": {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    }
    return randomize(peft.get_peft_model(model, peft.LoraConfig(r=4, **targets[where])), seed)


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "is_transposed")]


def tokens_of(seed, *shape):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))
