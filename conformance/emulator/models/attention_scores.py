"""What fused attention does to its scores before the softmax: position bias, and masks."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from conformance.emulator.models.limits import Limits

_limits = Limits("npu_fusion_attention")
_UNLIMITED = 2**31 - 1
_COMPRESSED = (2048, 2048)


@cache
def _future() -> Tensor:
    return torch.ones(_COMPRESSED, dtype=torch.bool).triu_(1)


def _words(mask: Tensor) -> Tensor:
    """Eight elements at a time compare much faster."""
    return (mask.clone() if mask.storage_offset() % 8 else mask).contiguous().view(torch.int64)


def check_mask(q: Tensor, k: Tensor, layout: str, options: dict[str, Any]) -> None:
    mask, mode = options.get("atten_mask"), options.get("sparse_mode", 0)
    if mask is None:
        return
    _limits.dtype("atten_mask", mask, (torch.bool, torch.uint8))
    _limits.unmodelled(**{f"sparse_mode {mode}": mode > 4, "TND and a whole mask": layout == "TND" and mode < 2})
    if mode >= 2:
        _limits.shape(f"atten_mask in sparse_mode {mode}", mask, _COMPRESSED)
        is_future = torch.equal(_words(mask.bool()), _words(_future()))
        _limits.require(is_future, "the compressed mask must be true above the diagonal only")
    else:
        fits = mask.shape[:-2] in ((), (1, 1), (len(q), 1), q.shape[:2]) and mask.shape[-2:] == (q.shape[2], k.shape[2])
        _limits.require(fits, f"atten_mask must be SS, 11SS, B1SS or BNSS, not {tuple(mask.shape)}")


def hidden_keys(shape: torch.Size, options: dict[str, Any]) -> Tensor:
    """True where a query may not see a key. Without a mask, the mode counts for nothing."""
    mask, mode, (queries, keys) = options.get("atten_mask"), options.get("sparse_mode", 0), shape[-2:]
    if mask is None:
        return torch.zeros(1, keys, dtype=torch.bool)
    if mode == 1:
        return torch.as_tensor(mask != 0)
    # Modes 3 and 4 align the last query with the last key, and the others the first with the first.
    ahead = torch.arange(keys) - torch.arange(queries).unsqueeze(1) - (keys - queries if mode >= 3 else 0)
    if mode in (2, 3):
        return ahead > 0
    outside = (ahead > options.get("next_tockens", _UNLIMITED)) | (-ahead > options.get("pre_tockens", _UNLIMITED))
    return outside if mode == 4 else torch.as_tensor(outside | (mask != 0))


def biased(product: Tensor, scale: float, dtype: torch.dtype, options: dict[str, Any]) -> Tensor:
    """Scaled, with `pse`: a bias after (type 0) or before (1) the scale, or ALiBi's slopes (2, and 3 for roots)."""
    pse, kind, (batch, heads, queries, keys) = options.get("pse"), options.get("pse_type", 1), product.shape
    if pse is None:
        return product * scale
    if kind >= 2:
        _limits.dtype("pse, which holds slopes,", pse, (torch.float32,))
        _limits.require(pse.shape in ((heads,), (batch, heads)), f"slopes must be N or BN, not {tuple(pse.shape)}")
        first_query, first_key = ((options.get(name) or [0])[0] for name in ("q_start_idx", "kv_start_idx"))
        distance = (torch.arange(keys) + first_key - torch.arange(queries).unsqueeze(1) - first_query).abs()
        return torch.as_tensor(product * scale - pse[..., None, None] * (distance.sqrt() if kind == 3 else distance))
    _limits.dtype("pse", pse, (dtype,))
    _limits.unmodelled(**{"a compressed pse": pse.dim() == 4 and pse.shape[2] == 1024 < queries})
    shapes = ((batch, heads, queries, keys), (batch, heads, 1, keys), (1, heads, queries, keys))
    _limits.require(pse.shape in shapes, f"pse must be BNSS, BN1S or 1NSS, not {tuple(pse.shape)}")
    return torch.as_tensor((product + pse) * scale if kind == 1 else product * scale + pse)
