"""The other half of `--use-ascend-mc2`: the projections that close attention and the dense MLP."""

from megatron.core.tensor_parallel.layers import RowParallelLinear
from torch import Tensor

from mindspeed_npu.layernorm_linear.row import row_linear
from mindspeed_npu.megatron import versions


class OverlappedRowParallelLinear(RowParallelLinear):  # type: ignore[misc]
    """Stock's layer under sequence parallelism, with each collective fused into the matmul beside it."""

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        y = row_linear(input_, self.weight, versions.tp_group_of(self), self.gradient_accumulation_fusion)
        if self.skip_bias_add or self.bias is None:
            return y, self.bias
        return y + self.bias, None
