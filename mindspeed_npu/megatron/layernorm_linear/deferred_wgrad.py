"""`defer_embedding_wgrad_compute` without apex and TransformerEngine."""

from collections import deque
from typing import Any

from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_npu.megatron.layernorm_linear.wgrad_accumulation import wgrad_gemm_accum_fp32
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.layers import ColumnLinear


def building_column(init: Function) -> Function:
    """Stock's layer appends its input to a buffer that only the output layer is given. The others get a sink."""

    def build(linear: ColumnLinear, *args: object, **kwargs: object) -> None:
        init(linear, *args, **kwargs)
        if linear.config.defer_embedding_wgrad_compute and linear.embedding_activation_buffer is None:
            linear.embedding_activation_buffer = deque(maxlen=0)

    return build


def drain(
    config: Config, inputs: list[Tensor], grads: list[Tensor], weight: Any, tp_group: ProcessGroup | None = None
) -> None:
    """Adds the deferred microbatches' gradients to `main_grad`, and empties both lists. A frozen weight has none."""
    if grads and hasattr(weight, "__fsdp_param__"):
        weight.main_grad = weight.get_main_grad()
    while grads:
        x = inputs.pop(0).detach()
        if config.sequence_parallel:
            x = gather_from_sequence_parallel_region(x, group=tp_group)
        wgrad_gemm_accum_fp32(x, grads.pop(0), weight.main_grad)
    inputs.clear()
