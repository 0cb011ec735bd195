"""`--use-flash-attn`: Megatron's core attention, computed without keeping its scores.

Shapes: S queries, K keys, B samples, N heads, G query groups, D features of a head.
"""

import logging
from contextlib import nullcontext
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from mindspeed_npu.backends import attention as kernels
from mindspeed_npu.megatron.attention.masks import is_plainly_causal, visible_in_window
from mindspeed_npu.megatron.flags import spell

_FLAG = spell("use_flash_attn")


def adapt(core_attention: torch.nn.Module) -> None:
    """Turns a built `DotProductAttention` into ours. It has no state that differs, so checkpoints stay the same."""
    if isinstance(core_attention, DotProductAttention):
        core_attention.__class__ = _flashing(core_attention.__class__)
    else:
        _warn_foreign(type(core_attention).__name__)


class FlashAttention(DotProductAttention):  # type: ignore[misc]
    """Stock's formula, scale, masks and random streams. It also takes packed sequences, which stock refuses."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """`query` [S, B, N, D] and `key` and `value` [K, B, G, D] give [S, B, N * D]. Packed, they have no axis B."""
        if attention_bias is not None:
            raise ValueError(f"{_FLAG} takes no attention_bias")
        if attention_mask is not None and attention_mask.dtype != torch.bool:
            raise ValueError(f"{_FLAG} needs an attention_mask of bool, not {attention_mask.dtype}")
        # Under sequence parallelism the whole block runs on the tensor-parallel generator already.
        forks = self._dropout > 0 and not self.config.sequence_parallel
        with get_cuda_rng_tracker().fork() if forks else nullcontext():
            if packed_seq_params is None:
                return self._attend(query, key, value, attention_mask)
            lengths = self._packed_lengths(query, attention_mask, packed_seq_params)
            sequences = zip(*(each.unsqueeze(1).split(lengths) for each in (query, key, value)), strict=True)
            return torch.cat([self._attend(q, k, v, None) for q, k, v in sequences])

    @property
    def _dropout(self) -> float:
        return self.attention_dropout.p if self.attention_dropout.training else 0.0

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        visible, causal = self._visibility(query, key, mask)
        # Stock divides its scale by the layer's number and leaves it to the softmax to multiply by it again.
        scale = self.softmax_scale * (self.scale_mask_softmax.scale or 1)
        # A view would keep the whole output of the QKV projection for backward.
        query, key, value = (each.contiguous().permute(1, 2, 0, 3) for each in (query, key, value))
        context = kernels.attend(query, key, value, visible, causal, scale, self._dropout)
        return context.permute(2, 0, 1, 3).flatten(2).contiguous()

    def _visibility(self, query: Tensor, key: Tensor, mask: Tensor | None) -> tuple[Tensor | None, bool]:
        """Which keys each query sees: a mask, or whether it is those up to its own position."""
        queries, keys = len(query), len(key)
        has_own_mask = mask is not None and not (queries == keys and is_plainly_causal(mask, keys, self))
        if window := getattr(self.scale_mask_softmax, "window_size", None):
            if has_own_mask:
                raise ValueError(f"{_FLAG} takes {spell('window_size')} only with a plain causal mask")
            return visible_in_window(queries, keys, window, query.device), False
        if mask is not None and has_own_mask:
            visible = ~mask[(None,) * (4 - mask.dim())]
            return visible.expand(-1, -1, queries, keys), False
        # A single query is the last of its sequence, and sees every key.
        causal = mask is not None or (self.attn_mask_type == AttnMaskType.causal and queries > 1)
        if causal and queries != keys:
            raise ValueError(f"{_FLAG} needs an attention_mask for {queries} queries on {keys} keys")
        return None, causal

    def _packed_lengths(self, query: Tensor, mask: Tensor | None, packing: Any) -> list[int]:
        """Padding counts as part of its sequence. It comes last, so no real token sees it."""
        if packing.qkv_format != "thd" or self.attn_mask_type != AttnMaskType.causal:
            raise ValueError(f"{_FLAG} takes packed sequences only in the format thd, and for causal attention")
        if mask is not None and not is_plainly_causal(mask, len(query), self):
            raise ValueError(f"{_FLAG} takes packed sequences only with a plain causal mask, or none")
        starts, key_starts = (_boundaries(packing, side) for side in ("q", "kv"))
        lengths = [end - start for start, end in pairwise(starts)]
        if starts != key_starts or starts[0] != 0 or starts[-1] != len(query) or min(lengths) < 0:
            raise ValueError(f"{_FLAG} needs equal cu_seqlens_q and cu_seqlens_kv that rise from 0 to {len(query)}")
        return [length for length in lengths if length]


def _boundaries(packing: Any, side: str) -> list[int]:
    padded = getattr(packing, f"cu_seqlens_{side}_padded")
    return list((getattr(packing, f"cu_seqlens_{side}") if padded is None else padded).tolist())


@cache
def _flashing(stock: type) -> type:
    """Puts ours just above `DotProductAttention` in a class's ancestry, so that a script's own `forward` still runs."""
    if stock is DotProductAttention:
        return FlashAttention
    return stock if issubclass(stock, FlashAttention) else type(stock.__name__, (stock, FlashAttention), {})


@cache
def _warn_foreign(name: str) -> None:
    logging.getLogger("mindspeed_npu").warning("%s leaves the spec's own core attention, %s, as it is", _FLAG, name)
