"""Norm + linear in Megatron: the layers, and how they get into a `TransformerLayer`."""

from collections.abc import Callable
from typing import Any

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.layernorm_linear.column import LayerNormColumnParallelLinear
from mindspeed_npu.megatron.layernorm_linear.rms_norm import FusedRMSNorm
from mindspeed_npu.megatron.layernorm_linear.specs import adapt_layer, adapt_submodules
from mindspeed_npu.megatron.patching import Patch, wrap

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


def building_norm(new: Callable[..., Any]) -> Callable[..., Any]:
    def build(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        if active.options().use_fused_rmsnorm and config.normalization == "RMSNorm":
            return FusedRMSNorm(config, *args, **kwargs)
        return new(cls, config, *args, **kwargs)

    return build
