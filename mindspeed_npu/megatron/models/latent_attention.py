"""Repairs two gradients of Megatron's multi-latent attention under tensor parallelism, and names its norms."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeGuard

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor

from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.layers import Attention, LatentAttention
from mindspeed_npu.megatron.protocols.specs import LayerSubmodules
from mindspeed_npu.megatron.versions import specs


def patches() -> list[Patch]:
    return [
        wrap(
            "megatron.core.transformer.multi_latent_attention",
            "gather_from_tensor_model_parallel_region",
            summing_shared_key,
            "every head reads the rotary key, but its gradient comes from one TP rank's heads alone",
        )
    ]


def is_latent(attention: Attention) -> TypeGuard[LatentAttention]:
    return isinstance(attention, MLASelfAttention)


def adapt_submodules(submodules: LayerSubmodules, config: Config, options: Options) -> LayerSubmodules:
    """Stores each norm under the key that it has when fused, as Megatron's other local spec does."""
    attention = submodules.self_attention
    # Stock Megatron cannot build this pair, so no checkpoint has other keys for it.
    if specs.class_of(attention) is not MLASelfAttention or (
        specs.submodules_of(attention).core_attention is not DotProductAttention
    ):
        return submodules
    keys = {
        "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
        "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
    }
    if specs.class_of(submodules.mlp) is MLP:
        keys["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"
    return replace(submodules, sharded_state_dict_keys_map={**keys, **submodules.sharded_state_dict_keys_map})


def adapt(attention: LatentAttention) -> None:
    config = attention.config
    if (ranks := config.tensor_model_parallel_size) == 1:
        return
    attention.linear_kv_down_proj.register_forward_hook(partial(_mark_key, config.qk_pos_emb_head_dim))
    norm = getattr(attention, "q_layernorm", IdentityOp())
    if config.qk_layernorm and not config.sequence_parallel:
        # Megatron sums over TP whatever has this name, though each rank has the whole gradient.
        for param in norm.parameters():
            param.register_hook(partial(torch.div, other=ranks))


def _mark_key(width: int, linear: torch.nn.Module, args: object, output_and_bias: tuple[Tensor, Tensor | None]) -> None:
    """For `summing_shared_key`, which sees only the tensor."""
    vars(output_and_bias[0]).update(shared_key_width=width)


def summing_shared_key(gather: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(part: Tensor, *args: object, **kwargs: object) -> Tensor:
        whole = gather(part, *args, **kwargs)
        if whole.requires_grad and (width := getattr(part, "shared_key_width", 0)):
            group = parallel_state.get_tensor_model_parallel_group()
            whole.register_hook(partial(_sum_last_columns, width, group))
        return whole

    return call


def _sum_last_columns(width: int, group: dist.ProcessGroup, grad: Tensor) -> Tensor:
    key = grad[..., -width:].clone(memory_format=torch.contiguous_format)
    dist.all_reduce(key, group=group)
    return torch.cat([grad[..., :-width], key], dim=-1)
