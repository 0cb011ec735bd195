"""Megatron's settings. A field that its checks fill in is typed as it is after them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeGuard

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class _Notes(Protocol):
    """What we write into a config, for functions of Megatron's that see nothing else of a model."""

    layers_by_stage: tuple[tuple[int, ...], ...]
    rotary_table_factor: float


class Config(_Notes, Protocol):
    """`TransformerConfig`."""

    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    add_bias_linear: bool
    gated_linear_unit: bool
    activation_func: Callable[[Tensor], Tensor]
    normalization: str
    layernorm_epsilon: float
    layernorm_zero_centered_gamma: bool
    mtp_num_layers: int | None

    num_attention_heads: int
    kv_channels: int
    qk_layernorm: bool
    multi_latent_attention: bool
    rotary_interleaved: bool
    window_size: tuple[int, int] | None

    bf16: bool
    fp16: bool
    params_dtype: torch.dtype
    perform_initialization: bool
    use_cpu_initialization: bool
    init_method: Callable[[Tensor], object]
    output_layer_init_method: Callable[[Tensor], object]

    tensor_model_parallel_size: int
    sequence_parallel: bool
    context_parallel_size: int
    pipeline_model_parallel_size: int
    virtual_pipeline_model_parallel_size: int | None
    expert_model_parallel_size: int
    expert_tensor_parallel_size: int

    overlap_p2p_comm: bool
    variable_seq_lengths: bool
    calculate_per_token_loss: bool
    defer_embedding_wgrad_compute: bool
    finalize_model_grads_func: object
    grad_scale_func: object
    no_sync_func: object

    apply_rope_fusion: bool
    bias_activation_fusion: bool
    gradient_accumulation_fusion: bool
    masked_softmax_fusion: bool
    memory_efficient_layer_norm: bool
    persist_layer_norm: bool

    num_moe_experts: int | None
    moe_layer_freq: int | list[int]
    moe_ffn_hidden_size: int
    moe_shared_expert_intermediate_size: int | None
    moe_apply_probs_on_input: bool
    moe_token_dispatcher_type: str
    moe_permute_fusion: bool
    moe_expert_capacity_factor: float | None
    moe_pad_expert_input_to_capacity: bool
    moe_aux_loss_coeff: float | list[float]
    moe_router_dtype: str | None
    moe_router_enable_expert_bias: bool
    moe_router_group_topk: int | None
    moe_router_pre_softmax: bool
    moe_router_score_function: str
    moe_router_topk: int
    moe_router_topk_scaling_factor: float | None

    fp8: str | None
    fp8_wgrad: bool
    tp_only_amax_red: bool
    activation_func_fp8_input_store: bool
    first_last_layers_bf16: bool
    num_layers_at_start_in_bf16: int
    num_layers_at_end_in_bf16: int

    recompute_granularity: str | None
    recompute_method: str | None
    recompute_modules: list[str]
    recompute_num_layers: int | None


class LatentConfig(Config, Protocol):
    """`MLATransformerConfig`."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_head_dim: int
    qk_pos_emb_head_dim: int
    rope_type: str
    rotary_base: float
    rotary_percent: float
    rotary_scaling_factor: float
    mscale: float
    mscale_all_dim: float


def has_latent_fields(config: Config) -> TypeGuard[LatentConfig]:
    return hasattr(config, "kv_lora_rank")


class Args(Config, Protocol):
    """The training loop's parsed arguments. It copies most of them into the config, under the same names."""

    num_experts: int | None
    num_layers_per_virtual_pipeline_stage: int | None
    position_embedding_type: str
    use_rotary_position_embeddings: bool
    transformer_impl: str
    use_legacy_models: bool
    optimizer: str

    load: str | None
    pretrained_checkpoint: str | None

    data_path: list[str]
    data_cache_path: str | None
    split: str | None
    seed: int
    seq_length: int
    global_batch_size: int
    reset_attention_mask: bool
    reset_position_ids: bool
    create_attention_mask_in_dataloader: bool

    tokenizer_type: str
    vocab_extra_ids: int
    make_vocab_size_divisible_by: int
    padded_vocab_size: int | None


class OptimizerConfig(Protocol):
    bf16: bool
    fp16: bool


class DDPConfig(Protocol):
    """`DistributedDataParallelConfig`."""

    bucket_size: int | None
    overlap_grad_reduce: bool
    overlap_param_gather: bool
