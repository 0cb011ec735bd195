"""Takes over the fp32 main parameters of a Megatron optimizer and stores them split."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBuffer
from torch import Tensor

from mindspeed_npu.backends.masters import CARRIES_PER_WORD
from mindspeed_npu.master_weights.split import SplitMaster, flat, zero_residual
from mindspeed_npu.megatron.optimizer import failed_reads
from mindspeed_npu.megatron.optimizer.region import Region


class Masters:
    """The masters of one optimizer, looked up by Megatron's main parameter.

    Between steps a main parameter is a stand-in of the right shape that reads as NaN and cannot be written. It still
    carries the gradient and keys the inner optimizer's state.
    """

    # Of the weights whose masters are taken over.
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,)
    # Whether a weight is the upper half of its master.
    live_in_weights = True

    def __init__(self) -> None:
        self._runs: dict[Tensor, list[tuple[SplitMaster, slice]]] = {}
        self._views: list[tuple[Tensor, Tensor, Tensor]] = []
        self._regions: list[Region] = []
        self._addresses: list[tuple[Tensor, Tensor]] = []

    def __contains__(self, main: Tensor) -> bool:
        return main in self._runs

    def add_aliased(self, region: Region, mains: Iterable[tuple[Tensor, slice]]) -> None:
        self._regions.append(region)
        for main, elements in mains:
            self._runs[main] = region.runs(elements)
            self._views.append((main, main.detach(), region.masters(elements).view(main.shape)))

    def add_unaliased(self, main: Tensor, weight: Tensor) -> None:
        """For masters that are never merged, and so need no common storage."""
        self._runs[main] = [(SplitMaster.over(weight, zero_residual(weight)), slice(0, weight.numel()))]

    def pin(self, param: Tensor) -> None:
        """Notes where `param` lies. Were it moved, steps would go on changing memory that nobody reads."""
        self._addresses.append((param, param.detach()))

    def unaliased(self, main: Tensor) -> SplitMaster:
        ((master, _),) = self._runs[main]
        return master

    def read(self, main: Tensor) -> Tensor:
        """A copy on the host."""
        values = torch.empty(main.numel(), dtype=torch.float32, device="cpu")
        for window, inside, outside in self._windows(main):
            values[outside] = window.read()[inside]
        return values.view(main.shape)

    def write(self, main: Tensor, values: Tensor) -> None:
        """Sets the masters, and with them the weights."""
        values = flat(values)
        for window, inside, outside in self._windows(main):
            master = window.read()
            master[inside] = values[outside]
            window.write(master)

    def reset(self) -> None:
        """Makes every master equal to its weight."""
        for part in {id(part): part for runs in self._runs.values() for part, _ in runs}.values():
            part.low.zero_()
            part.carries.zero_()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Aliased main parameters are real inside. However it is left, the model reads weights again."""
        if any(param.data_ptr() != pinned.data_ptr() for param, pinned in self._addresses):
            raise RuntimeError("a parameter was moved after the optimizer took over its master; use copy_()")
        try:
            for region in self._regions:
                region.merge()
            for main, _, merged in self._views:
                main.data = merged
            yield
        finally:
            for main, stand_in, _ in self._views:
                main.data = stand_in
            for region in self._regions:
                region.split()

    def _windows(self, main: Tensor) -> Iterator[tuple[SplitMaster, slice, slice]]:
        """Each run, widened to start and end on whole words of carries; its place in that, and its place in `main`."""
        done = 0
        for part, span in self._runs[main]:
            lead, count = span.start % CARRIES_PER_WORD, span.stop - span.start
            stop = min(span.stop + -span.stop % CARRIES_PER_WORD, len(part.weight))
            yield part.part(slice(span.start - lead, stop)), slice(lead, lead + count), slice(done, done + count)
            done += count


def _release(params: Iterable[Tensor], mains: Iterable[Tensor]) -> None:
    """Frees the main parameters, which so far only repeat the weights. Doing it first keeps the peak near stock's."""
    not_a_number: dict[torch.device, Tensor] = {}
    for main in mains:
        if main.device not in not_a_number:
            not_a_number[main.device] = main.new_full((), torch.nan)
        main.data = not_a_number[main.device].expand(main.shape)
    for param in params:
        # Megatron's parameter norm and QK clipping use the weight where this attribute is absent.
        vars(param).pop("main_param", None)


def _paired(first: list[list[Tensor]], second: list[list[Tensor]]) -> dict[Tensor, Tensor]:
    return {a: b for groups in zip(first, second, strict=True) for a, b in zip(*groups, strict=True)}


def take_replicated(optimizer: Any, masters: Masters, aliased: bool) -> None:
    """From a Float16OptimizerWithFloat16Params, whose parameters each move into a region of their own."""
    pairs = _paired(optimizer.float16_groups, optimizer.fp32_from_float16_groups)
    main_of = {param: main for param, main in pairs.items() if param.dtype in masters.dtypes}
    _release(main_of, main_of.values())
    among = sum(param.numel() for param in main_of)
    for param, main in main_of.items():
        if aliased and param.numel():
            region, slots = Region.around(param.detach(), among)
            param.data = slots[: param.numel()].view(param.shape)
            masters.add_aliased(region, [(main, slice(0, param.numel()))])
        else:
            param.data = param.detach().contiguous()
            masters.add_unaliased(main, param)
        masters.pin(param)
    if masters.live_in_weights:
        failed_reads.protect(main_of)


def take_distributed(optimizer: Any, masters: Masters, aliased: bool) -> None:
    """From a DistributedOptimizer. Parameters move only without data parallelism, when there is no neighbour."""
    main_of = _paired(optimizer.model_float16_groups, optimizer.shard_fp32_from_float16_groups)
    shard_of = _paired(optimizer.model_float16_groups, optimizer.shard_float16_groups)
    buffers = [
        (buffer, [bucket["param_map"] for bucket in ranges[buffer.param_dtype, buffer.grad_dtype]])
        for buffer, ranges in zip(optimizer.buffers, optimizer.gbuf_ranges, strict=True)
        if buffer.param_dtype in masters.dtypes and buffer.numel
    ]
    params = [param for buffer, _ in buffers for param in buffer.params]
    _release(params, [main_of[param] for param in params if param in main_of])

    among = sum(main.numel() for main in main_of.values())
    for buffer, bucket_ranges in buffers:
        group, ranges = buffer.data_parallel_group, {p: r for ranges in bucket_ranges for p, r in ranges.items()}
        if not aliased:
            for param in ranges:
                masters.add_unaliased(main_of[param], shard_of[param])
        elif group.size() == 1:
            region, slots = Region.around(buffer.param_data, among)
            _move_buffer(optimizer, buffer, slots)
            for param in ranges:
                _move(shard_of[param], slots[_span(ranges[param]["gbuf_world"])])
            masters.add_aliased(region, [(main_of[p], _span(r["gbuf_world"])) for p, r in ranges.items()])
        else:
            for bucket, ranges in zip(buffer.buckets, bucket_ranges, strict=True):
                if ranges:
                    region = Region.within(bucket.param_data, group.rank(), group.size(), among)
                    masters.add_aliased(region, [(main_of[p], _span(r["gbuf_local"])) for p, r in ranges.items()])
    if masters.live_in_weights:
        failed_reads.protect(params)


def _span(megatron_range: Any) -> slice:
    return slice(megatron_range.start, megatron_range.end)


def _move(tensor: Tensor, target: Tensor) -> None:
    """Repoints a tensor, and the base that it would otherwise keep alive with the old memory."""
    if tensor._base is not None:
        tensor._base.data = tensor.new_empty(0)
    tensor.data = target


def _move_buffer(optimizer: Any, buffer: Any, slots: Tensor) -> None:
    for param, (start, stop, _) in buffer.param_index_map.items():
        param.data = slots[start:stop].view(param.shape)
    for bucket in buffer.buckets:
        bucket.param_data = slots[bucket.offset : bucket.offset + len(bucket.param_data)]
    buffer.__class__, buffer.slots, buffer.param_data = _BufferWithResiduals, slots, slots[: buffer.numel]
    for bucket_group in bucket_groups(optimizer):
        bucket_group.cached_param_buffer_shard_list = [None] * len(bucket_group.buckets)


def bucket_groups(optimizer: Any) -> list[Any]:
    """The model's bucket groups that gather a DistributedOptimizer's parameters."""
    own = {bucket for buffer in optimizer.buffers for bucket in buffer.buckets}
    return [
        group
        for chunk in optimizer.model_chunks
        for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups)
        if own.intersection(group.buckets)
    ]


class _BufferWithResiduals(_ParamAndGradBuffer):  # type: ignore[misc]
    """Offloading saves `param_data` and frees its whole storage, so it has to be shown the residuals as well."""

    def offload_to_cpu(self, *args: Any, **kwargs: Any) -> None:
        with self._whole_storage():
            super().offload_to_cpu(*args, **kwargs)

    def reload_from_cpu(self, *args: Any, **kwargs: Any) -> None:
        with self._whole_storage():
            super().reload_from_cpu(*args, **kwargs)

    @contextmanager
    def _whole_storage(self) -> Iterator[None]:
        weights: Tensor = vars(self)["param_data"]
        self.param_data = self.slots
        try:
            yield
        finally:
            self.param_data = weights
