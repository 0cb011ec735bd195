"""Reads the `state_dict()` of MindSpeed-LLM's latent attention and MTP, which hold the same values in other places."""

from typing import Any

import torch
from megatron.core import parallel_state

from mindspeed_npu.megatron.protocols.layers import GPT, LatentAttention

State = dict[str, Any]

# Under its --mla-mm-split, the two parts of each head's rows.
_PARTS = {"linear_q_up_proj": ("linear_qk_nope", "linear_qk_rope"), "linear_kv_up_proj": ("linear_kv_nope", "linear_v")}


def adapt_latent(attention: LatentAttention) -> None:
    attention.register_load_state_dict_pre_hook(_convert_latent)
    _mark(attention.linear_kv_down_proj.weight, "mindspeed_llm_spec")


def adapt_mtp(model: GPT) -> None:
    model.register_load_state_dict_pre_hook(_convert_mtp)
    _mark(model.mtp.layers[0].eh_proj.weight, "mtp_variant")


def _mark(param: torch.Tensor, option: str) -> None:
    """MindSpeed-LLM's optimizer state is stored by position in another order, and must be refused."""
    vars(param).update(reordered_by=option)


def _take(state: State, module: str) -> Any:
    state.pop(f"{module}._extra_state", None)
    return state.pop(f"{module}.weight")


def _convert_latent(attention: LatentAttention, state: State, prefix: str, *_: object) -> None:
    config = attention.config
    if f"{prefix}linear_qkv.weight" in state:
        # Both down-projections, whole on every TP rank. If a size is wrong, torch then names it.
        both, rows = _take(state, f"{prefix}linear_qkv"), config.kv_lora_rank + config.qk_pos_emb_head_dim
        query = "linear_q_down_proj" if config.q_lora_rank else "linear_q_proj"
        for name, whole in ((query, both[:-rows]), ("linear_kv_down_proj", both[-rows:])):
            shares = whole.tensor_split(config.tensor_model_parallel_size)
            state[f"{prefix}{name}.weight"] = shares[parallel_state.get_tensor_model_parallel_rank()]
    heads = attention.num_attention_heads_per_partition
    for name, parts in _PARTS.items():
        if all(f"{prefix}{part}.weight" in state for part in parts):
            by_head = [_take(state, prefix + part).unflatten(0, (heads, -1)) for part in parts]
            state[f"{prefix}{name}.weight"] = torch.cat(by_head, dim=1).flatten(0, 1)


def _convert_mtp(model: GPT, state: State, prefix: str, *_: object) -> None:
    moves = {"final_layernorm.": "decoder.final_layernorm."}
    for index, layer in enumerate(model.mtp.layers):
        moves[f"mtp.final_layernorms.{index}."] = f"mtp.layers.{index}.final_layernorm."
        if hasattr(layer, "mtp_model_layer"):
            moves[f"mtp.layers.{index}.transformer_layer."] = f"mtp.layers.{index}.mtp_model_layer."
    for old, new in moves.items():
        for key in [key for key in state if key.startswith(prefix + old)]:
            value = state.pop(key)
            # Its final norm is TransformerEngine's, which has this entry, and torch's has not.
            if key != f"{prefix}{old}_extra_state":
                state[prefix + new + key.removeprefix(prefix + old)] = value
