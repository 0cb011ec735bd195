"""A job under the names that Megatron's arguments and its config have, which is what the table of features reads."""

from types import SimpleNamespace

from conformance.job.spec import Spec

# What Megatron has for a flag that is not given, where the table's rules read it.
_DEFAULTS = {
    **dict.fromkeys(("window_size", "rotary_interleaved", "qk_layernorm", "add_qkv_bias", "mtp_num_layers")),
    **dict.fromkeys(("moe_permute_fusion", "moe_pad_expert_input_to_capacity", "moe_router_enable_expert_bias")),
    **dict.fromkeys(("moe_router_num_groups", "moe_router_group_topk", "moe_router_topk_scaling_factor")),
    **dict.fromkeys(("moe_router_dtype", "moe_aux_loss_coeff", "moe_expert_capacity_factor", "recompute_granularity")),
    "moe_router_load_balancing_type": "aux_loss",
    "moe_router_score_function": "softmax",
}


def megatron_settings(job: Spec) -> SimpleNamespace:
    """With what the options mean written into it, as the adaptor does."""
    settings = SimpleNamespace(
        **{
            **_DEFAULTS,
            **job.other_arguments,
            **job.config,
            **job.gpt,
            **job.ddp,
            **job.latent,
            "tensor_model_parallel_size": job.tp,
            "pipeline_model_parallel_size": job.pp,
            "virtual_pipeline_model_parallel_size": job.virtual_stages if job.virtual_stages > 1 else None,
            "context_parallel_size": job.cp,
            "expert_model_parallel_size": job.ep,
            "expert_tensor_parallel_size": job.expert_tp,
            "sequence_parallel": job.sequence_parallel,
            "num_layers": job.layers,
            "hidden_size": job.hidden,
            "num_attention_heads": job.heads,
            "num_query_groups": job.query_groups,
            "kv_channels": job.head_size,
            "ffn_hidden_size": job.ffn,
            "seq_length": job.sequence or None,
            "padded_vocab_size": job.vocabulary,
            "normalization": job.norm,
            "swiglu": job.activation == "swiglu",
            "squared_relu": job.activation == "squared_relu",
            "add_bias_linear": job.bias,
            "untie_embeddings_and_output_weights": not job.tied_embeddings,
            "bf16": job.dtype == "bfloat16",
            "fp16": job.dtype == "float16",
            "multi_latent_attention": job.is_latent,
            "reset_attention_mask": job.packed,
            "num_experts": job.experts or None,
            "num_moe_experts": job.experts or None,
            "moe_router_topk": job.top_k,
            "moe_ffn_hidden_size": job.expert_ffn,
            "moe_shared_expert_intermediate_size": job.shared_ffn or None,
            "moe_layer_freq": job.moe_frequency,
            "moe_token_dispatcher_type": job.dispatcher,
            "optimizer": job.optimizer,
            "use_distributed_optimizer": job.distributed,
            "ckpt_format": job.checkpoint_format,
        }
    )
    job.options.apply_to(settings)
    return settings
