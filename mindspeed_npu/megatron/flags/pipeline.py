"""The flags of the layers' places in the pipeline."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from mindspeed_npu.megatron.flags import Effect, FlagGroup, spell, value
from mindspeed_npu.megatron.protocols.config import Args, Config

_NUMBERS = r"[0-9]{1,5}(?:,[0-9]{1,5})*"
_STAGE = rf"\[({_NUMBERS})\](?:\*([1-9][0-9]{{0,2}}))?"
_LONGEST = 4096
# Megatron's own ways to place layers.
_OTHER_PLACEMENTS = {
    "num_layers_in_first_pipeline_stage": "--decoder-first-pipeline-num-layers",
    "num_layers_in_last_pipeline_stage": "--decoder-last-pipeline-num-layers",
    "account_for_embedding_in_pipeline_split": "--account-for-embedding-in-pipeline-split",
    "account_for_loss_in_pipeline_split": "--account-for-loss-in-pipeline-split",
    "pipeline_model_parallel_layout": "--pipeline-model-parallel-layout",
}

# By pipeline rank, the number of layers in each of its chunks.
Stages = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, kw_only=True)
class PipelineFlags(FlagGroup):
    noop_layers: str | None = value(str, "layers, from 0, that only fill a place, such as 61,62,63", Effect.MODEL)
    num_layer_list: str | None = value(str, "the layers of each pipeline stage, such as 7,8,8,7", Effect.MODEL)
    pipeline_num_transformer_layers: str | None = value(
        str,
        "the layers of each stage's virtual chunks, such as [[0,1],[1,1]*3]",
        Effect.MODEL,
        excludes={"num_layer_list": "each gives the sizes of the stages"},
    )

    def noops(self) -> frozenset[int]:
        """Counted from 0, over the whole model."""
        return frozenset(_numbers("noop_layers", self.noop_layers) if self.noop_layers else ())

    def stages(self) -> Stages | None:
        if self.num_layer_list:
            return tuple((count,) for count in _numbers("num_layer_list", self.num_layer_list))
        if not self.pipeline_num_transformer_layers:
            return None
        form = rf"\[{_STAGE}(?:,{_STAGE})*\]"
        text = _matching("pipeline_num_transformer_layers", self.pipeline_num_transformer_layers, form, "[[0,1],[1,1]]")
        rows = re.findall(_STAGE, text)
        return tuple(tuple(map(int, row.split(","))) for row, times in rows for _ in range(int(times or 1)))

    def check(self) -> None:
        self.noops()
        self.stages()

    def configure(self, config: Config) -> None:
        if stages := self.stages():
            config.layers_by_stage = stages
        # Megatron refuses virtual stages at PP 2 without this, and MindSpeed-LLM does not. It only orders the sends.
        if getattr(config, "num_layers_per_virtual_pipeline_stage", None) and config.pipeline_model_parallel_size == 2:
            config.overlap_p2p_comm = True

    def model_problems(self, config: Config) -> Iterator[str]:
        if noops := self.noops():
            if max(noops) >= config.num_layers:
                yield (
                    f"{spell('noop_layers')} has {max(noops)}, but counts from 0, and {spell('num_layers')}, "
                    f"which includes them, is {config.num_layers}"
                )
            elif len(noops) == config.num_layers:
                yield f"{spell('noop_layers')} lists every layer"
            if getattr(config, "overlap_moe_expert_parallel_comm", False):
                yield f"{spell('noop_layers')} cannot be combined with {spell('overlap_moe_expert_parallel_comm')}"
        if stages := self.stages():
            yield from stage_problems(stages, config)

    def run_problems(self, args: Args) -> Iterator[str]:
        if (self.noops() or self.stages()) and getattr(args, "use_legacy_models", False):
            yield f"{spell('use_legacy_models')} has neither no-op layers nor uneven stages"


def stage_problems(stages: Stages, config: Config) -> Iterator[str]:
    flag = spell("pipeline_num_transformer_layers" if len(stages[0]) > 1 else "num_layer_list")
    return (f"{flag} {problem}" for problem in _misfits(stages, config))


def _misfits(stages: Stages, config: Config) -> Iterator[str]:
    size = config.pipeline_model_parallel_size
    chunks = getattr(config, "virtual_pipeline_model_parallel_size", None) or 1
    if len(stages) != size:
        yield f"has {len(stages)} stages, but {spell('pipeline_model_parallel_size')} is {size}"
    if others := [len(stage) for stage in stages if len(stage) != chunks]:
        yield f"gives a stage {others[0]} virtual chunks, but the pipeline has {chunks}"
    if (total := sum(map(sum, stages))) != config.num_layers:
        yield f"places {total} layers, but {spell('num_layers')} is {config.num_layers}"
    if getattr(config, "mtp_num_layers", None) and not stages[-1][-1]:
        yield f"leaves the last chunk without a layer, which {spell('mtp_num_layers')} needs there"
    if getattr(config, "recompute_granularity", None) == "full" and config.recompute_method == "uniform":
        together = config.recompute_num_layers or 1
        if odd := [count for stage in stages for count in stage if count % together]:
            yield f"has a chunk of {odd[0]} layers, which {spell('recompute_num_layers')}, {together}, does not divide"
    for name, flag in _OTHER_PLACEMENTS.items():
        if getattr(config, name, None):
            yield f"cannot be combined with {flag}"


def _numbers(name: str, text: str) -> list[int]:
    return [int(number) for number in _matching(name, text, _NUMBERS, "1,2,3").split(",")]


def _matching(name: str, text: str, form: str, example: str) -> str:
    if len(text) > _LONGEST:
        raise ValueError(f"{spell(name)} is longer than {_LONGEST} characters")
    packed = re.sub(r"\s*([][,*])\s*", r"\1", text.strip())
    if not re.fullmatch(form, packed):
        raise ValueError(f"{spell(name)} is {text!r}; write a list like {example}")
    return packed
