"""What `Trainer` gets: `MasterAdamW` in the place of its default, and compression around the forward pass."""

import logging
from collections.abc import MutableMapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from accelerate import state
from transformers import Trainer
from transformers.trainer_optimizer import OptimizerContext
from transformers.training_args import OptimizerNames
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from mindspeed_npu.compression.activations import ActivationStats, compress_activations
from mindspeed_npu.master_weights import MasterAdamW
from mindspeed_npu.megatron.protocols import Function


def choosing(compress_state: bool, stock: Function) -> Function:
    def handler(context: OptimizerContext) -> tuple[Any, dict[str, Any]]:
        """Trainer's groups and settings stay. `optimizers=` and `optimizer_cls_and_kwargs=` never come this way."""
        kind, settings = stock(context)
        name = OptimizerNames(context.args.optim).value
        if name != context.args.__dataclass_fields__["optim"].default:
            _say(f"keeps the optimizer that was asked for, {name}; leave `optim` out to get MasterAdamW")
        elif engine := _foreign_engine():
            _say(f"leaves the optimizer alone under {engine}, which manages its state itself")
        else:
            # `fused` only asks GradScaler to leave its work to the step, and torch_npu's then calls that wrongly.
            if context.args.device.type == "npu":
                settings.pop("fused", None)
            return MasterAdamW, {**settings, "compress_state": compress_state}
        return kind, settings

    return handler


def without_round_trip(init: Function) -> Function:
    def __init__(self: object, optimizer: object, device_placement: bool = True, *args: Any, **kwargs: Any) -> None:
        # A step of ours brings the state to its parameter's device.
        init(self, optimizer, device_placement and not isinstance(optimizer, MasterAdamW), *args, **kwargs)

    return __init__


def compressing(stats: MutableMapping[object, ActivationStats], stock: Function) -> Function:
    def compute_loss_context_manager(self: Trainer) -> ExitStack:
        stack: ExitStack = stock(self)
        if not torch.is_grad_enabled():
            return stack
        if engine := _foreign_engine():
            _say(f"leaves activations alone under {engine}, which replaces the weights between passes")
        elif _are_hooks_active():
            _say("leaves activations to the saved-tensor hooks that are already active, such as those of offloading")
        else:
            stats[self] = stack.enter_context(compress_activations())
        return stack

    return compute_loss_context_manager


def _foreign_engine() -> str | None:
    """Anything but one process, DDP and FSDP2."""
    if is_sagemaker_mp_enabled():
        return "SageMaker's model parallelism"
    if not state.is_initialized():
        return None
    current = state.AcceleratorState()
    kind: str = current.distributed_type.value
    if kind == "FSDP":
        return None if current.fsdp_plugin.fsdp_version == 2 else "FSDP1"
    return None if kind == "NO" or kind.startswith("MULTI_") else kind


def _are_hooks_active() -> bool:
    """Ours would take their place. torch 2.7 has no way to ask but this."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are active"):
            return False
    except RuntimeError:
        return True


@cache
def _say(message: str) -> None:
    logging.getLogger("mindspeed_npu").warning("mindspeed_npu %s", message)
