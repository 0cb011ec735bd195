"""Megatron's MoE layer and its parts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.nn import Module


class ExpertGroups(Protocol):
    """The experts' part of a `ProcessGroupCollection`. To Megatron, no group is a group of one."""

    ep: ProcessGroup
    expt_tp: ProcessGroup | None
    tp_ep: ProcessGroup
    expt_dp: ProcessGroup


class Experts(Protocol):
    ep_group: ProcessGroup
    tp_group: ProcessGroup | None


class Counts(Protocol):
    """The rows for each rank, in a tensor or an array."""

    def tolist(self) -> list[int]: ...


class Dispatcher(Protocol):
    """`MoETokenDispatcher`."""

    shared_experts: Module | None

    def set_shared_experts(self, shared_experts: Module) -> None: ...


class MoELayer(Protocol):
    num_local_experts: int
    local_expert_indices: list[int]
    experts: Experts
    token_dispatcher: Dispatcher
    use_shared_expert: bool
    shared_expert_overlap: bool
    shared_experts: Module
