"""How each release scales, attaches and logs a router's auxiliary losses."""

import inspect
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.moe import Router
from mindspeed_npu.megatron.versions import installed, is_0_12

_HAS_TRACKER = hasattr(moe_utils, "get_moe_metrics_tracker")
# What the loop calls to reduce and write the losses.
REPORTER = (
    ("megatron.core.transformer.moe.moe_logging:MoEMetricsTracker", "report")
    if _HAS_TRACKER
    else ("megatron.training.training", "track_moe_metrics")
)


def patches() -> list[Patch]:
    if not (is_0_12() or installed().startswith("0.16.")):
        return []
    step = "forward_step" if is_0_12() else "forward_step_calc_loss"
    reason = "auxiliary losses shrink with the ranks that share a sequence: under per-token loss, and in 0.12 under CP"
    return [wrap("megatron.core.pipeline_parallel.schedules", step, _scaling_losses, reason)]


def _scaling_losses(step: Function) -> Function:
    position = list(inspect.signature(step).parameters).index("config")

    def call(*args: Any, **kwargs: Any) -> object:
        result = step(*args, **kwargs)
        config = kwargs.get("config") or args[position]
        if getattr(config, "num_moe_experts", None) and (factor := _missing_factor(config)) > 1:
            MoEAuxLossAutoScaler.set_loss_scale(MoEAuxLossAutoScaler.main_loss_backward_scale * factor)
        return result

    return call


def _missing_factor(config: Config) -> int:
    if config.calculate_per_token_loss:
        return int(config.tensor_model_parallel_size * config.context_parallel_size)
    return int(config.context_parallel_size) if is_0_12() else 1


def sequence_group(router: Router) -> Any:
    """The ranks that share the router's sequences."""
    return parallel_state.get_tensor_and_context_parallel_group() if is_0_12() else router.tp_cp_group


def sequence_groups(router: Router) -> tuple[ProcessGroup, ProcessGroup]:
    """The same, as its TP group and its CP group."""
    if is_0_12():
        return parallel_state.get_tensor_model_parallel_group(), parallel_state.get_context_parallel_group()
    return router.tp_group, router.cp_group


def attach_loss(
    router: Router, weights: Tensor, name: str, share: Tensor, coefficient: float, tokens: Tensor | int
) -> Any:
    """Logs this rank's share of a loss, and returns `weights`, whose backward now also runs that of the loss."""
    group, loss = sequence_group(router), coefficient * share
    if not is_0_12():
        return router.attach_and_log_load_balancing_loss(
            weights, coefficient, loss, name, group, valid_token_count=tokens
        )
    moe_utils.save_to_aux_losses_tracker(name, share, router.layer_number, router.config.num_layers, group)
    return MoEAuxLossAutoScaler.apply(weights, loss * tokens if router.calculate_per_token_loss else loss)


def open_log(name: str, config: Config) -> None:
    """Logs 0 for a loss, as a router would."""
    layers = config.num_layers + (0 if is_0_12() else config.mtp_num_layers or 0)
    zero = torch.zeros((), device=torch.cuda.current_device())
    record = moe_utils.get_moe_metrics_tracker().record if _HAS_TRACKER else moe_utils.save_to_aux_losses_tracker
    record(name, zero, 1, layers, reduce_group=parallel_state.get_tensor_and_context_parallel_group())
