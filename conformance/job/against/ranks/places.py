"""A rank's parameters as one flat, and where each of its elements lies in the whole model."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor

from conformance import locate
from conformance.job.against.records import stock_name

_STATES = ("param", "exp_avg", "exp_avg_sq", "momentum_buffer")


class Places:
    def __init__(self, chunks: Sequence[torch.nn.Module], optimizers: Sequence[Any] = ()) -> None:
        layout, found = locate.Layout(chunks), locate.parameters(chunks)
        self.parameters: list[Any] = [each.parameter for each in found]
        self._shapes: dict[str, tuple[int, ...]] = {}
        positions, starts = [], dict[str, int]()
        for each in found:
            own = torch.full((each.parameter.numel(),), -1)
            for point, elements, placement in layout.of_parameter(
                each, torch.arange(len(own)).view(each.parameter.shape)
            ):
                assert placement
                key = stock_name(f"{point.module}.{point.tensor}")
                starts.setdefault(key, sum(map(math.prod, self._shapes.values())))
                self._shapes[key] = placement.shape
                numbers = torch.arange(math.prod(placement.shape)).view(placement.shape)
                for axis, index in enumerate(placement.index):
                    numbers = numbers if index is None else numbers.index_select(axis, index)
                own[elements.flatten()] = starts[key] + numbers.flatten()
            if (own < 0).any():
                raise ValueError(f"not all of {each.owner.name}.{each.name} has a place in the whole model")
            positions.append(own)
        self._positions = positions
        # The distributed optimizer reduces and updates only the shard that a rank owns.
        sharding = [each for each in optimizers if hasattr(each, "model_param_gbuf_map")]
        self._shards = {param: slice(0, 0 if sharding else param.numel()) for param in self.parameters}
        for optimizer in sharding:
            for param in optimizer.model_param_gbuf_map:
                shard = optimizer._get_model_param_range_map(param)["param"]
                self._shards[param] = slice(shard.start, shard.end)
        masks = [torch.zeros(param.numel(), dtype=torch.bool) for param in self.parameters]
        for mask, shard in zip(masks, self._shards.values(), strict=True):
            mask[shard] = True
        self.own = _joined(masks, torch.bool)
        self.tensors = {"positions": _joined(positions, torch.long), "own": self.own}
        seat = parallel_state.get_data_parallel_rank() * parallel_state.get_tensor_model_parallel_world_size()
        real = [named for named in locate.modules(chunks) if not isinstance(named.module, IdentityOp)]
        self.facts = {
            "shapes": self._shapes,
            "seat": seat + parallel_state.get_tensor_model_parallel_rank(),
            "classes": {stock_name(named.name): type(named.module).__name__ for named in real},
        }

    def flat(self, values: Mapping[Tensor, Tensor]) -> Tensor:
        """Zeros for a parameter that has none."""
        parts = [values[each].detach().cpu() if each in values else torch.zeros(each.shape) for each in self.parameters]
        return _joined(parts, torch.float32)

    def weights(self) -> Tensor:
        return self.flat({param: param for param in self.parameters})

    def fill(self, whole_of: Callable[[str, tuple[int, ...]], Tensor]) -> None:
        whole = _joined([whole_of(key, shape) for key, shape in self._shapes.items()], torch.float32)
        for param, positions in zip(self.parameters, self._positions, strict=True):
            param.data.copy_(whole[positions].view(param.shape).to(param.dtype))

    def overflow(self) -> None:
        for param, shard in self._shards.items():
            if param.requires_grad:
                param.main_grad.view(-1)[shard][:1].fill_(math.inf)

    def states(self, optimizer: Any) -> dict[str, dict[Tensor, Tensor | None]]:
        """One of Megatron's optimizers' masters and moments. None stands for what is not plain fp32 in its place."""
        found: dict[str, dict[Tensor, Tensor | None]] = {}
        for param, master in _masters(optimizer).items():
            state, shard = {**optimizer.optimizer.state.get(master, {}), "param": master}, self._shards[param]
            for name in state.keys() & _STATES:
                values, size = state[name], shard.stop - shard.start
                is_plain = isinstance(values, Tensor) and (values.dtype, values.numel()) == (torch.float32, size)
                is_there = is_plain and values.untyped_storage().nbytes() >= values.nbytes
                found.setdefault(name, {})[param] = values.detach().to("cpu", copy=True) if is_there else None
        return found

    def own_flat(self, shards: Mapping[Tensor, Tensor | None]) -> Tensor | None:
        parts = [shards.get(param) for param, shard in self._shards.items() if shard.stop > shard.start]
        readable = [part for part in parts if part is not None]
        return _joined(readable, torch.float32) if len(readable) == len(parts) else None


def _masters(optimizer: Any) -> dict[Tensor, Tensor]:
    groups = [group["params"] for group in optimizer.optimizer.param_groups]
    if places := getattr(optimizer, "model_param_group_index_map", None):
        return {param: groups[group][index] for param, (group, index) in places.items()}
    if not hasattr(optimizer, "float16_groups"):
        return {param: param for group in groups for param in group}
    pairs = zip(optimizer.float16_groups, optimizer.fp32_from_float16_groups, strict=True)
    own = {param: param for group in optimizer.fp32_from_fp32_groups for param in group}
    return own | {param: master for pair in pairs for param, master in zip(*pair, strict=True)}


def _joined(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """A stage of no-op layers has no parameters."""
    return torch.cat([torch.empty(0, dtype=dtype), *(part.flatten().to(dtype) for part in parts)])
