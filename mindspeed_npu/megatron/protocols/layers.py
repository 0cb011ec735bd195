"""Megatron's modules, from a linear layer up to the model. We add the fields under "Ours"."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config, LatentConfig
from mindspeed_npu.megatron.protocols.specs import BlockSubmodules, LayerSubmodules

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.nn import Module, Parameter


class TorchModule(Protocol):
    """What we call of `torch.nn.Module`, from which a Protocol cannot inherit."""

    def modules(self) -> Iterator[Module]: ...
    def parameters(self) -> Iterator[Tensor]: ...
    def named_modules(self) -> Iterator[tuple[str, Module]]: ...
    def named_parameters(self) -> Iterator[tuple[str, Parameter]]: ...
    def register_parameter(self, name: str, param: Parameter | None) -> None: ...
    def register_forward_hook(self, hook: Function) -> object: ...
    def register_forward_pre_hook(self, hook: Function, *, with_kwargs: bool = False) -> object: ...
    def register_load_state_dict_pre_hook(self, hook: Function) -> object: ...


class MegatronModule(TorchModule, Protocol):
    config: Config
    forward: Function
    sharded_state_dict: Function


class Linear(MegatronModule, Protocol):
    """`ColumnParallelLinear` or `RowParallelLinear`."""

    weight: Parameter
    bias: Parameter | None
    output_size: int
    tp_group: ProcessGroup
    sequence_parallel: bool
    is_expert: bool
    explicit_expert_comm: bool
    gradient_accumulation_fusion: bool

    def __call__(self, input_: Tensor) -> tuple[Tensor, Tensor | None]: ...


class ColumnLinear(Linear, Protocol):
    output_size_per_partition: int
    embedding_activation_buffer: Sequence[Tensor] | None


class MLP(MegatronModule, Protocol):
    linear_fc1: Linear
    linear_fc2: Linear
    # Ours.
    fuses_swiglu: bool


class RotaryEmbedding(Protocol):
    inv_freq: Tensor
    seq_len_interpolation_factor: float | None

    def __call__(self, length: int) -> Tensor: ...


class PackedSeqParams(Protocol):
    qkv_format: str


class CoreAttention(Protocol):
    # Ours.
    window: tuple[int, int] | None


class Attention(TorchModule, Protocol):
    core_attention: CoreAttention
    linear_proj: Linear
    # Ours.
    fuses_rotary: bool


class LatentAttention(Attention, Protocol):
    """`MLASelfAttention`."""

    config: LatentConfig
    linear_kv_down_proj: Linear
    rotary_pos_emb: RotaryEmbedding
    num_attention_heads_per_partition: int


class PipelineGroups(Protocol):
    """The pipeline's part of a `ProcessGroupCollection`."""

    pp: ProcessGroup


class Layer(MegatronModule, Protocol):
    """`TransformerLayer`."""

    layer_number: int
    submodules_config: LayerSubmodules
    pg_collection: PipelineGroups
    self_attention: Attention
    mlp: Module


class Block(MegatronModule, Protocol):
    """`TransformerBlock`."""

    layers: Sequence[Layer]
    submodules: BlockSubmodules
    final_layernorm: Module
    pg_collection: PipelineGroups
    vp_stage: int | None


class MTPLayer(MegatronModule, Protocol):
    """`MultiTokenPredictionLayer`."""

    eh_proj: Linear
    final_layernorm: Module


class MTPBlock(Protocol):
    layers: Sequence[MTPLayer]


class Embedding(Protocol):
    word_embeddings: Linear


class GPT(MegatronModule, Protocol):
    """`GPTModel`."""

    embedding: Embedding
    rotary_pos_emb: RotaryEmbedding
    decoder: Block
    mtp: MTPBlock
    output_layer: ColumnLinear
    post_process: bool
    mtp_process: bool
    share_embeddings_and_output_weights: bool
    max_sequence_length: int
    rotary_percent: float
