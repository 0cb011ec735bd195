"""Megatron's DDP wrapper with its buffers, and its optimizers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, TypeGuard

from mindspeed_npu.megatron.protocols.config import Config, DDPConfig, OptimizerConfig
from mindspeed_npu.megatron.protocols.layers import TorchModule

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.distributed import ProcessGroup, Work
    from torch.nn import Module


class Bucket(Protocol):
    param_data: Tensor
    grad_data: Tensor
    offset: int
    numel_unpadded: int


class BucketGroup(Protocol):
    ddp_config: DDPConfig
    buckets: list[Bucket]
    params: set[Tensor]
    param_gather_dispatched: bool
    param_gather_handle: Work | None


class Buffer(Protocol):
    """`_ParamAndGradBuffer`."""

    buckets: list[Bucket]
    params: list[Tensor]
    # Each parameter's start, end and bucket.
    param_index_map: dict[Tensor, tuple[int, int, int]]
    param_dtype: torch.dtype
    grad_dtype: torch.dtype
    numel: int
    numel_unpadded: int
    data_parallel_group: ProcessGroup


class DDP(TorchModule, Protocol):
    """`DistributedDataParallel`, around one chunk of the model."""

    config: Config
    ddp_config: DDPConfig
    module: Module
    buffers: list[Buffer]
    expert_parallel_buffers: list[Buffer]
    bucket_groups: list[BucketGroup]
    expert_parallel_bucket_groups: list[BucketGroup]
    # Ours, on the first chunk: this rank's copies of a tied embedding.
    tied_copies: Sequence[Tensor]

    def start_param_sync(self, *, force_sync: bool = False, force_dispatch: bool = False) -> None: ...


class Range(Protocol):
    start: int
    end: int


class BucketRanges(TypedDict):
    # Where this rank's shard of a parameter lies: "param" in the parameter, "gbuf_local" in the bucket's shard.
    param_map: dict[Tensor, dict[str, Range]]


class Optimizer(Protocol):
    """`MegatronOptimizer`."""

    config: OptimizerConfig
    optimizer: torch.optim.Optimizer
    is_stub_optimizer: bool
    param_groups: list[dict[str, Any]]
    step_with_ready_grads: Callable[[], bool]
    # Ours: "dense", "moe", or None for both.
    is_moe_param: str | None

    def get_parameters(self) -> list[Tensor]: ...
    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class Float16Optimizer(Optimizer, Protocol):
    """`Float16OptimizerWithFloat16Params`."""

    float16_groups: list[list[Tensor]]
    fp32_from_float16_groups: list[list[Tensor]]
    fp32_from_fp32_groups: list[list[Tensor]]


class DistOptimizer(Optimizer, Protocol):
    """`DistributedOptimizer`."""

    ddp_config: DDPConfig
    data_parallel_group: ProcessGroup
    model_chunks: list[DDP]
    buffers: list[Buffer]
    gbuf_ranges: list[dict[tuple[torch.dtype, torch.dtype], list[BucketRanges]]]
    model_param_group_index_map: dict[Tensor, tuple[int, int]]
    model_float16_groups: list[list[Tensor]]
    shard_fp32_from_float16_groups: list[list[Tensor]]

    def load_parameter_state_from_dp_zero(self, state_dict: object, *, update_legacy_format: bool) -> None: ...
    def _get_main_param_and_optimizer_states(self, model_param: Tensor) -> dict[str, Tensor]: ...
    def _set_main_param_and_optimizer_states(self, model_param: Tensor, tensors: dict[str, Tensor]) -> None: ...


class OptimizerChain(Optimizer, Protocol):
    """`ChainedOptimizer`."""

    chained_optimizers: list[Optimizer]
    model_chunks: list[DDP]


def is_float16(optimizer: Optimizer) -> TypeGuard[Float16Optimizer]:
    return hasattr(optimizer, "float16_groups")


def is_distributed(optimizer: Optimizer) -> TypeGuard[DistOptimizer]:
    return hasattr(optimizer, "gbuf_ranges")


def is_chain(optimizer: Optimizer) -> TypeGuard[OptimizerChain]:
    return hasattr(optimizer, "chained_optimizers")
