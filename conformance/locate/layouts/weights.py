"""A parameter as the matrices that stock Megatron would hold on one rank, and the part that this rank owns."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from conformance.locate.layouts import slots
from conformance.locate.layouts.placement import Sharding
from conformance.locate.layouts.slots import Slots
from conformance.locate.names import NamedParameter, joined

_GROUPED = {"weight1": "linear_fc1", "weight2": "linear_fc2"}


class Block(NamedTuple):
    """A run of a parameter's elements."""

    module: str
    name: str
    start: int
    # As it is stored.
    shape: tuple[int, ...]
    transposed: bool
    # None if it is split in a way that we do not know.
    sharding: Sharding | None


class Shard(NamedTuple):
    """What Megatron's distributed optimizer gives this rank of a parameter."""

    elements: range
    # Whether the rest is stale from an update until the module next runs.
    gathered_late: bool


def blocks(parameter: NamedParameter, model: Slots) -> Iterator[Block]:
    owner, name, tensor = parameter
    layer, last = model.moe_layer(owner), owner.name.rpartition(".")[2]
    if layer is not None and ".local_experts." not in owner.name:
        yield from _grouped(parameter, layer, model)
        return
    module = owner.name
    if last == "output_layer" and getattr(model.parent(owner), "share_embeddings_and_output_weights", False):
        module = joined(module.rpartition(".")[0], "embedding.word_embeddings") if name == "weight" else module
    role, tp = slots.role(owner.module), model.tensor_parallel(owner)
    sharding: Sharding | None = Sharding()
    if (role in (slots.COLUMN, slots.VOCABULARY) and name in ("weight", "bias")) or name == "softmax_offset":
        sharding = Sharding((tp.cut(0, model.halves(owner)),), padding=model.padding(owner, 0))
    elif role == slots.ROW and name == "weight":
        sharding = Sharding((tp.cut(1),))
    elif tp.size > 1 and getattr(tensor, "tensor_model_parallel", False) and role is None:
        sharding = None
    yield Block(module, name, 0, tuple(tensor.shape), False, sharding)


def _grouped(parameter: NamedParameter, layer: Any, model: Slots) -> Iterator[Block]:
    """GroupedMLP stacks [in, out] matrices. TransformerEngine numbers [out, in] ones, which MindSpeed may stack."""
    owner, name, tensor = parameter
    stem, _, linear = owner.name.rpartition(".")
    numbered, experts = re.fullmatch(r"(weight|bias)(\d+)", name), layer.local_expert_indices
    if linear == "experts" and name in _GROUPED:
        stem, linear, name, is_stacked = owner.name, _GROUPED[name], "weight", True
    elif linear in _GROUPED.values() and (numbered or name == "weight"):
        name, experts, is_stacked = (
            (numbered[1], [experts[int(numbered[2])]], False) if numbered else (name, experts, True)
        )
    else:
        yield Block(owner.name, name, 0, tuple(tensor.shape), False, None)
        return
    size, hidden, is_first = tensor.numel() // len(experts), layer.config.hidden_size, linear == "linear_fc1"
    shape = (
        tuple(tensor.shape) if not is_stacked else (hidden, size // hidden) if is_first else (size // hidden, hidden)
    )
    tp = model.tensor_parallel(owner)
    cuts = (tp.cut(0, 1 + layer.config.gated_linear_unit),) if is_first else (tp.cut(1),) if name == "weight" else ()
    for index, expert in enumerate(experts):
        yield Block(f"{stem}.local_experts.{expert}.{linear}", name, index * size, shape, is_stacked, Sharding(cuts))


def own_shards(wrappers: list[Module]) -> dict[Tensor, Shard]:
    found: dict[Tensor, Shard] = {}
    for wrapper in wrappers:
        for param, group in vars(wrapper).get("param_to_bucket_group", {}).items():
            if group.ddp_config.use_distributed_optimizer:
                bucket = group.param_to_bucket[param].grad_data
                size = len(bucket) // group.intra_distributed_optimizer_instance_size
                start = group.intra_distributed_optimizer_instance_rank * size
                start -= param.main_grad.storage_offset() - bucket.storage_offset()
                elements = range(max(start, 0), min(start + size, param.numel()))
                found[param] = Shard(elements, group.ddp_config.overlap_param_gather)
    return found
