"""Lays the distributed optimizer's gathered state out as this run's buffers."""

import math
from collections.abc import Iterator
from itertools import accumulate, chain, product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_npu.megatron.optimizer.foreign import halves
from mindspeed_npu.megatron.optimizer.foreign.halves import RESIDUALS, bits_of
from mindspeed_npu.megatron.optimizer.foreign.orders import Piece, orders
from mindspeed_npu.megatron.protocols.optimizers import Buffer, DistOptimizer

# Megatron does not say where its buckets ended, and each drops the gap after its last parameter.
PLACES = "mindspeed_npu_parameter_places"
# Of a parameter's start. Under reuse, MindSpeed rounds every count of units up to an even one.
_ALIGNMENTS = (64, 128)
_DEFAULT_BUCKET_SIZE, _MOST_RANKS = 40_000_000, 4096


class Layout(NamedTuple):
    """Where each piece starts in a gathered tensor, and the sizes of its buckets, which lack their padding there."""

    pieces: list[Piece]
    starts: list[int]
    buckets: list[int]

    def places(self) -> Iterator[tuple[Piece, slice]]:
        return ((each, slice(start, start + each.size)) for each, start in zip(self.pieces, self.starts, strict=True))

    def identity(self) -> tuple[object, ...]:
        return [(id(param), expert) for param, expert in self.pieces], self.starts, sum(self.buckets)


def own_layout(buffer: Buffer) -> Layout:
    sizes = [bucket.numel_unpadded for bucket in buffer.buckets]
    padding = [bucket.offset - start for bucket, start in zip(buffer.buckets, accumulate([0, *sizes]), strict=False)]
    starts = [start - padding[bucket] for start, _, bucket in buffer.param_index_map.values()]
    return Layout(list(map(Piece, buffer.param_index_map)), starts, sizes)


def recorded_places(optimizer: DistOptimizer) -> dict[str, Any]:
    """An entry for a gathered state, if other buckets would put a parameter elsewhere."""
    places = {
        index: [(start, piece.size) for piece, start in zip(own.pieces, own.starts, strict=True)]
        for index, own in enumerate(map(own_layout, optimizer.buffers))
        if own.starts != _layout(own.pieces, 64, None).starts
    }
    return {PLACES: places} if places else {}


def converted(optimizer: DistOptimizer, state: dict[Any, Any], is_ours: bool) -> dict[Any, Any]:
    """`state`, with plain masters in the optimizer's own places. A part that is no gathered state stays as it is."""
    residuals = state.get(RESIDUALS, [None] * len(optimizer.buffers))
    if len(residuals) != len(optimizer.buffers):
        raise ValueError(f"{RESIDUALS} has {len(residuals)} entries for {len(optimizer.buffers)} buffers")
    result = {key: value for key, value in state.items() if key not in (RESIDUALS, PLACES)}
    for index, buffer in enumerate(optimizer.buffers):
        dtypes = buffer.param_dtype, buffer.grad_dtype
        saved = dict(state.get(index, {}).get(dtypes, {}))
        names = [name for name, value in saved.items() if isinstance(value, Tensor)]
        forms = {(saved[name].dtype, saved[name].shape) for name in names}
        is_whole = "param" in names and forms == {(torch.float32, (saved.get("numel_unpadded"),))}
        # Megatron itself deals with the state of 8-bit parameters.
        if not is_whole or any(each.param_dtype.itemsize == 1 for each in optimizer.buffers):
            continue
        own, size = own_layout(buffer), saved["numel_unpadded"]
        presumed = own if size == buffer.numel_unpadded else None
        if places := state.get(PLACES, {}).get(index):
            fits = [count for _, count in places] == [piece.size for piece in own.pieces] and sum(places[-1]) <= size
            presumed = Layout(own.pieces, [start for start, _ in places], [size]) if fits else None
        is_split = RESIDUALS in state and buffer.param_dtype == torch.bfloat16
        if is_split and not (isinstance(residuals[index], Tensor) and residuals[index].element_size() == 2):
            raise ValueError(f"{RESIDUALS} must hold one 16-bit tensor a buffer; converting it changes its bits")
        layouts = chain([presumed] if presumed else [], _layouts(optimizer, buffer, size, is_ours))
        layout = _recognized(layouts, saved, residuals[index] if is_split else None, buffer) or presumed
        if layout is None:
            raise ValueError(
                f"buffer {index} has numel_unpadded {size}, expected {buffer.numel_unpadded}, and is no other layout "
                "of the model's weights. Load the model first"
            )
        if layout.identity() != own.identity():
            saved |= {name: _moved(saved[name], layout, own) for name in names}
        result[index] = {dtypes: {**saved, "numel_unpadded": buffer.numel_unpadded}}
    return result


def _recognized(
    layouts: Iterator[Layout], saved: dict[str, Any], residuals: Tensor | None, buffer: Buffer
) -> Layout | None:
    """The first layout under which the model's weights are found. Split masters in `saved` are replaced by plain."""
    raw = saved["param"].detach().cpu()
    for layout in layouts:
        masters = None
        if residuals is not None:
            masters = _from_shards(layout, raw, bits_of(residuals), buffer.data_parallel_group.size())
        elif halves.is_split([(piece.weight, raw[place]) for piece, place in layout.places()]):
            masters = torch.zeros_like(raw)
            for _, place in layout.places():
                masters[place] = halves.unsplit(raw[place])
        elif all(piece.fits(raw[place]) for piece, place in layout.places()):
            return layout
        if masters is not None:
            saved["param"] = masters
            halves.restore_ties([masters], [saved])
            return layout
    if residuals is not None or halves.looks_split(raw):
        raise ValueError(halves.UNREADABLE)
    return None


def _moved(values: Tensor, layout: Layout, own: Layout) -> Tensor:
    moved = values.new_zeros(sum(own.buckets))
    targets = {piece.param: moved[place] for piece, place in own.places()}
    for piece, place in layout.places():
        target = piece.of(targets[piece.param])
        target.copy_(values[place].view(target.shape))
    return moved


def _layouts(optimizer: DistOptimizer, buffer: Buffer, size: int, is_ours: bool) -> Iterator[Layout]:
    """Those of that size."""
    limits = dict.fromkeys([optimizer.ddp_config.bucket_size, None, _DEFAULT_BUCKET_SIZE])
    params = list(buffer.param_index_map)[::-1]
    for (pieces,) in [[list(map(Piece, params))]] if is_ours else orders([params]):
        for alignment, limit, ranks in product(
            _ALIGNMENTS, limits, dict.fromkeys([1, buffer.data_parallel_group.size()])
        ):
            if sum((layout := _layout(pieces[::-1], alignment, limit, ranks)).buckets) == size:
                yield layout


def _layout(pieces: list[Piece], alignment: int, limit: int | None, ranks: int = 1) -> Layout:
    """Megatron's rule. An embedding that two stages hold is alone; 0.12 pads the bucket before it for its `ranks`."""
    starts, buckets, done, filled = [], [], 0, 0
    for piece in pieces:
        filled, is_alone = _padded(filled, alignment), getattr(piece.param, "shared_embedding", False)
        if is_alone and filled:
            buckets.append(_padded(filled, math.lcm(ranks, 128) * alignment // 64) if filled % ranks else filled)
            done, filled = done + buckets[-1], 0
        starts.append(done + filled)
        filled += piece.size
        if is_alone or (limit is not None and filled >= limit):
            buckets.append(filled)
            done, filled = done + filled, 0
    return Layout(pieces, starts, [*buckets, filled] if filled else buckets)


def _padded(count: int, unit: int) -> int:
    return count + -count % unit


def _shardings(buckets: list[int], total: int, likely: int) -> Iterator[tuple[int, list[int]]]:
    """Each data-parallel size at which MindSpeed pads these buckets to `total`, with the sizes of their shards."""
    for ranks in dict.fromkeys([max(likely, 2), *range(2, _MOST_RANKS + 1)]):
        # By default, for a high bus bandwidth, and under --param-and-grad-buffer-pad.
        units = (2 * math.lcm(ranks, 128), 2 * math.lcm(ranks, 2**16), *(ranks << power for power in range(6, 13)))
        for sizes in dict.fromkeys(tuple(_padded(n, unit) for n in buckets) for unit in units if total % unit == 0):
            if sum(sizes) == total:
                yield ranks, [size // ranks for size in sizes]


def _from_shards(layout: Layout, saved: Tensor, residuals: Tensor, likely_ranks: int) -> Tensor | None:
    weights, is_real = torch.zeros_like(saved, dtype=torch.int16), torch.zeros_like(saved, dtype=torch.bool)
    for piece, place in layout.places():
        weights[place], is_real[place] = bits_of(piece.weight), True
    buckets = list(zip(*(each.split(layout.buckets) for each in (saved, weights, is_real)), strict=True))
    for ranks, shards in _shardings(layout.buckets, len(residuals), likely_ranks):
        if all(_holds_shards(ranks, shard, *bucket) for bucket, shard in zip(buckets, shards, strict=True)):
            by_bucket = zip(residuals.view(ranks, -1).split(shards, dim=1), layout.buckets, strict=True)
            return halves.joined(weights, torch.cat([each.flatten()[:size] for each, size in by_bucket]))
    return None


def _holds_shards(ranks: int, size: int, saved: Tensor, weights: Tensor, is_real: Tensor) -> bool:
    """Rank 0's memory starts with its own weights. Any other's ends with them, after its neighbour's or a copy."""

    def shard(values: Tensor, rank: int) -> Tensor:
        part = values[rank * size : (rank + 1) * size]
        return F.pad(part, (0, size - len(part)))

    def holds(rank: int, half: int, owner: int) -> bool:
        found = bits_of(shard(saved, rank)).view(2, size)[half]
        is_known = shard(is_real, rank).repeat_interleave(2).view(2, size)[half] & shard(is_real, owner)
        return not ((found != shard(weights, owner)) & is_known).any()

    others = (holds(rank, 1, rank) and (holds(rank, 0, rank - 1) or holds(rank, 0, rank)) for rank in range(1, ranks))
    return holds(0, 0, 0) and all(others)
