"""Changes that only round differently. A change's seeds take its recipes in turn."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import mindspeed_npu
import mindspeed_ref
from tools.score_compare.edits import forward, recompute, together
from tools.score_compare.models import SMOL, Recipe, cast
from tools.score_compare.training import LEARNING_RATE, Edit, Run, groups


@dataclass(frozen=True)
class Legal:
    name: str
    recipes: tuple[Recipe, ...]
    edit: Edit
    # Applied to both runs.
    setup: tuple[Edit, ...] = ()


def _in_halves(module: Any, x: Tensor) -> Tensor:
    """Rounds two partial sums and adds them, as two tensor-parallel ranks do."""
    result: Tensor
    if isinstance(module, nn.Conv2d):
        pairs = zip(x.chunk(2, dim=1), module.weight.chunk(2, dim=1), strict=True)
        result = torch.add(*(nn.functional.conv2d(*pair, None, module.stride, module.padding) for pair in pairs))
        return result if module.bias is None else result + module.bias.view(-1, 1, 1)
    weight = module.weight if isinstance(module, Conv1D) else module.weight.T
    result = torch.add(*map(torch.matmul, x.chunk(2, dim=-1), weight.chunk(2)))
    return result if module.bias is None else result + module.bias.to(result.dtype)


def _split_sums(run: Run) -> None:
    for module in run.model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d | Conv1D):
            vars(module)["forward"] = partial(_in_halves, module)


def _eager_attention(run: Run) -> None:
    if run.recipe.architecture != "resnet":
        run.model.set_attn_implementation("eager")


def _experts(name: str) -> Edit:
    return lambda run: run.model.set_experts_implementation(name)


def _optimizer(kind: Any, **options: object) -> Edit:
    return lambda run: setattr(run, "optimizer", kind(groups(run.model.parameters()), lr=LEARNING_RATE, **options))


def _fused_norm(module: Any, x: Tensor) -> Tensor:
    return nn.functional.rms_norm(x, x.shape[-1:], module.weight, module.variance_epsilon)


def _fused_mlp(module: Any, x: Tensor) -> Tensor:
    """Calls none of the three linear layers whose weights it uses."""
    tokens = x.flatten(0, 1)
    w1 = torch.cat((module.gate_proj.weight, module.up_proj.weight)).T[None]
    return mindspeed_npu.grouped_mlp(tokens, w1, module.down_proj.weight.T[None], torch.tensor([len(tokens)])).view_as(
        x
    )


def _grouped_experts(module: Any, tokens: Tensor, chosen: Tensor, probs: Tensor) -> Tensor:
    order = chosen.flatten().argsort(stable=True)
    rows, counts = order // chosen.shape[1], chosen.flatten().bincount(minlength=module.num_experts)
    weights = module.gate_up_proj.mT, module.down_proj.mT
    results = mindspeed_npu.grouped_mlp(tokens[rows], *weights, counts, probs.flatten()[order].to(tokens.dtype))
    return torch.zeros_like(tokens).index_add(0, rows, results)


# Stands for another device: nearly every module rounds differently.
ROUNDING = together(_split_sums, _eager_attention)


def _recipes(*architectures: str, **options: Any) -> tuple[Recipe, ...]:
    plain = [Recipe(name, padded=name == "bert", **options) for name in architectures]
    return (*plain, *(replace(recipe, stock_weights=True) for recipe in plain))


_SPARSE = _recipes("qwen3_moe", "mixtral")
_TRANSFORMERS = _recipes("llama", "qwen3_moe", "bert", "t5", "vit")
_FP32 = _recipes("llama", "qwen3_moe", "gemma2", "bert", "vit", dtype=torch.float32)

LEGAL = (
    Legal("eager attention for sdpa", _TRANSFORMERS, _eager_attention),
    Legal("grouped experts", _SPARSE, _experts("grouped_mm")),
    Legal("batched experts, eager attention", _SPARSE, together(_experts("batched_mm"), _eager_attention)),
    Legal("sums in halves, eager attention", _recipes("gpt2", "qwen3_moe", "gemma2", "resnet", "t5"), ROUNDING),
    Legal("sums in halves, eager attention, fp32", _FP32, ROUNDING),
    Legal("fused AdamW", _TRANSFORMERS, _optimizer(torch.optim.AdamW, fused=True)),
    Legal("recomputation", _recipes("gpt2", "qwen3_moe"), recompute()),
    Legal("two microbatches", _TRANSFORMERS, lambda run: setattr(run, "microbatches", 2)),
    Legal("autocast for fp32", _FP32, lambda run: setattr(run, "autocast", True)),
    Legal("bf16 for fp32", _FP32, lambda run: cast(run.model, torch.bfloat16)),
    Legal("fused norms and our MLP", _recipes("llama"),
          together(forward("*norm", _fused_norm), forward("*.mlp", _fused_mlp))),
    Legal("our experts and optimizer", _SPARSE,
          together(forward("*.experts", _grouped_experts), _optimizer(mindspeed_npu.MasterAdamW)),
          setup=(_optimizer(mindspeed_ref.MasterAdamW),)),
)  # fmt: skip
IN_PRETRAINED = (Legal("sums in halves, eager attention", (SMOL,), ROUNDING),)
