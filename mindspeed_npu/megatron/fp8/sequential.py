"""Runs the linears of Megatron's sequential experts on 8-bit operands."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from mindspeed_npu.experts.linear import Projection
from mindspeed_npu.matmuls import DenseFactory


def quantize_linears(experts: Any, new_factory: Callable[[], DenseFactory]) -> None:
    """Gives each stock linear a factory. Parameters and checkpoints stay as they are."""
    for linear in list(experts.modules()):
        # A subclass may compute something else.
        if type(linear) in (ColumnParallelLinear, RowParallelLinear) and linear.is_expert and linear.skip_bias_add:
            linear.start_matmuls = new_factory()
            linear.forward = partial(_forward, linear)


def _forward(linear: Any, input_: Tensor) -> tuple[Tensor, Tensor | None]:
    # An expert's linear leaves all communication to the dispatcher, and its bias to the MLP.
    fused = linear.gradient_accumulation_fusion
    return Projection(linear.weight, linear.start_matmuls(), into_main_grad=fused)(input_), linear.bias
