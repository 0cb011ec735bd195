"""The config and the GPT that a run describes, built as a plain Megatron script would."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec

from conformance.training import versions
from conformance.training.description import Run
from mindspeed_npu.megatron.protocols.config import Config

_ACTIVATIONS = {"swiglu": F.silu, "geglu": F.gelu, "gelu": F.gelu, "squared_relu": versions.squared_relu}


def transformer_config(run: Run) -> Config:
    layout, model = run.layout, run.model
    keywords = {
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "ffn_hidden_size": model.ffn,
        "normalization": model.norm,
        "activation_func": _ACTIVATIONS[model.activation],
        "gated_linear_unit": model.activation.endswith("glu"),
        "add_bias_linear": model.bias,
        "hidden_dropout": model.dropout,
        "attention_dropout": model.dropout,
        "bf16": model.dtype == torch.bfloat16,
        "fp16": model.dtype == torch.float16,
        "params_dtype": model.dtype,
        "pipeline_dtype": model.dtype,
        "tensor_model_parallel_size": layout.tp,
        "sequence_parallel": layout.sequence_parallel and layout.tp > 1,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.virtual_stages if layout.virtual_stages > 1 else None,
        "context_parallel_size": layout.cp,
        "expert_tensor_parallel_size": layout.expert_tp,
        # Batched, the two directions between a pair of stages cannot be told apart.
        "batch_p2p_comm": layout.virtual_stages == 1,
    }
    if model.experts:
        keywords |= {
            "num_moe_experts": model.experts,
            "expert_model_parallel_size": layout.ep,
            "moe_token_dispatcher_type": model.dispatcher,
            "moe_aux_loss_coeff": 0.01,
        }
    if model.config.get("multi_latent_attention"):
        # It reads these from the config, where a script passes them to both.
        keywords |= {name: model.gpt[name] for name in ("rotary_base", "rotary_percent") if name in model.gpt}
    config: Config = versions.transformer_config(**{**keywords, **model.config})
    return config


def build_model(run: Run, config: Config, stage: int) -> Any:
    layout, model = run.layout, run.model
    chunk = versions.enter_chunk(stage if layout.virtual_stages > 1 else None)
    keywords = {
        "vocab_size": model.vocabulary,
        "max_sequence_length": model.sequence,
        "pre_process": parallel_state.is_pipeline_first_stage(ignore_virtual=False, **chunk),
        "post_process": parallel_state.is_pipeline_last_stage(ignore_virtual=False, **chunk),
        "share_embeddings_and_output_weights": model.tied_embeddings,
        "position_embedding_type": "rope",
        **chunk,
    }
    spec = get_gpt_decoder_block_spec(config, False, model.norm, **chunk)
    if config.mtp_num_layers:
        keywords["mtp_block_spec"] = get_gpt_mtp_block_spec(config, spec, False, **chunk)
    return GPTModel(config, spec, **{**keywords, **model.gpt})
