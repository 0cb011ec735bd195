"""Translates between the two grouped weights and Megatron's checkpoints, which hold one [out, in] matrix an expert."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.utils import make_sharded_object_for_checkpoint
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Parameter

from mindspeed_npu.matmuls import GroupedFactory, restore_state, saved_state
from mindspeed_npu.megatron.protocols.checkpoints import Offsets, ReplicaId, Sharded
from mindspeed_npu.megatron.protocols.moe import Experts
from mindspeed_npu.megatron.versions import flattened
from mindspeed_npu.megatron.versions.moe import rank_in, size_of


class _Grouped(Experts, Protocol):
    """What is read here of a `GroupedExperts`."""

    dp_group: ProcessGroup
    num_local_experts: int
    halves: int
    weight1: Parameter
    weight2: Parameter
    shape1: tuple[int, int, int]
    shape2: tuple[int, int, int]
    start_fc1: GroupedFactory
    start_fc2: GroupedFactory


@dataclass(frozen=True)
class _Linear:
    """One projection of all local experts. A gated one has two halves, each sliced over TP on its own."""

    name: str
    parameter: str
    flat_shape: tuple[int, ...]
    stacked_shape: tuple[int, int, int]
    tp_axis: int
    halves: int
    gated: bool
    factory: GroupedFactory

    def join(self, matrices: list[Tensor]) -> Tensor:
        """Makes the parameter from its [out, in] matrices, whole or in halves, in order."""
        experts, inputs, outputs = self.stacked_shape
        return torch.cat(matrices).view(experts, outputs, inputs).mT.reshape(self.flat_shape)


@dataclass(frozen=True)
class _Placement:
    """Where this rank's experts lie in a checkpoint. A singleton checkpoint gives each its own key, not an index."""

    offsets: Offsets
    singleton: bool
    local_experts: range
    all_experts: int
    tp_rank: int
    tp_size: int

    def locate(self, stem: str, expert: int) -> tuple[str, Offsets]:
        if self.singleton:
            return f"{stem}{expert}.", self.offsets
        return stem, (*self.offsets, (len(self.offsets), expert, self.all_experts))

    def pieces(self, linear: _Linear, key: str, weight: Tensor, replica_id: ReplicaId) -> Iterator[Sharded]:
        # The optimizer passes its moments through here too, under keys with a longer stem.
        leaf = f"{linear.name}.weight"
        for expert, matrix in zip(self.local_experts, weight.detach().view(linear.stacked_shape).mT, strict=True):
            stem, offsets = self.locate(key.removesuffix(leaf), expert)
            for half, piece in enumerate(matrix.chunk(linear.halves)):
                if self.singleton and linear.halves == 2:
                    name, position = leaf + ("_w", "_v")[half], (self.tp_rank, self.tp_size)
                else:
                    name, position = leaf, (half * self.tp_size + self.tp_rank, linear.halves * self.tp_size)
                yield ShardedTensor.from_rank_offsets(
                    stem + name,
                    piece.contiguous(),
                    *offsets,
                    (len(offsets) + linear.tp_axis, *position),
                    replica_id=replica_id,
                    prepend_axis_num=len(offsets),
                )

    def factory(self, linear: _Linear, stem: str, weight: Tensor, dp_rank: int) -> ShardedTensorFactory:
        def build(key: str, tensor: Tensor, replica_id: ReplicaId, flattened_range: slice | None) -> object:
            if flattened_range is not None:
                return flattened.pieces(linear, self, key, tensor, replica_id, flattened_range)
            return list(self.pieces(linear, key, tensor, replica_id))

        def merge(loaded: list[Tensor] | dict[str, Any]) -> Tensor:
            return flattened.join(linear, loaded) if isinstance(loaded, dict) else linear.join(loaded)

        return ShardedTensorFactory(f"{stem}{linear.name}.weight", weight, build, merge, (0, 0, dp_rank))


def shard(experts: _Grouped, prefix: str, offsets: Offsets, singleton: bool) -> dict[str, Any]:
    """The sharded state of a `GroupedExperts`."""
    count, dp_rank = experts.num_local_experts, rank_in(experts.dp_group)
    first = rank_in(experts.ep_group) * count
    placement = _Placement(
        offsets=tuple(offsets),
        singleton=singleton,
        local_experts=range(first, first + count),
        all_experts=size_of(experts.ep_group) * count,
        tp_rank=rank_in(experts.tp_group),
        tp_size=size_of(experts.tp_group),
    )
    state, stem = {}, f"{prefix}experts."
    for linear in _linears(experts):
        state[prefix + linear.parameter] = placement.factory(linear, stem, getattr(experts, linear.parameter), dp_rank)
        # Empty without 8-bit scales, but SequentialMLP loads no checkpoint that lacks them.
        for index, expert in enumerate(placement.local_experts):
            expert_stem, expert_offsets = placement.locate(stem, expert)
            state[_sequential_key(prefix, index, linear, "_extra_state")] = make_sharded_object_for_checkpoint(
                saved_state(linear.factory),
                f"{expert_stem}{linear.name}._extra_state",
                expert_offsets,
                (0, placement.tp_rank, dp_rank),
            )
    return state


def scaling_entries(experts: _Grouped, prefix: str) -> dict[str, object]:
    """What a plain state dict holds besides the weights: the history of delayed 8-bit scaling, if that is on."""
    return {
        _sequential_key(prefix, 0, linear, "_extra_state"): state
        for linear in _linears(experts)
        if (state := saved_state(linear.factory)) is not None
    }


def regroup(experts: _Grouped, state: dict[str, Any], prefix: str) -> None:
    """Rewrites SequentialMLP's or TEGroupedMLP's entries as ours. Any that do not fit stay, for torch to report."""
    for linear in _linears(experts):
        count, inputs, outputs = linear.stacked_shape
        extras = [state.pop(_sequential_key(prefix, index, linear, "_extra_state"), None) for index in range(count)]
        restore_state(linear.factory, extras[0])
        ours, stem = prefix + linear.parameter, prefix + linear.name
        state.pop(f"{stem}._extra_state", None)
        sequential = [_sequential_key(prefix, index, linear, "weight") for index in range(count)]
        for keys in (sequential, [f"{stem}.weight{index}" for index in range(count)]):
            if ours not in state and all(key in state and state[key].shape == (outputs, inputs) for key in keys):
                state[ours] = linear.join([state.pop(key).detach() for key in keys])
        # Despite this shape, MindSpeed's --te-gmm-mode performance reads the memory as we do.
        if ours not in state and getattr(state.get(f"{stem}.weight"), "shape", None) == (count, outputs, inputs):
            state[ours] = state.pop(f"{stem}.weight").reshape(linear.flat_shape)


def _linears(experts: _Grouped) -> tuple[_Linear, _Linear]:
    gated = experts.halves == 2
    return (
        _Linear(
            "linear_fc1", "weight1", experts.weight1.shape, experts.shape1, 0, experts.halves, gated, experts.start_fc1
        ),
        _Linear("linear_fc2", "weight2", experts.weight2.shape, experts.shape2, 1, 1, gated, experts.start_fc2),
    )


def _sequential_key(prefix: str, index: int, linear: _Linear, entry: str) -> str:
    return f"{prefix}local_experts.{index}.{linear.name}.{entry}"
