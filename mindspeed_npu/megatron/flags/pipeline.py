"""The flags of the layers' places in the pipeline."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mindspeed_npu.megatron.flags import FlagGroup

if TYPE_CHECKING:
    pass


@dataclass(frozen=True, kw_only=True)
class PipelineFlags(FlagGroup):
    pass
