"""Norm + linear in Megatron: the layers, and how they get into a `TransformerLayer`."""

from typing import Any

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.layernorm_linear.column import LayerNormColumnParallelLinear
from mindspeed_npu.megatron.layernorm_linear.rms_norm import FusedRMSNorm
from mindspeed_npu.megatron.layernorm_linear.specs import adapt_layer, adapt_submodules
from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config

__all__ = ["FusedRMSNorm", "LayerNormColumnParallelLinear", "adapt_layer", "adapt_submodules", "patches"]


def patches() -> list[Patch]:
    return [
        wrap(
            "megatron.core.transformer.torch_norm:WrappedTorchNorm",
            "__new__",
            building_norm,
            "selects the fused RMSNorm",
        )
    ]


def building_norm(new: Function) -> Function:
    def build(cls: type, config: Config, *args: Any, **kwargs: Any) -> object:
        if active.options().use_fused_rmsnorm and config.normalization == "RMSNorm":
            return FusedRMSNorm(config, *args, **kwargs)
        return new(cls, config, *args, **kwargs)

    return build
