"""`--noop-layers`. They keep their numbers and their places in `block.layers`, as in MindSpeed."""

import copy
from dataclasses import replace
from functools import partial

from megatron.core.dist_checkpointing.utils import apply_prefix_mapping
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.flags.router import has_experts
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.checkpoints import Offsets
from mindspeed_npu.megatron.protocols.config import Args, Config
from mindspeed_npu.megatron.protocols.layers import Block
from mindspeed_npu.megatron.versions import placement


class NoopLayer(MegatronModule):  # type: ignore[misc]
    def __init__(self, config: Config, number: int, **_: object) -> None:
        super().__init__(config)
        self.layer_number = number

    def forward(
        self, hidden_states: Tensor, attention_mask: object = None, context: object = None, **_: object
    ) -> tuple[Tensor, object]:
        # The schedule empties a chunk's output, so that may be neither the chunk's input nor a view.
        return hidden_states.clone(), context

    def sharded_state_dict(self, *args: object, **kwargs: object) -> dict[str, object]:
        return {}


def building_layers(build_layers: Function) -> Function:
    def build(block: Block) -> None:
        noops, stages = active.options().noops(), getattr(block.config, "layers_by_stage", None)
        if not (noops or stages):
            build_layers(block)
            return
        layer_specs = block.submodules.layer_specs
        if stages:
            rank, chunk = placement.rank_and_chunk(*placement.chunk_of(block))
            if len(layer_specs) != stages[rank][chunk]:
                raise ValueError(
                    f"the spec has {len(layer_specs)} layers for a chunk that is to have {stages[rank][chunk]}: "
                    "make the config and the spec after enable()"
                )
        numbered = enumerate(layer_specs, placement.layers_before(block))
        layer_specs = [_noop(index + 1) if index in noops else spec for index, spec in numbered]
        # An empty chunk would return its input.
        block.submodules = replace(block.submodules, layer_specs=layer_specs or [_noop(0)])
        build_layers(block)
        if noops:
            _store_without_gaps(block, [index for index in range(block.config.num_layers) if index not in noops])

    return build


def counting_operations(count: Function) -> Function:
    def call(args: Args, *rest: object, **kwargs: object) -> object:
        if noops := active.options().noops():
            args = copy.copy(args)
            if args.num_experts:
                args.moe_layer_freq = [kind for layer, kind in enumerate(has_experts(args)) if layer not in noops]
            args.num_layers -= len(noops)
        return count(args, *rest, **kwargs)

    return call


def _noop(number: int) -> ModuleSpec:
    return ModuleSpec(module=NoopLayer, params={"number": number})


def _store_without_gaps(block: Block, real: list[int]) -> None:
    """A distributed checkpoint is that of the model without the no-op layers. Stacked layers can have no gaps."""
    block.sharded_state_dict = partial(_renamed, block.sharded_state_dict, real)
    for layer in block.layers:
        if not isinstance(layer, NoopLayer):
            place = (0, real.index(layer.layer_number - 1), len(real))
            layer.sharded_state_dict = partial(_restacked, layer.sharded_state_dict, place)


def _renamed(
    sharded_state_dict: Function, real: list[int], prefix: str = "", *args: object, **kwargs: object
) -> object:
    state = sharded_state_dict(prefix, *args, **kwargs)
    apply_prefix_mapping(state, {f"{prefix}layers.{old}.": f"{prefix}layers.{new}." for new, old in enumerate(real)})
    return state


def _restacked(
    sharded_state_dict: Function,
    place: tuple[int, int, int],
    prefix: str = "",
    sharded_offsets: Offsets = (),
    metadata: object = None,
) -> object:
    return sharded_state_dict(prefix, [place] if sharded_offsets else sharded_offsets, metadata)
