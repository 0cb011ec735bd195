"""Aliased masters, compressed moments, swapped state and safe checkpoints for Megatron's optimizers."""

from torch.nn import Module

from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.optimizer.foreign.orders import name_parameters
from mindspeed_npu.megatron.optimizer.subclasses import adapt_optimizer
from mindspeed_npu.megatron.optimizer.table import patches

__all__ = ["adapt_layer", "adapt_optimizer", "patches"]


def adapt_layer(layer: Module, options: Options) -> None:
    name_parameters(layer)
