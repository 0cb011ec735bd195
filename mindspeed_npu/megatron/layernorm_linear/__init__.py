"""Norm + linear in Megatron: the layers, and how they get into a `TransformerLayer`."""

from mindspeed_npu.megatron.layernorm_linear.column import LayerNormColumnParallelLinear
from mindspeed_npu.megatron.layernorm_linear.rms_norm import FusedRMSNorm
from mindspeed_npu.megatron.layernorm_linear.specs import adapt_layer, adapt_submodules

__all__ = ["FusedRMSNorm", "LayerNormColumnParallelLinear", "adapt_layer", "adapt_submodules"]
