"""Megatron's datasets."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Tokenizer(Protocol):
    vocab_size: int


class DatasetConfig(Protocol):
    """`GPTDatasetConfig`."""

    tokenizer: Tokenizer
    create_attention_mask: bool
    reset_attention_mask: bool
    reset_position_ids: bool


class DatasetBuilder(Protocol):
    """`BlendedMegatronDatasetBuilder`."""

    cls: type
    config: DatasetConfig
    is_built_on_rank: Callable[[], bool]


class Dataset(Protocol):
    """`GPTDataset`."""

    masks_and_position_ids_are_cached: bool
    cached_loss_mask: Tensor
