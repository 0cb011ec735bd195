"""Megatron's core attention, with packed sequences, windows and MLA's widths, and under `--use-flash-attn` no scores.

Shapes: S queries, K keys, B samples, N heads, G query groups, D and V features of a head.
"""

from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from typing import NamedTuple

import torch
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from mindspeed_npu.attention import attend, sight_of
from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.attention.masks import documents_in, documents_of_packing, is_plainly_causal
from mindspeed_npu.megatron.flags import spell
from mindspeed_npu.megatron.flags.attention import window_of
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.layers import PackedSeqParams

__all__ = ["attending", "building", "documents_in", "dropout_of", "scale_of"]


class _Seen(NamedTuple):
    """The arguments of `attend` that say which keys a query sees."""

    causal: bool
    window: tuple[int, int] | None
    documents: Tensor | None
    mask: Tensor | None


def building(init: Function) -> Function:
    """Adds `flash`, and `window`: None, or how many keys this layer sees before and after a query's own."""

    def build(
        core: DotProductAttention,
        config: Config,
        *args: object,
        k_channels: int | None = None,
        v_channels: int | None = None,
        **kwargs: object,
    ) -> None:
        # Megatron 0.12 refuses a window, and later releases let it replace any mask. The values' width needs no note.
        plain = copy(config)
        plain.window_size, plain.kv_channels = None, k_channels or config.kv_channels
        init(core, plain, *args, **kwargs)
        options = active.options()
        core.config, core.flash = config, options.use_flash_attn
        core.window = window_of(options, config, core.layer_number, is_self=core.attention_type != "cross")

    return build


def attending(forward: Callable[..., Tensor]) -> Function:
    def call(
        core: DotProductAttention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        """`query` [S, B, N, D], `key` [K, B, G, D] and `value` [K, B, G, V] give [S, B, N * V].

        With `packed_seq_params` they may lack the axis B, and the result then does too.
        """
        if packed_seq_params is not None and query.dim() == 3:
            q, k, v = (each.unsqueeze(1) for each in (query, key, value))
            return call(core, q, k, v, attention_mask, attn_mask_type, attention_bias, packed_seq_params).squeeze(1)
        # A model may be older than `enable()`.
        if getattr(core, "flash", False):
            if attention_bias is not None:
                raise ValueError(f"{spell('use_flash_attn')} takes no attention_bias")
            return _flash(core, query, key, value, _seen(core, query, key, attention_mask, packed_seq_params))
        if getattr(core, "window", None) or packed_seq_params is not None or documents_in(attention_mask) is not None:
            seen = _seen(core, query, key, attention_mask, packed_seq_params)
            attention_mask = sight_of(query, key, *seen).hidden(len(query), len(key), query.device)
            # That kernel ignores the mask of a causal layer.
            core.scale_mask_softmax.scaled_masked_softmax_fusion = False
        # Stock takes the values for as wide as the keys. MLA's are narrower, but Megatron 0.19 pads them if packed.
        core.hidden_size_per_partition = query.shape[2] * value.shape[3]
        return forward(core, query, key, value, attention_mask, attn_mask_type, attention_bias)

    return call


def scale_of(core: DotProductAttention) -> float:
    """Stock divides its scale by the layer's number, and leaves it to the softmax to multiply by it again."""
    return float(core.softmax_scale * (core.scale_mask_softmax.scale or 1))


def dropout_of(core: DotProductAttention) -> float:
    return float(core.attention_dropout.p) if core.attention_dropout.training else 0.0


def _flash(core: DotProductAttention, query: Tensor, key: Tensor, value: Tensor, seen: _Seen) -> Tensor:
    dropout = dropout_of(core)
    # Under sequence parallelism the whole block runs on the tensor-parallel generator already.
    with get_cuda_rng_tracker().fork() if dropout and not core.config.sequence_parallel else nullcontext():
        return attend(query, key, value, **seen._asdict(), scale=scale_of(core), dropout=dropout).flatten(2)


def _seen(
    core: DotProductAttention, query: Tensor, key: Tensor, mask: Tensor | None, packing: PackedSeqParams | None
) -> _Seen:
    queries, keys, window = len(query), len(key), getattr(core, "window", None)
    causal = core.attn_mask_type == AttnMaskType.causal
    if (documents := documents_in(mask)) is not None:
        causal, mask = True, None
    elif mask is not None:
        if mask.dtype != torch.bool:
            raise ValueError(f"attention_mask must be bool, or document numbers [batch, sequence], not {mask.dtype}")
        causal = queries == keys and is_plainly_causal(mask, keys, core)
        mask = None if causal else mask[(None,) * (4 - mask.dim())].expand(-1, -1, queries, keys)
    # As in stock, a window takes the place of causality, even if it looks ahead.
    if window:
        causal = window[1] == 0
    elif causal and 1 < queries != keys:
        raise ValueError(f"causal attention needs an attention_mask for {queries} queries on {keys} keys")
    if packing is not None:
        if not causal or mask is not None or documents is not None:
            raise ValueError("packed_seq_params needs causal attention, with a plain causal attention_mask or none")
        documents = documents_of_packing(packing, queries)
    return _Seen(causal, window, documents, mask)
