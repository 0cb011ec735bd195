"""Where each local parameter lies in the whole model, however it is sharded, fused or stacked.

The whole model is one flat fp32 vector on the host, ordered by checkpoint key. The map is read from
`sharded_state_dict`, so two models that can load each other's checkpoints have the same vector.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from conformance.compare import Mismatch
from conformance.training.groups import from_every_rank, host_group

_LOWEST = torch.iinfo(torch.int32).min


class Part(NamedTuple):
    """Values for a run of a parameter's elements, from `start` on."""

    values: Tensor
    start: int = 0


class ParameterMap:
    """Building one, and `whole`, are collective over all ranks."""

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        pieces = [piece for module in modules for piece in _pieces(module)]
        everyones = from_every_rank({shard.key: tuple(shard.global_shape) for _, shard in pieces})
        self.shapes: dict[str, tuple[int, ...]] = dict(sorted(item for shapes in everyones for item in shapes.items()))
        self.size = sum(math.prod(shape) for shape in self.shapes.values())
        self.key_of = {param: shard.key for param, shard in pieces}

        numbers = self.by_key(torch.arange(self.size))
        self._positions: dict[Tensor, Tensor] = {
            param: torch.full((param.numel(),), -1) for module in modules for param in module.parameters()
        }
        for param, shard in pieces:
            self._positions[param][shard.data.reshape(-1).long()] = numbers[shard.key][shard.global_slice()].reshape(-1)
        for module in modules:
            for name, param in module.named_parameters():
                if (self._positions[param] < 0).any():
                    raise Mismatch(f"sharded_state_dict leaves out some or all of {name}")

    def by_key(self, whole: Tensor) -> dict[str, Tensor]:
        """Views of a whole vector, in the shapes of the checkpoint."""
        runs = whole.split([math.prod(shape) for shape in self.shapes.values()])
        return {key: run.view(shape) for (key, shape), run in zip(self.shapes.items(), runs, strict=True)}

    def whole(self, what: str, parts: Mapping[Tensor, Part]) -> Tensor:
        """Joins every rank's parts, with zeros where none has any. Replicas must agree bit for bit."""
        # The complement reverses the order, so one MAX finds both the largest and the smallest bits.
        extremes = torch.full((2, self.size), _LOWEST, dtype=torch.int32)
        for param, (values, start) in parts.items():
            bits = values.detach().cpu().float().reshape(-1).view(torch.int32)
            positions = self._positions[param][start : start + len(bits)]
            extremes.scatter_reduce_(1, positions.expand(2, -1), torch.stack([bits, ~bits]), "amax")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group=host_group())
        largest, smallest = extremes[0], ~extremes[1]
        for key, differs in self.by_key(largest > smallest).items():
            if differs.any():
                raise Mismatch(
                    f"{what} of {key}: replicas differ in {int(differs.sum())} of {differs.numel()} elements"
                )
        return torch.where(largest == smallest, largest, 0).view(torch.float32)

    @torch.no_grad()
    def fill(self, parts: Mapping[Tensor, Part], whole: Tensor) -> None:
        """Overwrites this rank's parts from a whole vector."""
        for param, (values, start) in parts.items():
            positions = self._positions[param][start : start + values.numel()]
            values.copy_(whole[positions].to(values.dtype).view(values.shape))


def _pieces(module: Any) -> Iterator[tuple[Tensor, Any]]:
    """Each ShardedTensor with its parameter. In place of data, it holds the numbers of the parameter's elements."""
    params = set(module.parameters())
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    for entry in nested_values(module.sharded_state_dict(metadata=metadata)):
        if isinstance(entry, (ShardedTensor, ShardedTensorFactory)) and entry.data in params:
            param = entry.data
            entry.data = torch.arange(param.numel()).view(param.shape)
            for shard in nested_values([entry.build()]) if isinstance(entry, ShardedTensorFactory) else [entry]:
                yield param, shard
