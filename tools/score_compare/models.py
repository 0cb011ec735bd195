"""Tiny models of ordinary architectures, and what they train on."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
IGNORED = -100
_TEXT = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
_WIDTH = 64
_STACK = {"hidden_size": _WIDTH, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
_BYTES = {"vocab_size": 256, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
_DECODER: dict[str, object] = {**_STACK, **_BYTES, "num_key_value_heads": 2, "head_dim": 16}
_CAUSAL = "AutoModelForCausalLM"
_IMAGES = "AutoModelForImageClassification"
_ARCHITECTURES: dict[str, tuple[str, dict[str, object]]] = {
    "llama": (_CAUSAL, {**_DECODER, "rms_norm_eps": 1e-5}),
    "mistral": (_CAUSAL, {**_DECODER, "sliding_window": 16}),
    "qwen2": (_CAUSAL, _DECODER),
    "qwen3": (_CAUSAL, {**_DECODER, "tie_word_embeddings": True}),
    # The caps are as near to these small logits as 50 and 30 are to a trained model's.
    "gemma2": (_CAUSAL, {**_DECODER, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 5.0,
                         "final_logit_softcapping": 1.0}),
    "qwen3_moe": (_CAUSAL, {**_DECODER, "moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2,
                            "norm_topk_prob": True}),
    "mixtral": (_CAUSAL, {**_DECODER, "intermediate_size": 32}),
    "gpt2": (_CAUSAL, {**_BYTES, "n_embd": _WIDTH, "n_inner": 128, "n_layer": 4, "n_head": 4, "n_positions": 64,
                       "attn_pdrop": 0.0}),
    "bert": ("AutoModelForMaskedLM", {**_STACK, **_BYTES, "max_position_embeddings": 64, "hidden_dropout_prob": 0.0,
                                      "attention_probs_dropout_prob": 0.0}),
    "t5": ("AutoModelForSeq2SeqLM", {**_BYTES, "d_model": _WIDTH, "d_kv": 16, "d_ff": 128, "num_layers": 2,
                                     "num_heads": 4, "dropout_rate": 0.0, "decoder_start_token_id": 0}),
    "vit": (_IMAGES, {**_STACK, "image_size": 16, "patch_size": 4, "num_labels": 10}),
    "resnet": (_IMAGES, {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic",
                         "num_labels": 10}),
}  # fmt: skip

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Recipe:
    """What the two runs of a case share."""

    architecture: str
    config: dict[str, object] = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    autocast: bool = False
    rows: int = 4
    length: int = 32
    padded: bool = False
    microbatches: int = 1
    stock_weights: bool = False


SMOL = Recipe(PRETRAINED, rows=2, length=24)


def build(recipe: Recipe, seed: int) -> transformers.PreTrainedModel:
    torch.manual_seed(seed)
    model: transformers.PreTrainedModel
    if recipe.architecture == PRETRAINED:
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32, use_cache=False)
    else:
        task, settings = _ARCHITECTURES[recipe.architecture]
        config = transformers.AutoConfig.for_model(recipe.architecture, **{**settings, **recipe.config})
        model = getattr(transformers, task).from_config(config, experts_implementation="eager")
        if not recipe.stock_weights:
            _enliven(model)
    cast(model, recipe.dtype)
    model.train()
    return model


def _enliven(model: nn.Module) -> None:
    """Stock weights this narrow give uniform attention, zero biases and unit gains, which hide most faults."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            elif id(parameter) not in tables and abs(parameter.std() - 0.02) < 0.005:
                parameter.normal_(std=_WIDTH**-0.5)


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """As `model.to(dtype)`, which would itself be one of the faults: it rounds the rotary frequencies."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point() and "inv_freq" not in name:
            tensor.data = tensor.data.to(dtype)


def draw(recipe: Recipe, generator: torch.Generator) -> Batch:
    if recipe.architecture in ("vit", "resnet"):
        labels = torch.randint(10, (2 * recipe.rows,), generator=generator)
        images = torch.randn(len(labels), 3, 16, 16, generator=generator) + labels.view(-1, 1, 1, 1) / 10
        return {"pixel_values": images, "labels": labels}
    text = _tokens(pretrained=recipe.architecture == PRETRAINED)
    positions = torch.arange(recipe.length)
    ids = text[torch.randint(len(text) - recipe.length, (recipe.rows, 1), generator=generator) + positions]
    if not recipe.padded:
        return {"input_ids": ids, "labels": ids.clone()}
    mask = positions < torch.linspace(recipe.length, recipe.length // 4, recipe.rows)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, IGNORED)}


def targets(recipe: Recipe, batch: Batch) -> int:
    """How many terms the model's loss is the mean of."""
    causal = recipe.architecture == PRETRAINED or _ARCHITECTURES[recipe.architecture][0] == _CAUSAL
    return int((batch["labels"][..., int(causal) :] != IGNORED).sum())


@cache
def _tokens(pretrained: bool) -> Tensor:
    if pretrained:
        return torch.tensor(transformers.AutoTokenizer.from_pretrained(PRETRAINED)(_TEXT).input_ids)
    return torch.tensor(list(_TEXT.encode()))
