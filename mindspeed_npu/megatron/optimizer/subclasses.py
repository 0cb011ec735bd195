"""Picks our subclass for a built optimizer, and refuses those that the options cannot work with."""

from functools import cache
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer, FP32Optimizer

from mindspeed_npu.megatron import versions
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags import refuse, spell
from mindspeed_npu.megatron.flags.optimizer import OptimizerFlags
from mindspeed_npu.megatron.optimizer.adapted import AdaptedChain
from mindspeed_npu.megatron.optimizer.distributed import AdaptedDistributed
from mindspeed_npu.megatron.optimizer.replicated import AdaptedFloat16, AdaptedFP32
from mindspeed_npu.megatron.optimizer.update import is_plain_adam
from mindspeed_npu.megatron.protocols.optimizers import Optimizer, OptimizerChain


def adapt_optimizer(optimizer: Any, options: Options) -> None:
    """Turns a newly built optimizer into a subclass of its own class that applies `options`."""
    if isinstance(optimizer, ChainedOptimizer):
        loaders = _loaders(optimizer)
        if not optimizer.is_stub_optimizer:
            optimizer.__class__ = _subclass(AdaptedChain, optimizer.__class__)
            for each in (optimizer, *optimizer.chained_optimizers):
                each.loaders = loaders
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


def _loaders(chain: OptimizerChain) -> dist.ProcessGroup | None:
    """A collective. Megatron loads no stub, so the others agree on a checkpoint without the ranks that have one."""
    if not versions.may_have_stub_stages():
        return None
    is_stub = [False] * dist.get_world_size()
    dist.all_gather_object(is_stub, chain.is_stub_optimizer)
    ranks = [rank for rank, each in enumerate(is_stub) if not each]
    return dist.new_group(ranks) if 0 < len(ranks) < len(is_stub) else None


@cache
def _subclass(adapted: type, own: type) -> type:
    """The script may have built a subclass of Megatron's class, whose methods must stay in force."""
    return adapted if issubclass(adapted, own) else type(own.__name__, (adapted, own), {})


def _refuse_conflicts(optimizer: Optimizer, options: Options) -> None:
    inner, ddp_config = optimizer.optimizer, getattr(optimizer, "ddp_config", None)
    # Some settings stand in both configs, and count if either has them on.
    switched_on = {name: True for name, value in getattr(ddp_config, "__dict__", {}).items() if value is True}
    settings = SimpleNamespace(**{**vars(optimizer.config), **switched_on})
    refuse(OptimizerFlags.run_problems(options, settings))
    for flag in ("fused_adamw", "compress_optimizer", "swap_optimizer"):
        if getattr(options, flag) and not is_plain_adam(inner):
            raise ValueError(f"{spell(flag)} needs {spell('optimizer')} adam from torch, not {type(inner).__name__}")
    if options.fused_adamw and not all(group["decoupled_weight_decay"] for group in inner.param_groups):
        raise ValueError(f"{spell('fused_adamw')} needs {spell('decoupled_weight_decay')}")
