"""The flags of datasets and tokenizers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mindspeed_npu.megatron.flags import FlagGroup

if TYPE_CHECKING:
    pass


@dataclass(frozen=True, kw_only=True)
class DataFlags(FlagGroup):
    pass
