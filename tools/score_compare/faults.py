"""The faults, and the module that each should be traced to. The labels are model-labelled, and were fixed unseen.

The right module is the innermost one whose own code or parameter is wrong; of several, the first that runs. A second
one is accepted only where the fault belongs to both, as a tied weight does.
"""

from dataclasses import dataclass
from itertools import product

import torch
from torch import nn

from tools.score_compare import mistakes
from tools.score_compare.edits import (
    around,
    backward,
    each,
    forward,
    helper,
    input_gradient,
    kernel,
    noisy,
    output,
    recompute,
    scaled,
    setting,
    together,
    weight_gradient,
)
from tools.score_compare.models import SMOL, Recipe
from tools.score_compare.training import WEIGHT_DECAY, Edit


@dataclass(frozen=True)
class Fault:
    name: str
    # Under https://github.com/. Empty for a synthetic error.
    report: str
    recipe: Recipe
    edit: Edit
    # Patterns of the right module's name; "" is the model itself.
    modules: tuple[str, ...]
    step: int = 1
    # A wrong update may be reported at its own step or at the next, which starts from it.
    in_update: bool = False
    # Applied to both runs.
    setup: tuple[Edit, ...] = ()
    # A fault of the code must not be put down to other data, initial weights or dropout.
    causes: tuple[str, ...] = ("module", "loss", "gradient scale", "optimizer")


_LLAMA, _QWEN3, _GEMMA, _MOE, _MIXTRAL, _GPT2, _VIT, _RESNET = map(
    Recipe, ("llama", "qwen3", "gemma2", "qwen3_moe", "mixtral", "gpt2", "vit", "resnet")
)
_BERT = Recipe("bert", padded=True)
_ACCUMULATING = Recipe("llama", padded=True, microbatches=2)
_ROPE, _POOL, _WORDS = "model.rotary_emb", "resnet.embedder.pooler", "bert.embeddings.word_embeddings"
_L0, _L1, _L2, _L3 = (f"model.layers.{index}" for index in range(4))
_HF = "huggingface/transformers"
_EXACT_GELU = forward("*.act_fn", lambda _, x: nn.functional.gelu(x))

REPORTED = (
    Fault("rotary phases in bf16", "EleutherAI/gpt-neox/issues/1003", _LLAMA,
          forward(_ROPE, mistakes.phases_in_bf16), (_ROPE,)),
    Fault("rotary frequencies cast to bf16", f"{_HF}/issues/25681", Recipe("llama", rows=1, length=512),
          each(_ROPE, lambda module: module.bfloat16()), (_ROPE,)),
    Fault("rotary base left at its default", "sgl-project/SpecForge/issues/265",
          Recipe("qwen3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
          setting(_ROPE, "inv_freq", 1e4 ** -(torch.arange(8) / 8)), (_ROPE,)),
    Fault("rotary pairs interleaved", "NeuraLegion/shainet/pull/111", _LLAMA,
          helper(f"{_L2}.self_attn", "rotate_half", lambda _: mistakes.rotate_neighbours), (f"{_L2}.self_attn",)),
    Fault("norm epsilon fixed at 1e-6", "apache/tvm/pull/15856", _LLAMA,
          setting("*norm", "variance_epsilon", 1e-6), (f"{_L0}.input_layernorm",)),
    Fault("exact GELU for tanh, fp32", "NVIDIA-NeMo/Megatron-Bridge/pull/4661", Recipe("gemma2", dtype=torch.float32),
          _EXACT_GELU, (f"{_L0}.mlp.act_fn",)),
    Fault("exact GELU for tanh, bf16", "vllm-project/vllm/issues/3411", _GEMMA, _EXACT_GELU, (f"{_L0}.mlp.act_fn",)),
    Fault("attention softcap lost", "vllm-project/vllm-metal/issues/665", _GEMMA,
          setting("*.self_attn", "attn_logit_softcapping", None), (f"{_L0}.self_attn",)),
    Fault("final softcap lost", "vllm-project/vllm/pull/52173", _GEMMA,
          lambda run: setattr(run.model.config, "final_logit_softcapping", None), ("",)),
    Fault("sliding window one too wide", f"{_HF}/issues/39408", Recipe("mistral"),
          kernel(f"{_L1}.self_attn", mistakes.window(17)), (f"{_L1}.self_attn",)),
    Fault("key and value heads tiled", "apple/axlearn/pull/842", _QWEN3,
          together(setting(f"{_L3}.self_attn", "num_key_value_groups", 1),
                   kernel(f"{_L3}.self_attn", mistakes.tiled_heads)), (f"{_L3}.self_attn",)),
    Fault("top-k weights not normalised", "pytorch/torchtitan/issues/1448", _MOE,
          setting(f"{_L1}.mlp.gate", "norm_topk_prob", False), (f"{_L1}.mlp.gate",)),
    Fault("gate and up swapped", "ml-explore/mlx-lm/pull/767", _MIXTRAL,
          around(f"{_L2}.mlp.experts", mistakes.swapped_gate), (f"{_L2}.mlp.experts",)),
    Fault("bias dropped", "shadowpa0327/Palu/pull/8", Recipe("qwen2"),
          forward(f"{_L2}.self_attn.v_proj", lambda module, x: nn.functional.linear(x, module.weight)),
          (f"{_L2}.self_attn.v_proj",)),
    Fault("idle experts get stale gradients", "pytorch/pytorch/issues/172439",
          Recipe("qwen3_moe", {"num_experts": 32, "num_hidden_layers": 2}, rows=1, length=24),
          weight_gradient(f"{_L1}.mlp.experts", "down_proj", mistakes.stale_where_idle), (f"{_L1}.mlp.experts",)),
    Fault("norm misreads a strided gradient", "unslothai/unsloth/pull/10617", _LLAMA,
          around(f"{_L1}.post_attention_layernorm", lambda _, inner, x: backward(inner(x), mistakes.misread)),
          (f"{_L1}.post_attention_layernorm",)),
    Fault("norm passes no gradient back", "huggingface/candle/issues/2168", _QWEN3,
          around(f"{_L2}.input_layernorm", lambda _, inner, x: inner(x.detach())), (f"{_L2}.input_layernorm",)),
    Fault("norm overwrites the residual's gradient", "linkedin/Liger-Kernel/pull/376", _GEMMA,
          around(f"{_L2}.post_feedforward_layernorm", mistakes.overwrites_its_gradient),
          (f"{_L2}.post_feedforward_layernorm", _L2)),
    Fault("norm lacks Gemma's offset", "linkedin/Liger-Kernel/issues/74", _GEMMA,
          forward("*norm", mistakes.norm_without_offset), (f"{_L0}.input_layernorm",)),
    Fault("accumulated loss not divided", f"{_HF}/issues/37197", Recipe("llama", microbatches=2),
          lambda run: setattr(run, "weigh", lambda _: 1.0), ("", "lm_head")),
    Fault("accumulated loss a mean of means", f"{_HF}/issues/37766", _ACCUMULATING,
          lambda run: setattr(run, "weigh", lambda _: 0.5), ("", "lm_head")),
    Fault("recomputation draws new dropout", "allenai/OLMo-core/pull/828", _GPT2, recompute(preserve_rng_state=False),
          ("transformer.h.3.mlp.dropout", "transformer.h.3"), setup=(recompute(),), causes=("module", "dropout")),
    Fault("norm gains decay", f"{_HF}/pull/35927", Recipe("llama", dtype=torch.float32, autocast=True),
          lambda run: run.optimizer.param_groups[1].update(weight_decay=WEIGHT_DECAY), ("*norm",), in_update=True),
    Fault("embeddings untied", "verl-project/verl/pull/7835", _QWEN3, mistakes.untie,
          ("model.embed_tokens", "lm_head"), in_update=True),
    Fault("embedding left out of the optimizer", f"{_HF}/pull/3532", _LLAMA,
          mistakes.left_out_of_optimizer("model.embed_tokens.weight"), ("model.embed_tokens",), in_update=True),
    Fault("frozen embedding trains", f"{_HF}/issues/26861", _BERT, each(_WORDS, lambda module: module.requires_grad_()),
          (_WORDS, "cls.predictions.decoder"), in_update=True,
          setup=(each(_WORDS, lambda module: module.requires_grad_(False)),)),
    Fault("pooling's gradient off by a pixel", "pytorch/pytorch/pull/188345", _RESNET,
          input_gradient(_POOL, lambda gradient: gradient.roll((1, 1), (2, 3))), (_POOL,),
          setup=(forward(_POOL, lambda _, x: nn.functional.avg_pool2d(x, 3, 2, 1)),)),
    Fault("attention's scale ignored", "tenstorrent/tt-metal/issues/33304", Recipe("t5"),
          setting("decoder.block.1.*.EncDecAttention", "scaling", 0.25), ("decoder.block.1.layer.1.EncDecAttention",)),
    Fault("GELU for QuickGELU", "huggingface/pytorch-image-models/issues/1754",
          Recipe("vit", {"hidden_act": "quick_gelu"}), forward("*.activation_fn", lambda _, x: nn.functional.gelu(x)),
          ("vit.layers.0.mlp.activation_fn",)),
    Fault("left in eval mode", "huggingface/lerobot/issues/3668", _RESNET, each("", nn.Module.eval),
          ("resnet.embedder.embedder.normalization",), step=3),
    Fault("padding mask ignored", "AnswerDotAI/ModernBERT/pull/40", _BERT,
          kernel("*.attention.self", lambda q, k, v, _: (q, k, v, None)), ("bert.encoder.layer.0.attention.self",)),
    Fault("scale by layer ignored", f"{_HF}/issues/44380", Recipe("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
          setting("*.attn", "scaling", 0.25), ("transformer.h.1.attn",)),
    Fault("Adam's moments lost on resume", "KempnerInstitute/KempnerForge/pull/115", _LLAMA,
          lambda run: run.optimizer.state.clear(), ("*",), step=4, in_update=True),
    Fault("padding row gets a gradient", "pytorch/pytorch/issues/26302", Recipe("llama", {"pad_token_id": ord(" ")}),
          setting("model.embed_tokens", "padding_idx", None), ("model.embed_tokens",)),
    Fault("unbiased variance in a norm", "allenai/allennlp/pull/953", _BERT,
          forward("bert.encoder.layer.2.output.LayerNorm", mistakes.unbiased_layer_norm),
          ("bert.encoder.layer.2.output.LayerNorm",)),
    Fault("labels shifted twice", f"{_HF}/pull/37830", _MIXTRAL, around("", mistakes.shifts_again), ("",)),
    Fault("attention averages uniformly", "vllm-project/vllm-ascend/issues/13699", _VIT,
          kernel("vit.layers.2.attention", lambda q, k, v, mask: (q * 0, k, v, mask)), ("vit.layers.2.attention",)),
    Fault("causal mask lost", "vllm-project/vllm-omni/pull/7324", _MOE,
          kernel(f"{_L2}.self_attn", lambda q, k, v, _: (q, k, v, q.new_zeros(1, 1, 32, 32))), (f"{_L2}.self_attn",),
          step=3),
    Fault("update misreads a strided weight", "pytorch/pytorch/issues/118115", _GPT2,
          mistakes.misread_update("transformer.h.1.mlp.c_fc.weight"), ("transformer.h.1.mlp.c_fc",), in_update=True),
)  # fmt: skip


def _error(recipe: Recipe, module: str, where: str, kind: str, percent: int, step: int = 1) -> Fault:
    change = {"scale": scaled, "noise": noisy}[kind](percent / 100)
    edit = {
        "output": output(module, change),
        "input gradient": input_gradient(module, change),
        "weight gradient": weight_gradient(module, "weight", change),
    }[where]
    name = f"{percent}% {kind} in the {where} of {recipe.architecture}'s {module} from step {step}"
    return Fault(name, "", recipe, edit, (module,), step)


_KINDS = ("scale", "noise")
_PLACES = ("output", "input gradient", "weight gradient")
_DEEP = Recipe("llama", {"num_hidden_layers": 8})
_STOCK_MOE = Recipe("qwen3_moe", stock_weights=True)
LADDER = (
    *(
        _error(_DEEP, *case)
        for case in product((f"{_L0}.self_attn.v_proj", "model.layers.7.mlp.down_proj"), _PLACES, _KINDS, (5, 2, 1))
    ),
    *(_error(_STOCK_MOE, f"{_L2}.mlp.experts", "output", kind, 1) for kind in _KINDS),
    *(_error(_STOCK_MOE, f"{_L3}.self_attn.o_proj", "output", kind, 1) for kind in _KINDS),
    *(_error(_LLAMA, f"{_L2}.mlp.up_proj", "output", kind, 1, step=5) for kind in _KINDS),
)

IN_PRETRAINED = tuple(_error(SMOL, "model.layers.20.mlp.down_proj", "output", kind, 1) for kind in _KINDS)

CAUSES = (
    Fault("other data", "", _LLAMA, lambda run: run.data.manual_seed(2**40), ("*",), causes=("data",)),
    Fault("other images from step 3", "", _VIT, lambda run: run.data.manual_seed(2**40), ("*",), 3,
          causes=("data",)),
    Fault("other initial weights in one layer", "", _MOE,
          each(f"{_L2}.self_attn.k_proj", lambda module: module.reset_parameters()), (f"{_L2}.self_attn.k_proj",),
          causes=("initial weights",)),
    Fault("other dropout masks", "", _GPT2, lambda _: torch.manual_seed(2**40), ("transformer.drop",),
          causes=("dropout",)),
    Fault("other masks in attention's kernel", "", Recipe("llama", {"attention_dropout": 0.1}),
          lambda _: torch.manual_seed(2**40), (f"{_L0}.self_attn",), causes=("dropout",)),
)  # fmt: skip
