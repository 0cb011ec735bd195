"""A job as plain data. The user's job and each small one that stands for it are both a `Spec`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.context_parallel import ulysses_degree

# Megatron's config fields for uneven stages.
STAGE_ENDS = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")
COUNTED_AS_LAYERS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")


@dataclass(frozen=True, kw_only=True)
class Spec:
    world_size: int
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    expert_tp: int
    virtual_stages: int = 1
    sequence_parallel: bool = False

    layers: int
    hidden: int
    heads: int
    query_groups: int
    head_size: int
    ffn: int
    sizes_assumed: bool
    # 0: not given.
    sequence: int = 0
    positions: int = 0
    vocabulary: int = 0
    microbatch_size: int = 1
    dtype: str
    norm: str = "LayerNorm"
    activation: str = "gelu"
    bias: bool = True
    tied_embeddings: bool = True
    # Whether attention keeps its scores for backward, which grow with the square of the sequence.
    keeps_scores: bool
    is_latent: bool = False
    # Whether a sequence holds several documents, which do not see each other.
    packed: bool = False

    experts: int = 0
    top_k: int = 2
    expert_ffn: int
    shared_ffn: int = 0
    # Megatron's `moe_layer_freq`.
    moe_frequency: int | list[int] = 1
    dispatcher: str = "allgather"

    optimizer: str = "adam"
    distributed: bool = False
    checkpoint_format: str = "torch_dist"
    fully_reshardable: bool = False
    starts_from_weights: bool = False

    # Further keywords of TransformerConfig, GPTModel, DistributedDataParallelConfig and OptimizerConfig.
    config: Mapping[str, Any]
    gpt: Mapping[str, Any]
    ddp: Mapping[str, Any]
    update: Mapping[str, Any]
    # Those of MLATransformerConfig, which count only if `is_latent`.
    latent: Mapping[str, Any]
    options: Options
    # The flags that only rules read.
    other_arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def dp(self) -> int:
        """The ranks that hold the same dense parameters, context-parallel ones included."""
        return self.world_size // (self.tp * self.pp)

    @property
    def expert_dp(self) -> int:
        return self.world_size // (self.expert_tp * self.ep * self.pp) if self.experts else 1

    @property
    def expert_ranks(self) -> int:
        """The ranks that hold different experts."""
        return self.ep * (self.expert_tp if self.options.moe_tp_extend_ep else 1)

    @property
    def ulysses_degree(self) -> int:
        """How many of the context-parallel ranks trade tokens for heads."""
        config = SimpleNamespace(**self.config, context_parallel_size=self.cp)
        return ulysses_degree(self.options, config)[0] or 1

    @property
    def is_hybrid_cp(self) -> bool:
        return 1 < self.ulysses_degree < self.cp

    @property
    def chunk_layers(self) -> int:
        return math.ceil(self.layers / (self.pp * self.virtual_stages))

    @property
    def moe_layers(self) -> tuple[bool, ...]:
        """For each layer, whether it has experts."""
        every = self.moe_frequency
        pattern = every if isinstance(every, list) else [index % max(every, 1) == 0 for index in range(self.layers)]
        return tuple(bool(self.experts and has_experts) for has_experts in pattern)

    @property
    def compressed_layers(self) -> tuple[bool, ...]:
        return tuple(self.options.compresses_layer(index + 1) for index in range(self.layers))
