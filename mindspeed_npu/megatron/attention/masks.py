"""Megatron's attention masks, which are true where a query may not see a key, and its packed sequences."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage

from mindspeed_npu.attention.checks import holds_integers
from mindspeed_npu.megatron.protocols.layers import PackedSeqParams


@dataclass
class _Finding:
    view: tuple[object, ...]
    is_causal: bool
    askers: WeakSet[torch.nn.Module] = field(default_factory=WeakSet)


# By storage, since a recompute gets the mask as another tensor.
_findings: WeakKeyDictionary[UntypedStorage, _Finding] = WeakKeyDictionary()


def is_plainly_causal(mask: Tensor, length: int, asker: torch.nn.Module) -> bool:
    """Whether `mask` hides exactly the future, which the kernels do without a mask, and in half the time.

    The answer waits for the device, so the layers of one pass share it. A layer that asks again starts a new pass:
    a broadcast, for one, refills a tensor and leaves no trace.
    """
    if mask.shape[-2:] != (length, length):
        return False
    view = mask.shape, mask.stride(), mask.storage_offset(), mask.is_inference() or mask._version
    finding = _findings.get(mask.untyped_storage())
    if finding is None or finding.view != view or asker in finding.askers:
        positions = torch.arange(length, dtype=torch.int32, device=mask.device)
        future = positions > positions[:, None]
        finding = _findings[mask.untyped_storage()] = _Finding(view, bool((mask == future).all()))
    finding.askers.add(asker)
    return finding.is_causal


def documents_in(attention_mask: Tensor | None) -> Tensor | None:
    """The mask, if it is no mask but the number of each token's document: integers [batch, whole sequence]."""
    is_numbers = attention_mask is not None and attention_mask.dim() == 2 and holds_integers(attention_mask)
    return attention_mask if is_numbers else None


def documents_of_packing(packing: PackedSeqParams, tokens: int) -> Tensor:
    """Document numbers [1, tokens] for Megatron's `PackedSeqParams`. Reading its lengths waits for the device.

    Padding counts as part of its sequence. It comes last, so no real token sees it.
    """
    if packing.qkv_format != "thd":
        raise ValueError(f"packed_seq_params must have the format thd, not {packing.qkv_format}")
    of_queries, of_keys = (_boundaries(packing, side) for side in ("q", "kv"))
    starts = of_queries.cpu().long()
    is_shared = of_keys is of_queries or torch.equal(of_keys.cpu().long(), starts)
    if not is_shared or starts[0] != 0 or starts[-1] != tokens or (starts.diff() < 0).any():
        raise ValueError(f"packed_seq_params needs equal cu_seqlens_q and cu_seqlens_kv that rise from 0 to {tokens}")
    return torch.repeat_interleave(starts.diff())[None]


def _boundaries(packing: PackedSeqParams, side: str) -> Tensor:
    padded: Tensor | None = getattr(packing, f"cu_seqlens_{side}_padded")
    return getattr(packing, f"cu_seqlens_{side}") if padded is None else padded
