"""Each collective as a route between ranks, within HCCL's limits on dtypes, reductions and layout."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from conformance.emulator.chips import active_chip
from conformance.emulator.errors import MissingModelError, RefusedError
from conformance.emulator.hccl.transport import Reduction, Route

_REDUCED = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
_REDUCED_ON_950 = {torch.float64, torch.uint64}
_WIDENED_BY_ALL_REDUCE = {torch.bool, torch.uint8}
_MOVED = {
    *(*_REDUCED, *_REDUCED_ON_950, *_WIDENED_BY_ALL_REDUCE),
    *(torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.float8_e5m2),
}
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}


def _check(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.device.type != "npu":
            raise RefusedError(f"HCCL takes NPU tensors, not one on {tensor.device}.")
        if tensor.dtype not in _MOVED or tensor.dtype != tensors[0].dtype:
            raise RefusedError(f"HCCL cannot move dtypes {sorted({str(each.dtype) for each in tensors})} in one call.")
        if not tensor.is_contiguous():
            raise RefusedError(f"HCCL takes contiguous tensors, not strides {tensor.stride()}.")


def _reduction(kind: str, dtype: torch.dtype, *, widens: bool = False) -> Reduction:
    if kind == "PREMUL_SUM":
        raise MissingModelError("The NPU emulator has no model of PREMUL_SUM: multiply first, and reduce with SUM.")
    allowed = _REDUCED | (_REDUCED_ON_950 if active_chip() == "950" else set())
    widened = widens and dtype in _WIDENED_BY_ALL_REDUCE
    if dtype not in allowed and not widened:
        raise RefusedError(f"HCCL on {active_chip()} cannot reduce {dtype}.")
    if kind not in _COMBINE or (kind == "AVG" and not dtype.is_floating_point):
        raise RefusedError(f"HCCL has no {kind} reduction of {dtype}.")

    def combine(parts: Sequence[Tensor]) -> Tensor:
        if widened or dtype == torch.uint64:
            parts = [part.long() for part in parts]
        total = reduce(_COMBINE[kind], parts)
        return total / len(parts) if kind == "AVG" else total

    return combine


def _pieces(whole: Tensor, rows: Sequence[int], size: int) -> list[Tensor]:
    """One piece for each rank: `rows` of the first axis each, or equal shares if that is empty."""
    if not rows:
        if whole.numel() % size:
            raise RefusedError(f"{whole.numel()} elements cannot be split evenly over {size} ranks.")
        return list(whole.view(size, whole.numel() // size))
    if len(rows) != size or sum(rows) != len(whole):
        raise RefusedError(f"Split sizes {list(rows)} do not cover {len(whole)} rows on {size} ranks.")
    return list(whole.split_with_sizes(rows))


def _check_count(tensors: Sequence[Tensor], own: Tensor, rank: int, size: int) -> None:
    if len(tensors) != size or tensors[rank].numel() != own.numel():
        raise RefusedError(
            f"A group of {size} needs {size} pieces, with {own.numel()} elements in piece {rank}, "
            f"not pieces of {[tensor.numel() for tensor in tensors]}."
        )


class Routes:
    """The collectives as one rank of a group sees them."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size

    def _everyone(self, tensor: Tensor) -> dict[int, Tensor]:
        return dict.fromkeys(range(self.size), tensor)

    def all_reduce(self, tensor: Tensor, op: str) -> Route:
        _check(tensor)
        return Route(self._everyone(tensor), self._everyone(tensor), _reduction(op, tensor.dtype, widens=True))

    def reduce(self, tensor: Tensor, op: str, root: int) -> Route:
        _check(tensor)
        return Route({root: tensor}, self._everyone(tensor) if self.rank == root else {}, _reduction(op, tensor.dtype))

    def broadcast(self, tensor: Tensor, root: int) -> Route:
        _check(tensor)
        if self.rank != root:
            return Route(receives={root: tensor})
        return Route(sends={peer: tensor for peer in range(self.size) if peer != root})

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> Route:
        _check(tensor, *outputs)
        _check_count(outputs, tensor, self.rank, self.size)
        sends, receives = self._everyone(tensor), dict(enumerate(outputs))
        if outputs[self.rank].data_ptr() == tensor.data_ptr():
            del sends[self.rank], receives[self.rank]  # In place, a rank's own piece is only read.
        return Route(sends, receives)

    def all_gather_flat(self, output: Tensor, tensor: Tensor, rows: Sequence[int] = ()) -> Route:
        _check(tensor, output)
        return self.all_gather(_pieces(output, rows, self.size), tensor)

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: str) -> Route:
        _check(output, *inputs)
        _check_count(inputs, output, self.rank, self.size)
        return Route(dict(enumerate(inputs)), self._everyone(output), _reduction(op, output.dtype))

    def reduce_scatter_flat(self, output: Tensor, tensor: Tensor, op: str, rows: Sequence[int] = ()) -> Route:
        _check(output, tensor)
        return self.reduce_scatter(output, _pieces(tensor, rows, self.size), op)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> Route:
        _check(output, *inputs)
        if self.rank == root:
            _check_count(inputs, output, self.rank, self.size)
        return Route(dict(enumerate(inputs)), {root: output})

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Route:
        _check(*outputs, *inputs)
        if any(tensor.dim() == 0 for tensor in (*outputs, *inputs)):
            raise RefusedError("HCCL's all-to-all refuses 0-d tensors.")
        if len(inputs) != self.size:
            raise RefusedError(f"A group of {self.size} needs {self.size} inputs, not {len(inputs)}.")
        _check_count(outputs, inputs[self.rank], self.rank, self.size)
        return Route(dict(enumerate(inputs)), dict(enumerate(outputs)))

    def all_to_all_flat(
        self, output: Tensor, tensor: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
    ) -> Route:
        _check(output, tensor)
        if output.dim() == 0 or tensor.dim() == 0:
            raise RefusedError("HCCL's all-to-all refuses 0-d tensors.")
        return self.all_to_all(_pieces(output, output_rows, self.size), _pieces(tensor, input_rows, self.size))

    def send(self, tensor: Tensor, peer: int) -> Route:
        _check(tensor)
        return Route(sends={peer: tensor}, peer=peer)

    def recv(self, tensor: Tensor, peer: int) -> Route:
        _check(tensor)
        return Route(receives={peer: tensor}, peer=peer)
