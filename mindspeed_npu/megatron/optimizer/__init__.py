"""Aliased masters, compressed moments, swapped state and safe checkpoints for Megatron's optimizers."""

from mindspeed_npu.megatron.optimizer.subclasses import adapt_optimizer
from mindspeed_npu.megatron.optimizer.table import patches

__all__ = ["adapt_optimizer", "patches"]
