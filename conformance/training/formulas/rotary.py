"""A job's rotary tables and the scale of its latent attention, against the reference's for its options."""

import math
from typing import Any, NamedTuple

import torch
from megatron.core.transformer import attention, multi_latent_attention
from torch import Tensor

from conformance import tolerances
from conformance.bounds import Bounded
from conformance.compare import assert_share, assert_within
from conformance.training.description import Run
from conformance.training.job import Job
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.protocols.layers import RotaryEmbedding
from mindspeed_ref.models import rotary_scaling as formulas

_LIBRARY_ERROR = tolerances.LIBRARY_ROUNDINGS * tolerances.WORKING_ROUNDOFF


class Positions(NamedTuple):
    frequencies: Tensor
    # Of the cosines and sines.
    magnitude: float
    softmax_scale: float


def expected(run: Run, config: Any) -> Positions:
    """It takes only sizes from `config`, and the rest from what the run asks for."""
    options, asked = Options.from_names(run.options), {**run.model.gpt, **run.model.config}
    base, percent = asked.get("rotary_base", 10000), min(asked.get("rotary_percent", 1), 1)
    kind, factor, is_latent = options.rope_scaling_type, options.rope_scaling_factor, config.multi_latent_attention
    width = int(percent * (config.qk_pos_emb_head_dim if is_latent else config.kv_channels))
    if is_latent and options.mindspeed_llm_spec and kind != "yarn":
        width = min(int(percent * config.kv_channels), config.qk_pos_emb_head_dim)
    frequencies, magnitude, of_all = formulas.frequencies(width, base), 1.0, options.rope_scaling_mscale_all_dim
    named: dict[str, Any] = vars(options)
    if kind == "yarn":
        length = named["rope_scaling_original_max_position_embeddings"]
        factor = factor if is_latent else asked.get("max_sequence_length", run.model.sequence) / length
        betas = [named[f"rope_scaling_{beta}"] or named[beta] for beta in ("beta_fast", "beta_slow")]
        frequencies = formulas.yarn(width, base, factor, length, *betas)
        magnitude = formulas.yarn_magnitude(factor, options.rope_scaling_mscale)
        magnitude /= formulas.yarn_magnitude(factor, of_all)
    elif kind == "llama3":
        settings = [named[name] for name in ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor")]
        frequencies = formulas.llama3(width, base, factor, *settings)
    if not is_latent:
        return Positions(frequencies, magnitude, config.kv_channels**-0.5)
    growth = formulas.yarn_magnitude(factor, of_all) if kind else 1.0
    return Positions(frequencies, magnitude, growth**2 / math.sqrt(config.qk_head_dim + config.qk_pos_emb_head_dim))


def check(job: Job) -> None:
    """Raises Mismatch on the ranks that see one, and sends nothing. Megatron's own ways to scale are left to it."""
    options, config = Options.from_names(job.run.options), job.config
    if not (options.rope_scaling_type or (options.mindspeed_llm_spec and config.multi_latent_attention)):
        return
    job.activate()
    wanted = expected(job.run, config)
    for module in (module for model in job.models for module in model.modules()):
        if hasattr(module, "rotary_pos_emb"):
            _check_tables(job, module.rotary_pos_emb, wanted)
        if isinstance(module, multi_latent_attention.MLASelfAttention):
            error = abs(module.softmax_scale / wanted.softmax_scale - 1)
            assert_share("the softmax scale: relative error", error, tolerances.WORKING_ROUNDOFF, rule="rotary")


def _check_tables(job: Job, embedding: RotaryEmbedding, wanted: Positions) -> None:
    config, length = job.config, job.run.model.sequence
    positions = job.share(torch.arange(length, dtype=torch.float64), 0)
    positions /= embedding.seq_len_interpolation_factor or 1

    def paired(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack([first, second], -1 if config.rotary_interleaved else -2).flatten(-2)[:, None, None]

    half = torch.outer(positions, wanted.frequencies)
    angles, exact = embedding(length), paired(half, half)
    assert_within("rotary angles", angles, exact, Bounded(exact, _LIBRARY_ERROR * exact), torch.float32)
    # Rotating ones shows both tables, in whichever order the channels are taken.
    rotate = (multi_latent_attention if config.multi_latent_attention else attention).apply_rotary_pos_emb
    rotated = rotate(torch.ones_like(angles), angles, config=config)
    ones = wanted.magnitude * paired(half.cos() - half.sin(), half.cos() + half.sin())
    error = 2 * wanted.magnitude * _LIBRARY_ERROR * (1 + exact)
    assert_within("rotated ones", rotated, ones, Bounded(ones, error), torch.float32)
