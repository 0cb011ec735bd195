"""Shows observers Megatron's steps, and which weights its ranks must agree on."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_npu import observers
from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.optimizers import DDP, BucketGroup, Optimizer
from mindspeed_npu.replicas import next_number


def _announcing_step(step: Function) -> Function:
    def run(optimizer: Optimizer, *args: object, **kwargs: object) -> object:
        call = observers.announce("optimizer_step", {"optimizer": optimizer})
        return observers.conclude(call, step(optimizer, *args, **kwargs))

    return run


def _announcing_replicas(finish_grad_sync: Function) -> Function:
    """Once a step, after the forward passes have waited for their gathers and before any weight changes."""

    def run(chunk: DDP, *args: object, **kwargs: object) -> object:
        for kind, group in _replica_groups(chunk).items():
            if group is not None and group.size() > 1:
                series = vars(chunk).setdefault("replica_series", {})
                if kind not in series:
                    series[kind] = f"{kind} of chunk {next_number(group, f'chunks with {kind}')}"
                arguments = {"series": series[kind], "group": group, "number": next_number(group, series[kind])}
                arguments |= {"kind": kind, "tensors": partial(_replicated, chunk, kind)}
                observers.announce("replicas", arguments)
        return finish_grad_sync(chunk, *args, **kwargs)

    return run


def _replica_groups(chunk: DDP) -> dict[str, ProcessGroup | None]:
    """A buffer's own group spans one instance of the distributed optimizer, and serves where no wider one is known."""
    groups = {}
    if chunk.buffers:
        groups["dense"] = getattr(chunk, "dp_cp_group", chunk.buffers[0].data_parallel_group)
        groups["TP"] = chunk.tp_group if hasattr(chunk, "tp_group") else _global_tp_group()
    if chunk.expert_parallel_buffers:
        own = chunk.expert_parallel_buffers[0].data_parallel_group
        groups["expert"] = getattr(chunk, "expt_dp_group", own)
    return groups


def _global_tp_group() -> Any:
    from megatron.core import parallel_state

    return parallel_state.get_tensor_model_parallel_group(check_initialized=False)


def _replicated(chunk: DDP, kind: str) -> dict[str, Tensor]:
    bucket_groups = chunk.expert_parallel_bucket_groups if kind == "expert" else chunk.bucket_groups
    current = {param for group in bucket_groups if _is_gathered(group) for param in group.params}
    return {
        name.removeprefix("module."): param
        for name, param in chunk.module.named_parameters()
        if param in current and (kind != "TP" or _is_repeated_over_tp(name, param))
    }


def _is_gathered(bucket_group: BucketGroup) -> bool:
    """An overlapped gather is finished only if the forward pass reached its bucket."""
    if not bucket_group.ddp_config.overlap_param_gather:
        return True
    return bool(bucket_group.param_gather_dispatched) and bucket_group.param_gather_handle is None


def _is_repeated_over_tp(name: str, param: Tensor) -> bool:
    """The lack of a shard's mark is not enough: Megatron sets it only while it initializes a weight."""
    if getattr(param, "tensor_model_parallel", False):
        return False
    return bool(getattr(param, "sequence_parallel", False)) or "layernorm" in name.replace("_", "")


def patches() -> Iterator[Patch]:
    for optimizer in ("ChainedOptimizer", "MixedPrecisionOptimizer", "FP32Optimizer"):
        reason = "observers count steps here, since torch's optimizer may step many times in one, or never"
        yield wrap(f"megatron.core.optimizer.optimizer:{optimizer}", "step", _announcing_step, reason)
    yield wrap(
        "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel",
        "finish_grad_sync",
        _announcing_replicas,
        "tells observers which weights must equal those of which other ranks",
    )
