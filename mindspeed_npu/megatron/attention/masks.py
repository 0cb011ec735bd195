"""Megatron's attention masks, which are true where a query may not see a key."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage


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


def visible_in_window(queries: int, keys: int, window: Sequence[int], device: torch.device) -> Tensor:
    """[1, 1, queries, keys], true from `window[0]` keys before a query to `window[1]` after it."""
    positions = torch.arange(keys, dtype=torch.int32, device=device)
    own = positions[keys - queries :, None]
    return ((positions >= own - window[0]) & (positions <= own + window[1]))[None, None]
