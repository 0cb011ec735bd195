"""`--rope-scaling-type`: Megatron's plain `RotaryEmbedding` gets other frequencies, and its tables a factor."""

import logging
import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags import spell
from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.layers import GPT, LatentAttention, RotaryEmbedding


def patches() -> list[Patch]:
    return [
        wrap(f"megatron.core.transformer.{module}", "apply_rotary_pos_emb", magnifying, "YaRN scales the tables")
        for module in ("attention", "multi_latent_attention")
    ]


def magnifying(apply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(x: Tensor, freqs: Tensor, config: Config, *args: object, **kwargs: object) -> Tensor:
        if (factor := getattr(config, "rotary_table_factor", 1.0)) != 1.0:
            kwargs["mscale"] = factor
        return apply(x, freqs, config, *args, **kwargs)

    return call


def check_model(keywords: Mapping[str, Any], options: Options) -> None:
    """Takes the arguments of `GPTModel`."""
    if options.rope_scaling_type and (keywords["position_embedding_type"] != "rope" or keywords["rope_scaling"]):
        raise ValueError(f"{spell('rope_scaling_type')} needs position_embedding_type='rope' and rope_scaling=False")


def adapt_model(model: GPT, base: float, options: Options) -> None:
    """For ordinary attention. There MindSpeed-LLM takes YaRN's factor from the two lengths, and not from its flag."""
    factor = options.rope_scaling_factor
    if options.rope_scaling_type == "yarn" and (original := options.rope_scaling_original_max_position_embeddings):
        factor = model.max_sequence_length / original
    if options.rope_scaling_type:
        _scale(model.rotary_pos_emb, _width(model.config.kv_channels, model.rotary_percent), base, factor, options)
    _note_factor(model.config, factor, model.rotary_percent, options)


def adapt_latent(attention: LatentAttention, options: Options) -> None:
    config = attention.config
    if options.rope_scaling_type or options.mindspeed_llm_spec:
        width = _width(config.qk_pos_emb_head_dim, config.rotary_percent)
        if options.mindspeed_llm_spec and options.rope_scaling_type != "yarn":
            # MindSpeed-LLM then has only the table of ordinary attention.
            width = min(config.qk_pos_emb_head_dim, _width(config.kv_channels, config.rotary_percent))
        _scale(attention.rotary_pos_emb, width, config.rotary_base, options.rope_scaling_factor, options)
    _note_factor(config, options.rope_scaling_factor, config.rotary_percent, options)


def _width(channels: int, percent: float) -> int:
    return int(channels * min(percent, 1))


def _scale(embedding: RotaryEmbedding, width: int, base: float, factor: float, options: Options) -> None:
    """On the host in fp64, so that every device gets the same frequencies, rounded once."""
    pairs = torch.arange((width + 1) // 2, dtype=torch.float64, device="cpu")
    plain = base ** (-2 * pairs / width)
    stretched = torch.zeros_like(plain)
    if options.rope_scaling_type == "yarn":
        first, last = _yarn_ramp(width, base, options)
        stretched = (pairs - first) / (last - first or 0.001)
    elif options.rope_scaling_type == "llama3":
        length, low, high = options.original_max_position_embeddings, options.low_freq_factor, options.high_freq_factor
        assert length and low and high  # noqa: PT018
        stretched = (high - plain * length / math.tau) / (high - low)
    scaled = torch.lerp(plain, plain / factor, stretched.clamp(0, 1))
    embedding.inv_freq = scaled.float().to(embedding.inv_freq.device)


def _yarn_ramp(width: int, base: float, options: Options) -> tuple[int, int]:
    """The last pair of channels that keeps its frequency, and the first that is fully stretched."""
    length = options.rope_scaling_original_max_position_embeddings
    assert length
    turns = options.rope_scaling_beta_fast or options.beta_fast, options.rope_scaling_beta_slow or options.beta_slow
    first, last = (width / 2 * math.log(length / (math.tau * count), base) for count in turns)
    return max(math.floor(first), 0), min(math.ceil(last), width - 1)


def _note_factor(config: Config, factor: float, percent: float, options: Options) -> None:
    """The config is all that Megatron's rotary function sees of a model."""
    if options.rope_scaling_type != "yarn":
        vars(config).pop("rotary_table_factor", None)
        return
    growth = 0.1 * math.log(max(factor, 1))
    own, of_all = options.rope_scaling_mscale, options.rope_scaling_mscale_all_dim
    config.rotary_table_factor = (1 + growth * own) / (1 + growth * of_all)
    if percent < 1:
        _warn_of_percent()


@cache
def _warn_of_percent() -> None:
    logging.getLogger("mindspeed_npu").warning(
        "YaRN rotates the channels that --rotary-percent names, as in transformers; MindSpeed-LLM would rotate all"
    )
