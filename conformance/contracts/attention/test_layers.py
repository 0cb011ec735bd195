"""Megatron's self-attention and its multi-latent attention, with flash attention and fused rotary and without."""

from dataclasses import dataclass, field

import pytest
import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, model_parallel_cuda_manual_seed
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.multi_latent_attention import MLASelfAttention, MLASelfAttentionSubmodules
from megatron.core.transformer.transformer_config import MLATransformerConfig

from conformance.compare import allowed_training_error, assert_identical, assert_share, rms
from conformance.contract import contract
from conformance.contracts.attention.cases import numbered
from conformance.contracts.attention.test_core_attention import packing
from conformance.strategies import Fill
from conformance.training import Layout, enable, use_layout
from mindspeed_npu.backends import kernel_usage

TOKENS, HIDDEN = 24, 32
FUSED = {"use_flash_attn": True, "use_fused_rotary_pos_emb": True}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_head_dim": 16, "qk_pos_emb_head_dim": 8, "v_head_dim": 16}
# Its tables are scaled by 1.26.
YARN = {"rope_type": "yarn", "rotary_scaling_factor": 40, "mscale": 1.0, "mscale_all_dim": 0.22}


@dataclass(frozen=True)
class Case:
    config: dict = field(default_factory=dict)
    latent: bool = True
    # "documents", "thd" or nothing.
    packed: str | None = None


def build(subject, case, options, dtype):
    enable(subject, **options)
    use_layout(Layout())
    model_parallel_cuda_manual_seed(0)
    sizes = {"num_layers": 1, "hidden_size": HIDDEN, "num_attention_heads": 4, "multi_latent_attention": case.latent}
    config = MLATransformerConfig(
        **sizes, **LATENT, **case.config, attention_dropout=0.0, add_bias_linear=False, params_dtype=dtype
    )
    parts = {"core_attention": DotProductAttention, "linear_proj": RowParallelLinear, "q_layernorm": IdentityOp}
    if case.latent:
        linears = {f"linear_{name}_proj": ColumnParallelLinear for name in ("q_down", "q_up", "kv_down", "kv_up")}
        kind, submodules = MLASelfAttention, MLASelfAttentionSubmodules(**parts, **linears, kv_layernorm=IdentityOp)
    else:
        kind = SelfAttention
        submodules = SelfAttentionSubmodules(**parts, linear_qkv=ColumnParallelLinear, k_layernorm=IdentityOp)
    layer = kind(config, submodules, 1, AttnMaskType.causal)
    for salt, weight in enumerate(layer.parameters()):
        weight.data.copy_(Fill(scale=weight.shape[1] ** -0.5).make(weight.shape, torch.bfloat16, salt=salt))
    return layer


def step(subject, case, options, dtype=torch.bfloat16):
    layer, shape = build(subject, case, options, dtype), (TOKENS, 1 if case.packed == "thd" else 2, HIDDEN)
    x, upstream = (subject.place(Fill(seed).make(shape, torch.bfloat16).to(dtype)) for seed in (1, 2))
    terms = {"attention_mask": numbered(((5,), (1, 17)), TOKENS) if case.packed == "documents" else None}
    if case.packed == "thd":
        terms["packed_seq_params"] = packing(subject, [7, 1, 16], max_seqlen_q=16, max_seqlen_kv=16)
    if not case.latent:
        terms["rotary_pos_emb"] = RotaryEmbedding(HIDDEN // 4, 1.0)(16)
    output, _ = layer(x.requires_grad_(), **terms)
    output.backward(upstream)
    enable(subject)
    results = {"output": output, "input": x.grad, **{name: weight.grad for name, weight in layer.named_parameters()}}
    return {name: tensor.detach().cpu().float() for name, tensor in results.items()}


def against_stock(subject, case):
    stock, exact = (step(subject, case, {}, dtype) for dtype in (torch.bfloat16, torch.float32))
    before = kernel_usage()
    for name, ours in step(subject, case, FUSED).items():
        allowed = allowed_training_error(stock[name], exact[name], torch.bfloat16)
        assert_share(f"{name}: RMS error against stock in fp32", rms(ours - exact[name]), allowed)
    return {(use.kernel, use.backend) for use in kernel_usage() - before}


CASES = {
    "thd": Case(latent=False, packed="thd"),
    "latent": Case({"rope_type": "rope"}),
    "latent-yarn-documents": Case(YARN, packed="documents"),
    "latent-yarn-thd": Case(YARN, packed="thd"),
}


@contract("attention", ranks=1)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_both_kernels_run_and_give_stocks_results(subject, ranks, case):
    backend = "ascend" if subject.device.type == "npu" else "portable"
    assert ranks.run(against_stock, case) == [{("attention.attend", backend), ("attention.rotate", backend)}]


def recompute(subject):
    expected = step(subject, Case(YARN, packed="documents"), FUSED)
    for module in ("mla_up_proj", "core_attn"):
        config = YARN | {"recompute_granularity": "selective", "recompute_modules": [module]}
        for name, actual in step(subject, Case(config, packed="documents"), FUSED).items():
            assert_identical(f"{name} with {module} recomputed", actual, expected[name])


@contract("attention", ranks=1)
def test_a_recompute_in_latent_attention_changes_no_bit(ranks):
    ranks.run(recompute)
