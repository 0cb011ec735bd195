"""The layer that stands where Megatron's specs put TransformerEngine's layer of the same name."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel.layers import ColumnParallelLinear
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Parameter

from mindspeed_npu.layernorm_linear.checks import check_arguments
from mindspeed_npu.layernorm_linear.norm import NormKind
from mindspeed_npu.layernorm_linear.observed import norm_then_linear
from mindspeed_npu.layernorm_linear.plan import LinearPlan, PlainMatmuls
from mindspeed_npu.matmuls import DenseFactory, restore_state, saved_state
from mindspeed_npu.megatron import active, fp8, versions
from mindspeed_npu.megatron.flags import refuse
from mindspeed_npu.megatron.flags.norm_linear import mc2_problems
from mindspeed_npu.megatron.protocols.checkpoints import Offsets
from mindspeed_npu.megatron.protocols.config import Config

_NORMS = {"LayerNorm": "layer", "RMSNorm": "rms"}


class LayerNormColumnParallelLinear(torch.nn.Module):
    """`config`'s norm, then a `ColumnParallelLinear` with the same arguments and the same initial values.

    Its parameters are TransformerEngine's, in that order: `layer_norm_weight`, `layer_norm_bias` for LayerNorm,
    `weight` and `bias`. It is no subclass of `ColumnParallelLinear`, or adapters would take its input for the matmul's.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: Config,
        init_method: Callable[[Tensor], object],
        gather_output: bool = False,
        bias: bool = True,
        skip_bias_add: bool = False,
        is_expert: bool = False,
        skip_weight_param_allocation: bool = False,
        tp_comm_buffer_name: str | None = None,
        tp_group: ProcessGroup | None = None,
        stride: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__()
        _refuse(
            gather_output=gather_output, is_expert=is_expert, skip_weight_param_allocation=skip_weight_param_allocation
        )
        if config.normalization not in _NORMS:
            raise ValueError(f"normalization must be LayerNorm or RMSNorm, not {config.normalization!r}")
        if tp_group is None and torch.distributed.is_initialized():
            tp_group = parallel_state.get_tensor_model_parallel_group(check_initialized=False)
        tp_size = 1 if tp_group is None else tp_group.size()
        if output_size % (tp_size * stride):
            raise ValueError(f"output_size is {output_size}, which {tp_size} ranks cannot share at stride {stride}")
        self.fuse_collectives = active.options().use_ascend_mc2
        refuse(mc2_problems(active.options(), tp_size, config.sequence_parallel))

        # Stock's constructor draws the weight, so it is stock's at any TP size. It would ask for apex to accumulate.
        plain = copy.copy(config)
        plain.gradient_accumulation_fusion = False
        stock = ColumnParallelLinear(
            input_size,
            output_size,
            config=plain,
            init_method=init_method,
            bias=bias,
            stride=stride,
            **versions.linear_keywords(tp_group),
        )
        self.config, self.tp_group = config, tp_group
        self.input_size, self.output_size = input_size, output_size
        self.skip_bias_add = skip_bias_add
        self.sequence_parallel: bool = stock.sequence_parallel
        self.gradient_accumulation_fusion: bool = config.gradient_accumulation_fusion
        self.normalization: str = config.normalization
        self.eps: float = config.layernorm_epsilon
        self.zero_centered_gamma: bool = config.layernorm_zero_centered_gamma
        # Megatron's own form of the flag reaches only the norms that stand alone.
        self.recompute_norm = config.recompute_granularity == "selective" and "layernorm" in config.recompute_modules
        self.start_matmuls: DenseFactory = fp8.dense_factory(config, active.options(), PlainMatmuls)

        self.layer_norm_weight = self._norm_parameter(stock.weight, 0 if self.zero_centered_gamma else 1)
        self.layer_norm_bias: Parameter | None
        self.register_parameter(
            "layer_norm_bias", self._norm_parameter(stock.weight, 0) if self.normalization == "LayerNorm" else None
        )
        self.weight: Parameter = stock.weight
        self.bias: Parameter | None
        self.register_parameter("bias", stock.bias)
        self.register_load_state_dict_pre_hook(_supply_extra_state)  # type: ignore[no-untyped-call]

    def _norm_parameter(self, like: Tensor, value: int) -> Parameter:
        parameter = Parameter(like.new_full((self.input_size,), value))
        # Megatron sums the gradients of the first mark over TP, and reduces those of the second over all of DP.
        vars(parameter).update(sequence_parallel=self.sequence_parallel, allreduce=True)
        # A stock layer has its norms before the blocks, which matters to optimizer state that is stored by position.
        vars(parameter).update(reordered_by="fused_norm_linear")
        return parameter

    def forward(
        self, x: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output, and the bias if `skip_bias_add` leaves it to the caller. The two hints are ignored."""
        # A residual stream may be wider than the parameters.
        x = x.to(self.weight.dtype) if isinstance(x, Tensor) and x.is_floating_point() else x
        added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        operands = (x, self.layer_norm_weight, self.layer_norm_bias, self.weight, added)
        norm = _NORMS[self.normalization]
        check_arguments(*operands, norm, self.eps, self.tp_group, self.sequence_parallel)
        plan = LinearPlan.over(
            self.tp_group,
            self.sequence_parallel,
            fuse_collectives=self.fuse_collectives,
            into_main_grad=self.gradient_accumulation_fusion,
            start_matmuls=self.start_matmuls,
        )
        kind = NormKind(norm == "layer", self.eps, self.zero_centered_gamma)
        return norm_then_linear(*operands, kind, plan, self.recompute_norm), returned

    def enable_recompute_norm(self) -> None:
        """From the next forward on, frees the norm's output and recomputes it in backward. No bit changes."""
        self.recompute_norm = True

    def disable_recompute_norm(self) -> None:
        """From the next forward on, keeps the norm's output."""
        self.recompute_norm = False

    def backward_dw(self) -> None:
        """Megatron calls this for postponed weight gradients, and this layer postpones none."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Stock's entries, with the weight and the bias sharded on axis 0, and the norm's parameters replicated."""
        metadata = dict(metadata or {})
        if "dp_cp_group" not in metadata:
            metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
        sharded: dict[str, Any] = ColumnParallelLinear.sharded_state_dict(self, prefix, sharded_offsets, metadata)
        return sharded

    def get_extra_state(self) -> object:
        """The history of 8-bit scales, if there is one. Stock layers have this entry too, so checkpoints cross."""
        return saved_state(self.start_matmuls)

    def set_extra_state(self, state: object) -> None:
        """Ignores what TransformerEngine keeps here."""
        restore_state(self.start_matmuls, state)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.output_size}, {self.normalization}, bias={self.bias is not None}"


def _refuse(**unsupported: bool) -> None:
    for name, value in unsupported.items():
        if value:
            raise ValueError(f"{name} must be False: LayerNormColumnParallelLinear does not support it")


def _supply_extra_state(module: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    state_dict.setdefault(f"{prefix}_extra_state")
