"""Megatron's settings. A field that its checks fill in is typed as it is after them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Config(Protocol):
    """`TransformerConfig`."""

    num_layers: int
    hidden_size: int
    add_bias_linear: bool
    gated_linear_unit: bool
    activation_func: Callable[[Tensor], Tensor]

    params_dtype: torch.dtype
    perform_initialization: bool
    use_cpu_initialization: bool
    init_method: Callable[[Tensor], object]
    output_layer_init_method: Callable[[Tensor], object]

    tensor_model_parallel_size: int
    expert_model_parallel_size: int
    expert_tensor_parallel_size: int

    num_moe_experts: int | None
    moe_ffn_hidden_size: int
    moe_router_topk: int
    moe_apply_probs_on_input: bool
    moe_token_dispatcher_type: str

    fp8: str | None

    recompute_granularity: str | None
    recompute_modules: list[str]


class OptimizerConfig(Protocol):
    bf16: bool
    fp16: bool


class DDPConfig(Protocol):
    """`DistributedDataParallelConfig`."""

    bucket_size: int | None
