"""The loss under context parallelism, whose ranks count unequally many tokens wherever some are masked.

In 0.12 the script's loss function counts over all of them. Later releases leave each rank its own count.
"""

from functools import partial

import torch.distributed as dist
from megatron.core import parallel_state

from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.versions import is_0_12


def patches() -> list[Patch]:
    schedules, reason = "megatron.core.pipeline_parallel.schedules", "under CP, a loss must be that of whole sequences"
    return [] if is_0_12() else [wrap(schedules, "forward_step_calc_loss", _counting_whole_sequences, reason)]


def _counting_whole_sequences(calculate: Function) -> Function:
    """The schedule divides a loss by this rank's count, and the gradients are then averaged: a mean of means."""

    def call(
        model: object, output: object, loss_func: Function | None, config: Config, *args: object, **kwargs: object
    ) -> object:
        if loss_func and config.context_parallel_size > 1 and not config.calculate_per_token_loss:
            group = getattr(getattr(model, "pg_collection", None), "cp", None)
            loss_func = partial(_recounted, loss_func, group or parallel_state.get_context_parallel_group())
        return calculate(model, output, loss_func, config, *args, **kwargs)

    return call


def _recounted(loss_func: Function, group: dist.ProcessGroup, output: object, **kwargs: object) -> object:
    result = loss_func(output, **kwargs)
    # The other forms have no count.
    if kwargs.get("non_loss_data") or len(result) != 3:
        return result
    total, count, report = result
    count = count.clone()
    dist.all_reduce(count, group=group)
    return total * group.size(), count, report
