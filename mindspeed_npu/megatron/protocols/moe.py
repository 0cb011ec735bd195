"""Megatron's MoE layer and its parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

from mindspeed_npu.megatron.protocols.config import Config

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.nn import Module


class ExpertGroups(Protocol):
    """The experts' part of a `ProcessGroupCollection`."""

    ep: ProcessGroup
    expt_tp: ProcessGroup | None
    tp_ep: ProcessGroup
    expt_dp: ProcessGroup


class Router(Protocol):
    """`TopKRouter`."""

    config: Config
    layer_number: int
    calculate_per_token_loss: bool
    tp_group: ProcessGroup
    cp_group: ProcessGroup
    tp_cp_group: ProcessGroup
    attach_and_log_load_balancing_loss: Callable[..., Tensor]


class SharedExperts(Protocol):
    """`SharedExpertMLP`."""

    config: Config
    gate_weight: Tensor


class Experts(Protocol):
    ep_group: ProcessGroup
    tp_group: ProcessGroup | None

    def parameters(self) -> Iterator[Tensor]: ...


class Counts(Protocol):
    """The rows for each rank, in a tensor or an array."""

    def tolist(self) -> list[int]: ...


class Dispatcher(Protocol):
    """`MoETokenDispatcher`."""

    shared_experts: Module | None

    def set_shared_experts(self, shared_experts: Module) -> None: ...


class MoELayer(Protocol):
    config: Config
    num_local_experts: int
    local_expert_indices: list[int]
    router: Module
    experts: Experts
    token_dispatcher: Dispatcher
    use_shared_expert: bool
    shared_expert_overlap: bool
    shared_experts: Module
