"""`--num-layer-list` and `--pipeline-num-transformer-layers`. A config carries their sizes, as `layers_by_stage`."""

from typing import Any

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.flags import refuse
from mindspeed_npu.megatron.flags.pipeline import PipelineFlags, Stages, stage_problems
from mindspeed_npu.megatron.patching import instead
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Args, Config
from mindspeed_npu.megatron.protocols.layers import Block
from mindspeed_npu.megatron.versions import placement


def counting_layers(get_count: Function) -> Function:
    def count(config: Config, *args: int | None, **kwargs: int | None) -> object:
        if not (stages := _stages_of(config)):
            return get_count(config, *args, **kwargs)
        rank, chunk = placement.rank_and_chunk(*args, **kwargs)
        return stages[rank][chunk]

    return count


def finding_offset(get_offset: Function) -> Function:
    def find(config: Config, *args: int | None, **kwargs: int | None) -> object:
        if not (stages := _stages_of(config)):
            return get_offset(config, *args, **kwargs)
        rank, chunk = placement.rank_and_chunk(*args, **kwargs)
        return sum(sum(stage[:chunk]) for stage in stages) + sum(stage[chunk] for stage in stages[:rank])

    return find


def building_block(init: Function) -> Function:
    def build(block: Block, config: Config, *args: object, **kwargs: object) -> None:
        options = active.options()
        PipelineFlags.configure(options, config)  # The config may be older than `enable()`.
        refuse(PipelineFlags.model_problems(options, config))
        init(block, config, *args, **kwargs)

    return build


def validating(validate_args: Function) -> Function:
    def validate(args: Args, *rest: object, **kwargs: object) -> object:
        stages = active.options().stages()
        if not stages or args.num_layers_per_virtual_pipeline_stage:
            return validate_args(args, *rest, **kwargs)
        # Megatron drops its check where this flag of its own is given.
        with instead(args, decoder_first_pipeline_num_layers=sum(stages[0])):
            return validate_args(args, *rest, **kwargs)

    return validate


def holding_sent_memory(exchange: Function) -> Function:
    """A send holds its tensor, whose storage the schedule may replace. An alias keeps the old one."""

    def call(**kwargs: Any) -> object:
        sent = kwargs["tensor_send_next"]
        return exchange(**kwargs | {"tensor_send_next": None if sent is None else sent.detach()})

    return call


def _stages_of(config: Config) -> Stages | None:
    """A spec is cut to its chunk before any block is built, so every rank refuses bad sizes here already."""
    stages: Stages | None = getattr(config, "layers_by_stage", None)
    if stages:
        refuse(stage_problems(stages, config))
    return stages
