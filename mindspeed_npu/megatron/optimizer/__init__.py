"""Aliased masters, compressed moments and safe checkpoints for Megatron's optimizers."""

from functools import cache
from typing import Any

import torch
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer, FP32Optimizer

from mindspeed_npu.megatron import versions
from mindspeed_npu.megatron.optimizer.adapted import AdaptedChain
from mindspeed_npu.megatron.optimizer.distributed import AdaptedDistributed
from mindspeed_npu.megatron.optimizer.replicated import AdaptedFloat16, AdaptedFP32
from mindspeed_npu.megatron.options import Options, spell

__all__ = ["adapt_optimizer"]

# Each of these keeps masters or moments somewhere that this package cannot see.
_OWN_STORAGE = ("optimizer_cpu_offload", "use_precision_aware_optimizer", "reuse_grad_buf_for_mxfp8_param_ag")
_QUANTIZED_GATHERS = ("fp8_param_gather", "fp4_param_gather")


def adapt_optimizer(optimizer: Any, options: Options) -> None:
    """Turns a newly built optimizer into a subclass of its own class that applies `options`."""
    if isinstance(optimizer, ChainedOptimizer):
        optimizer.__class__ = _subclass(AdaptedChain, optimizer.__class__)
        return
    if optimizer.is_stub_optimizer:
        return
    _refuse_conflicts(optimizer, options)
    if isinstance(optimizer, DistributedOptimizer):
        if versions.uses_fsdp(optimizer):
            return
        adapted: type = AdaptedDistributed
    else:
        adapted = AdaptedFP32 if isinstance(optimizer, FP32Optimizer) else AdaptedFloat16
    optimizer.__class__ = _subclass(adapted, optimizer.__class__)
    optimizer.adapt(options)


@cache
def _subclass(adapted: type, own: type) -> type:
    """The script may have built a subclass of Megatron's class, whose methods must stay in force."""
    return adapted if issubclass(adapted, own) else type(own.__name__, (adapted, own), {})


def _refuse_conflicts(optimizer: Any, options: Options) -> None:
    config, inner, ddp_config = optimizer.config, optimizer.optimizer, getattr(optimizer, "ddp_config", None)
    conflicts = [name for name in _OWN_STORAGE if getattr(config, name, False)]
    conflicts += [name for name in (versions.fsdp_flag(), *_QUANTIZED_GATHERS) if getattr(ddp_config, name, False)]
    for flag in ("fused_adamw", "reuse_fp32_param", "compress_optimizer"):
        if not getattr(options, flag):
            continue
        if conflicts:
            raise ValueError(f"{spell(flag)} cannot be combined with {spell(conflicts[0])}")
        if flag != "compress_optimizer" and not config.bf16:
            raise ValueError(f"{spell(flag)} needs {spell('bf16')}")
        if flag != "reuse_fp32_param" and not _is_plain_adam(inner):
            raise ValueError(f"{spell(flag)} needs {spell('optimizer')} adam from torch, not {type(inner).__name__}")
    if options.fused_adamw and not all(group["decoupled_weight_decay"] for group in inner.param_groups):
        raise ValueError(f"{spell('fused_adamw')} needs {spell('decoupled_weight_decay')}")


def _is_plain_adam(inner: torch.optim.Optimizer) -> bool:
    variants = ("amsgrad", "maximize", "capturable", "fused")
    return isinstance(inner, torch.optim.Adam) and not any(g[name] for g in inner.param_groups for name in variants)
