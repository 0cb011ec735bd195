"""Each chained optimizer gathers only its own buckets.

Stock Megatron chains a dense and an expert optimizer over the same model chunks, and each one's step gathers the
buckets of both. That doubles the traffic, and sends the experts' buckets before they have been updated.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.optimizers import DDP, Optimizer, OptimizerChain, is_float16

# For each group, the attribute of Megatron's DistributedDataParallel that lists the other group's buckets.
_OTHER_BUCKETS = {"dense": "expert_parallel_bucket_groups", "moe": "bucket_groups"}


def patches() -> list[Patch]:
    return [
        wrap("megatron.core.optimizer.optimizer:ChainedOptimizer", "__init__", chaining, "splits the parameter sync"),
        wrap(
            "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel",
            "start_param_sync",
            with_selector,
            "adds the keyword dense_or_moe_group",
        ),
    ]


def chaining(init: Function) -> Function:
    def build(chain: OptimizerChain, *args: object, **kwargs: object) -> None:
        init(chain, *args, **kwargs)
        if active.options().split_param_sync:
            split_param_sync(chain)

    return build


def with_selector(start_param_sync: Function) -> Function:
    """Gives `start_param_sync` the keyword `dense_or_moe_group`: "dense", "moe", or None for both."""

    def start(chunk: DDP, *args: object, dense_or_moe_group: str | None = None, **kwargs: object) -> None:
        if dense_or_moe_group not in (None, "dense", "moe"):
            raise ValueError(f"dense_or_moe_group must be None, 'dense' or 'moe', not {dense_or_moe_group!r}")
        with _only(dense_or_moe_group, [chunk]):
            start_param_sync(chunk, *args, **kwargs)

    return start


def split_param_sync(chain: OptimizerChain) -> None:
    """Labels each member of a ChainedOptimizer, in `is_moe_param`, and confines its step to that group."""
    _check_chunks(chain.model_chunks)
    for optimizer in chain.chained_optimizers:
        if not hasattr(optimizer, "is_moe_param"):
            optimizer.is_moe_param = _group_of(optimizer)
            optimizer.step_with_ready_grads = partial(_step, optimizer, optimizer.step_with_ready_grads)
    if chain.chained_optimizers and getattr(chain.config, "overlap_param_gather_with_optimizer_step", False):
        chain.step_with_ready_grads = partial(_step_and_dispatch, chain.chained_optimizers)


def _check_chunks(chunks: Iterable[DDP]) -> None:
    from megatron.core.distributed import DistributedDataParallel

    for chunk in chunks:
        for name in _OTHER_BUCKETS.values():
            if isinstance(chunk, DistributedDataParallel) and not hasattr(chunk, name):
                raise ImportError(f"mindspeed_npu needs DistributedDataParallel.{name}, which this version lacks")


def _group_of(optimizer: Optimizer) -> str | None:
    """None, which gathers everything, is for an optimizer that holds parameters of both groups."""
    # Buffers list the same parameters on every rank, whereas a rank's own shards may be none.
    buffers = getattr(optimizer, "buffers", None)
    params = [param for buffer in buffers for param in buffer.params] if buffers else _model_params(optimizer)
    # An FSDP shard does not carry the marks of the parameter that it was cut from.
    is_dense = {getattr(getattr(param, "orig_param", param), "allreduce", True) for param in params}
    if not params:
        # A pipeline stage without experts still has their optimizer, with empty groups.
        is_dense = {not group.get("is_expert_parallel") for group in getattr(optimizer, "param_groups", ())}
    return None if len(is_dense) == 2 else "dense" if all(is_dense) else "moe"


def _model_params(optimizer: Optimizer) -> list[Tensor]:
    if is_float16(optimizer):
        return [param for group in optimizer.float16_groups + optimizer.fp32_from_fp32_groups for param in group]
    return [] if getattr(optimizer, "is_stub_optimizer", False) else list(optimizer.get_parameters())


def _step(optimizer: Optimizer, step_with_ready_grads: Callable[[], bool]) -> bool:
    with _only(optimizer.is_moe_param, getattr(optimizer, "model_chunks", ())):
        return step_with_ready_grads()


def _step_and_dispatch(optimizers: list[Any]) -> bool:
    """Starts each group's gather of the first chunk right after that group's update. Stock starts both at once."""
    (first_chunk,) = optimizers[0].model_chunks
    success = True
    for optimizer in optimizers:
        success &= optimizer.step_with_ready_grads()
        if first_chunk in optimizer.model_chunks:
            with _only(optimizer.is_moe_param, [first_chunk]):
                first_chunk.start_param_sync(force_dispatch=True)
    return success


@contextmanager
def _only(group: str | None, chunks: Iterable[DDP]) -> Iterator[None]:
    """Hides the other group's buckets. Chunks without such buckets, FSDP's for one, stay as they are."""
    name = _OTHER_BUCKETS[group] if group else None
    hidden = [(chunk, name, getattr(chunk, name)) for chunk in chunks if name and hasattr(chunk, name)]
    try:
        for chunk, attribute, _ in hidden:
            setattr(chunk, attribute, [])
        yield
    finally:
        for chunk, attribute, buckets in hidden:
            setattr(chunk, attribute, buckets)
