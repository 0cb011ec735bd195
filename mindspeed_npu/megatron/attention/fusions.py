"""`--use-fused-swiglu` and `--use-fused-rotary-pos-emb`, for modules that were built with those options."""

import logging
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_npu.attention import rotate, swiglu
from mindspeed_npu.megatron.flags import spell
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.layers import MLP, Attention

_fuses_rotary = ContextVar("fuses_rotary", default=False)


def keeps_fp8_input(config: Config) -> bool:
    """Megatron reads `activation_func_fp8_input_store` only in its own fused activation."""
    return bool(config.activation_func_fp8_input_store and config.bias_activation_fusion)


def has_plain_swiglu(config: Config) -> bool:
    """Says once if not: the flag then has nothing to act on."""
    clamp, offset = getattr(config, "activation_func_clamp_value", None), getattr(config, "glu_linear_offset", 0)
    is_plain = config.gated_linear_unit and config.activation_func is F.silu and clamp is None and not offset
    is_plain = is_plain and not keeps_fp8_input(config)
    if not is_plain:
        _warn_no_swiglu()
    return bool(is_plain)


@cache
def _warn_no_swiglu() -> None:
    logging.getLogger("mindspeed_npu").warning("%s finds no plain SwiGLU to fuse", spell("use_fused_swiglu"))


def fusing_swiglu(forward: Function) -> Function:
    def call(mlp: MLP, *args: Any, **kwargs: Any) -> object:
        return (_forward_fused if getattr(mlp, "fuses_swiglu", False) else forward)(mlp, *args, **kwargs)

    return call


def _forward_fused(
    mlp: MLP, hidden_states: Tensor, per_token_scale: Tensor | None = None, **_: object
) -> tuple[Tensor, Tensor | None]:
    projected, bias = mlp.linear_fc1(hidden_states)
    inner = swiglu(projected if bias is None else projected + bias)
    if per_token_scale is not None:
        inner = (inner * per_token_scale[..., None]).to(inner.dtype)
    output, bias = mlp.linear_fc2(inner)
    if per_token_scale is None or bias is None:
        return output, bias
    # An expert's bias is weighted too, so it cannot be left to the layer.
    return (output + bias * per_token_scale[..., None]).to(output.dtype), None


def marking_rotary(forward: Function) -> Function:
    """Tells `fusing_rotary`, which sees no module, how the calling attention was built."""

    def call(attention: Attention, *args: object, **kwargs: object) -> object:
        return _marked(getattr(attention, "fuses_rotary", False), forward, attention, *args, **kwargs)

    return call


def keeping_mark(checkpoint: Function) -> Function:
    def call(keeper: object, run_function: Function, *args: object, **kwargs: object) -> object:
        function = partial(_marked, True, run_function) if _fuses_rotary.get() else run_function
        return checkpoint(keeper, function, *args, **kwargs)

    return call


def _marked(fuses: bool, function: Function, /, *args: object, **kwargs: object) -> object:
    before = _fuses_rotary.set(fuses)
    try:
        return function(*args, **kwargs)
    finally:
        _fuses_rotary.reset(before)


def fusing_rotary(apply: Function) -> Function:
    """For the function that all rotary positions end in: packed, split over ranks, scaled, or those of MLA."""

    def call(t: Tensor, freqs: Tensor, *args: Any, **kwargs: Any) -> object:
        # Learned angles need a gradient, which the kernel does not give.
        fuses = _fuses_rotary.get() and not freqs.requires_grad
        return (_rotate_fused if fuses else apply)(t, freqs, *args, **kwargs)

    return call


def _rotate_fused(
    t: Tensor,
    freqs: Tensor,
    rotary_interleaved: bool = False,
    multi_latent_attention: bool | None = None,
    mscale: float = 1.0,
    mla_rotary_interleaved: bool = False,
) -> Tensor:
    """`freqs` holds each angle twice. The last argument is Megatron 0.19's name for the fourth."""
    width = freqs.shape[-1]
    if multi_latent_attention or mla_rotary_interleaved:
        # MLA's pairs come as neighbours, and leave half a width apart.
        t = torch.cat([t[..., 0:width:2], t[..., 1:width:2], t[..., width:]], dim=-1)
    angles = freqs[..., ::2] if rotary_interleaved else freqs[..., : width // 2]
    return rotate(t, angles.float(), interleaved=rotary_interleaved, scale=float(mscale))
