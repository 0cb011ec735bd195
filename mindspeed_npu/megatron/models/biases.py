"""`--add-dense-bias` and `--add-output-layer-bias`: zero biases, marked as Megatron's linear layers mark their own."""

import torch
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes

from mindspeed_npu.megatron.protocols.layers import ColumnLinear, Linear


def add_to_row(linear: Linear) -> None:
    if linear.bias is None:
        linear.bias = _zeros(linear, linear.output_size)
        vars(linear.bias).update(sequence_parallel=linear.sequence_parallel)
    elif not linear.bias.numel():
        raise ValueError(f"--add-dense-bias cannot add a bias to {type(linear).__name__}: use --transformer-impl local")


def add_to_column(linear: ColumnLinear) -> None:
    linear.bias = _zeros(linear, linear.output_size_per_partition)
    set_tensor_model_parallel_attributes(linear.bias, True, 0, 1)


def _zeros(linear: Linear, size: int) -> torch.nn.Parameter:
    # A tied output layer has no weight to take these from.
    device = "cpu" if linear.config.use_cpu_initialization else torch.cuda.current_device()
    bias = torch.nn.Parameter(torch.zeros(size, dtype=linear.config.params_dtype, device=device))
    vars(bias).update(allreduce=True)
    return bias
