"""Takes over the fp32 main parameters of a Megatron optimizer and stores them split."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from mindspeed_npu.backends.masters import CARRIES_PER_WORD
from mindspeed_npu.master_weights.split import SplitMaster, flat
from mindspeed_npu.megatron.optimizer import failed_reads, parking
from mindspeed_npu.megatron.optimizer.region import Apart, Region, Weights
from mindspeed_npu.megatron.protocols.optimizers import Bucket, BucketGroup, DistOptimizer, Float16Optimizer, Range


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
        self.weights: dict[Tensor, Weights] = {}
        self.apart: dict[Tensor, Apart] = {}
        self._regions: list[Region] = []
        self._places: dict[Tensor, tuple[Apart | Region, slice]] = {}

    def __contains__(self, main: Tensor) -> bool:
        return main in self.weights

    def add_aliased(self, region: Region, mains: Iterable[tuple[Tensor, Weights, slice]]) -> None:
        self._regions.append(region)
        for main, weights, elements in mains:
            self.weights[main], self._places[main] = weights, (region, elements)

    def add_unaliased(self, main: Tensor, weights: Weights) -> None:
        self.weights[main], self.apart[main] = weights, Apart(weights)
        self._places[main] = self.apart[main], slice(0, main.numel())

    def move(self, main: Tensor, device: torch.device) -> None:
        """Moves what is kept of this master besides its weight."""
        home, _ = self._places[main]
        home.residual = home.residual.to(device)

    def read(self, main: Tensor) -> Tensor:
        """A copy on the host."""
        values = torch.empty(main.numel(), dtype=torch.float32, device="cpu")
        for window, inside, outside in self._windows(main):
            values[outside] = _beside_weights(window).read()[inside]
        return values.view(main.shape)

    def write(self, main: Tensor, values: Tensor) -> None:
        """Sets the masters, and with them the weights."""
        values = flat(values)
        for window, inside, outside in self._windows(main):
            master = (near := _beside_weights(window)).read()
            master[inside] = values[outside]
            near.write(master)
            window.low.copy_(near.low)
            window.carries.copy_(near.carries)

    def reset(self) -> None:
        """Makes every master equal to its weight."""
        for home in {home for home, _ in self._places.values()}:
            home.residual.view(torch.float16).zero_()

    @contextmanager
    def stepping(self, merge_all: bool = False) -> Iterator[None]:
        """Aliased main parameters, or all, are real inside. However it is left, the model reads weights again."""
        homes: list[Apart | Region] = [*self._regions, *(self.apart.values() if merge_all else ())]
        stand_ins = {main: main.detach() for main in self._places if merge_all or main not in self.apart}
        for main, weights in self.weights.items():
            self.move(main, weights().device)
        try:
            for home in homes:
                home.merge()
            for main in stand_ins:
                home, elements = self._places[main]
                parking.point(main, home.masters(elements).view(main.shape), watched=False)
            yield
        finally:
            for main, stand_in in stand_ins.items():
                parking.point(main, stand_in, watched=True)
            for home in homes:
                home.split()

    def _windows(self, main: Tensor) -> Iterator[tuple[SplitMaster, slice, slice]]:
        """Each run, widened to start and end on whole words of carries; its place in that, and its place in `main`."""
        done, (home, elements) = 0, self._places[main]
        for part, span in home.runs(elements):
            lead, count = span.start % CARRIES_PER_WORD, span.stop - span.start
            stop = min(span.stop + -span.stop % CARRIES_PER_WORD, len(part.weight))
            yield part.part(slice(span.start - lead, stop)), slice(lead, lead + count), slice(done, done + count)
            done += count


def _beside_weights(master: SplitMaster) -> SplitMaster:
    """Either the model or the optimizer may be parked on the host."""
    return SplitMaster(*(part.to(master.weight.device) for part in master))


def stand_in(shape: torch.Size, device: torch.device) -> Tensor:
    return torch.full((), torch.nan, dtype=torch.float32, device=device).expand(shape)


def _release(params: Iterable[Tensor], mains: Iterable[Tensor]) -> None:
    """Frees the main parameters, which so far only repeat the weights. Doing it first keeps the peak near stock's."""
    for main in mains:
        main.data = stand_in(main.shape, main.device)
    for param in params:
        # Megatron's parameter norm and QK clipping use the weight where this attribute is absent.
        vars(param).pop("main_param", None)


def paired(first: list[list[Tensor]], second: list[list[Tensor]]) -> dict[Tensor, Tensor]:
    return {a: b for groups in zip(first, second, strict=True) for a, b in zip(*groups, strict=True)}


def _flat_weights(tensor: Tensor, elements: slice = slice(None)) -> Tensor:
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError("the weights' storage has been emptied, and masters need it: bring the model back first")
    return tensor.detach().view(-1)[elements]


def _bucket_weights(bucket: Bucket) -> Tensor:
    return _flat_weights(bucket.param_data)


def take_replicated(optimizer: Float16Optimizer, masters: Masters) -> None:
    """From a Float16OptimizerWithFloat16Params."""
    pairs = paired(optimizer.float16_groups, optimizer.fp32_from_float16_groups)
    main_of = {param: main for param, main in pairs.items() if param.dtype in masters.dtypes}
    _release(main_of, main_of.values())
    for param, main in main_of.items():
        param.data = param.detach().contiguous()
        masters.add_unaliased(main, partial(_flat_weights, param))
    if masters.live_in_weights:
        failed_reads.protect(main_of)


def take_distributed(optimizer: DistOptimizer, masters: Masters, aliased: bool) -> None:
    """From a DistributedOptimizer. Aliasing needs a neighbour, and so data parallelism."""
    main_of = paired(optimizer.model_float16_groups, optimizer.shard_fp32_from_float16_groups)
    buffers = [
        (buffer, [bucket["param_map"] for bucket in ranges[buffer.param_dtype, buffer.grad_dtype]])
        for buffer, ranges in zip(optimizer.buffers, optimizer.gbuf_ranges, strict=True)
        if buffer.param_dtype in masters.dtypes and buffer.numel
    ]
    params = [param for buffer, _ in buffers for param in buffer.params]
    _release(params, [main_of[param] for param in params if param in main_of])

    among = sum(main.numel() for main in main_of.values())
    for buffer, bucket_ranges in buffers:
        group = buffer.data_parallel_group
        for bucket, ranges in zip(buffer.buckets, bucket_ranges, strict=True):
            shards = [
                (main_of[param], partial(_flat_weights, param, span_of(each["param"])), span_of(each["gbuf_local"]))
                for param, each in ranges.items()
            ]
            if aliased and group.size() > 1 and shards:
                masters.add_aliased(Region(partial(_bucket_weights, bucket), group.rank(), group.size(), among), shards)
            else:
                for main, weights, _ in shards:
                    masters.add_unaliased(main, weights)
    if masters.live_in_weights:
        failed_reads.protect(params)


def span_of(megatron_range: Range) -> slice:
    return slice(megatron_range.start, megatron_range.end)


def bucket_groups(optimizer: DistOptimizer) -> list[BucketGroup]:
    """The model's bucket groups that gather a DistributedOptimizer's parameters."""
    own = {bucket for buffer in optimizer.buffers for bucket in buffer.buckets}
    return [
        group
        for chunk in optimizer.model_chunks
        for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups)
        if own.intersection(group.buckets)
    ]
