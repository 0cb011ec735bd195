"""`--use-fused-swiglu` and `--use-fused-rotary-pos-emb`, for modules that were built with those options."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_npu.backends import attention as attention_kernels
from mindspeed_npu.backends import experts as expert_kernels
from mindspeed_npu.megatron.flags import spell

Function = Callable[..., Any]

_fuses_rotary = ContextVar("fuses_rotary", default=False)


class _SwiGLU(torch.autograd.Function):
    """Keeps only its input, [rows, 2F] with the gate first."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return expert_kernels.activate(rows, None, "swiglu")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (rows,) = ctx.saved_tensors
        return expert_kernels.activate_backward(grad.contiguous(), rows, None, "swiglu")[0]


def swiglu(hidden: Tensor) -> Tensor:
    if hidden.numel() == 0:
        # An expert without tokens. The kernels take no empty operand.
        return hidden.chunk(2, dim=-1)[0].clone()
    activated: Tensor = _SwiGLU.apply(hidden.flatten(0, -2).contiguous())  # type: ignore[no-untyped-call]
    return activated.unflatten(0, hidden.shape[:-1])  # type: ignore[no-any-return]


def has_plain_swiglu(config: Any) -> bool:
    """Says once if not: the flag then has nothing to act on."""
    clamp, offset = getattr(config, "activation_func_clamp_value", None), getattr(config, "glu_linear_offset", 0)
    is_plain = config.gated_linear_unit and config.activation_func is F.silu and clamp is None and not offset
    if not is_plain:
        _warn_no_swiglu()
    return bool(is_plain)


@cache
def _warn_no_swiglu() -> None:
    logging.getLogger("mindspeed_npu").warning("%s finds no plain SwiGLU to fuse", spell("use_fused_swiglu"))


class _Overlay:
    """An object with some of its attributes replaced."""

    def __init__(self, base: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def fusing_swiglu(forward: Function) -> Function:
    """Megatron has its gated activations inline in `MLP.forward`, but calls `activation_func` for an ungated one."""

    def call(mlp: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(mlp, "fuses_swiglu", False):
            ungated = dict.fromkeys(("gated_linear_unit", "bias_activation_fusion", "use_te_activation_func"), False)
            mlp = _Overlay(mlp, activation_func=swiglu, config=_Overlay(mlp.config, **ungated))
        return forward(mlp, *args, **kwargs)

    return call


class _Rotation(torch.autograd.Function):
    """The vendor's own backward would keep the input too, for gradients of the angles that nobody needs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return attention_kernels.rotate(x, cos, sin, interleaved)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return attention_kernels.rotate(grad, cos, -sin, ctx.interleaved), None, None, None


def marking_rotary(forward: Function) -> Function:
    """Tells `fusing_rotary`, which sees no module, how the calling attention was built."""

    def call(attention: Any, *args: Any, **kwargs: Any) -> Any:
        before = _fuses_rotary.set(getattr(attention, "fuses_rotary", False))
        try:
            return forward(attention, *args, **kwargs)
        finally:
            _fuses_rotary.reset(before)

    return call


def fusing_rotary(apply: Function) -> Function:
    def call(x: Tensor, freqs: Tensor, config: Any, *args: Any, **kwargs: Any) -> Any:
        # YaRN's factor takes the tables out of the range that the vendor's operator allows.
        is_plain = not args and kwargs.get("cu_seqlens") is None and kwargs.get("mscale", 1.0) == 1.0
        if not (_fuses_rotary.get() and is_plain) or freqs.requires_grad:
            return apply(x, freqs, config, *args, **kwargs)
        width = freqs.shape[-1]
        tables = freqs.cos().to(x.dtype), freqs.sin().to(x.dtype)
        if width == x.shape[-1]:
            return _Rotation.apply(x, *tables, config.rotary_interleaved)  # type: ignore[no-untyped-call]
        rotated = _Rotation.apply(x[..., :width], *tables, config.rotary_interleaved)  # type: ignore[no-untyped-call]
        return torch.cat([rotated, x[..., width:]], dim=-1)

    return call
