"""Aliased masters, compressed moments, swapped state and safe checkpoints for Megatron's optimizers."""

from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.optimizer.foreign.orders import name_parameters
from mindspeed_npu.megatron.optimizer.subclasses import adapt_optimizer
from mindspeed_npu.megatron.optimizer.table import patches
from mindspeed_npu.megatron.protocols.layers import TorchModule

__all__ = ["adapt_layer", "adapt_optimizer", "patches"]


def adapt_layer(layer: TorchModule, options: Options) -> None:
    """Marks each parameter with its place in the layer, by which foreign optimizer state is ordered."""
    name_parameters(layer)
