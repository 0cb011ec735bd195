"""Matmuls fused with a collective: all-gather and reduce-scatter, and all-to-all around a grouped matmul."""

from collections.abc import Sequence
from functools import reduce
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from conformance.emulator.chips import active_chip
from conformance.emulator.dispatch.registry import models
from conformance.emulator.hccl.backend import Backend, communicator, exchange_now
from conformance.emulator.hccl.transport import Route
from conformance.emulator.models.limits import HALVES, Limits, is_transposed

_MIN_BYTES_MOVED = 2 * 2**20
_MAX_TOKENS = 52_428_799

# The communicators that fused operators have used. A claim ends when its group is destroyed.
_fusing_on_a2: WeakSet[Backend] = WeakSet()


def _exchange(name: str, hcom: str, sends: Sequence[Tensor], rows: Sequence[int]) -> list[Tensor]:
    """Sends one matrix to each rank, and receives so many rows from each."""
    received = [sends[0].new_empty(count, sends[0].shape[1]) for count in rows]
    exchange_now(hcom, len(sends), name, Route(dict(enumerate(sends)), dict(enumerate(received))))
    return received


def _check_tensor_parallel(
    limits: Limits, x: Tensor, weight: Tensor, hcom: str, world_size: int, options: dict[str, Any]
) -> None:
    limits.unmodelled(**{name: options.get(name) for name in ("x1_scale", "x2_scale")})
    limits.dtype("input", x, HALVES)
    limits.dtype("x2", weight, (x.dtype,))
    limits.axes("input", x, 2, 2)
    limits.axes("x2", weight, 2, 2)
    limits.require(x.shape[1] == len(weight), f"input has k = {x.shape[1]} but x2 has k = {len(weight)}")
    limits.require(256 <= len(weight) < 65535, f"k must be from 256 to 65534, not {len(weight)}")
    limits.require(x.is_contiguous() or not is_transposed(x), "input must not be a transposed view")
    sizes = (2, 4, 8) if active_chip() == "a2" else (2, 4, 8, 16, 32)
    limits.require(world_size in sizes, f"world_size must be one of {sizes}")
    limits.require(options.get("bias") is None or not options["bias"].any(), "a non-zero bias is unsupported")
    limits.require(
        not (options.get("gather_index") or options.get("comm_turn")), "gather_index and comm_turn must be 0"
    )
    backend = communicator(hcom, world_size)
    if active_chip() == "a2":
        shared = all(other is backend or not other.is_connected for other in _fusing_on_a2)
        limits.require(shared, "all fused operators must share one hcom")
        _fusing_on_a2.add(backend)


@models("npu_all_gather_base_mm")
def all_gather_mm(
    x: Tensor, weight: Tensor, hcom: str, world_size: int, **options: Any
) -> tuple[Tensor, Tensor | None]:
    limits = Limits("npu_all_gather_base_mm")
    gather_output = options.get("gather_output", True)
    limits.require(gather_output or options.get("comm_mode") != "aiv", "comm_mode 'aiv' needs gather_output")
    _check_tensor_parallel(limits, x, weight, hcom, world_size, options)
    gathered = torch.cat(_exchange(limits.operator, hcom, [x] * world_size, [len(x)] * world_size))
    return gathered.float() @ weight.float(), gathered if gather_output else None


@models("npu_mm_reduce_scatter_base")
def mm_reduce_scatter(x: Tensor, weight: Tensor, hcom: str, world_size: int, **options: Any) -> Tensor:
    """Each rank's product is rounded before it travels, and the sum is taken in that dtype."""
    limits = Limits("npu_mm_reduce_scatter_base")
    limits.require(options.get("reduce_op", "sum") == "sum", "reduce_op must be 'sum'")
    _check_tensor_parallel(limits, x, weight, hcom, world_size, options)
    rows = [len(x) // world_size] * world_size
    products = (x.float() @ weight.float()).to(x.dtype).split(rows)
    return reduce(torch.add, _exchange(limits.operator, hcom, products, rows))


def _expert_weights(
    limits: Limits, x: Tensor, weight: Tensor, hcom: str, size: int, counts: Sequence[Sequence[int]], options: Any
) -> Tensor:
    """Checks a call, and gives the weights as [experts, H, N] in fp32. `counts` are those sent and those received."""
    limits.chips("a3")
    limits.require(
        options.get("send_counts_tensor") is None and options.get("recv_counts_tensor") is None,
        "the counts must be host lists",
    )
    limits.dtype("gmm_x", x, HALVES)
    limits.dtype("gmm_weight", weight, (x.dtype,))
    limits.axes("gmm_x", x, 2, 2)
    limits.axes("gmm_weight", weight, 3, 3)
    weight = weight.mT if options.get("trans_gmm_weight") else weight
    experts = len(weight)
    limits.require(size in (8, 16, 32, 64, 128), "ep_world_size must be 8, 16, 32, 64 or 128")
    limits.require(experts <= 32 and experts * size <= 256, "there can be 32 experts on a rank, and 256 in all")
    limits.require(max(weight.shape[1:]) < 65536, "H and N must be below 65536")
    limits.require(x.shape[1] == weight.shape[1], f"gmm_x has H = {x.shape[1]} but gmm_weight has {weight.shape[1]}")
    limits.require(len(hcom) < 128, "hcom must be shorter than 128 characters")
    for each in counts:
        limits.require(len(each) == experts * size and min(each) >= 0, f"the counts must be {experts * size} sizes")
        limits.require(1 <= sum(each) <= _MAX_TOKENS, "a rank must send, and receive, 1 to 52,428,799 tokens")
    limits.require(sum(counts[0]) == len(x), f"send_counts must add up to the {len(x)} rows of gmm_x")
    return weight.float()


def _all_to_all(limits: Limits, hcom: str, rows: Tensor, sent: Tensor, received: Tensor) -> Tensor:
    """`sent` and `received` are counts as [ranks, experts]."""
    moved = max(int(sent.sum()), int(received.sum())) * rows.shape[1] * rows.element_size()
    limits.require(moved >= _MIN_BYTES_MOVED, f"each card must move at least 2 MB, not {moved} bytes")
    return torch.cat(_exchange(limits.operator, hcom, rows.split(sent.sum(1).tolist()), received.sum(1).tolist()))


def _regrouped(rows: Tensor, counts: Tensor) -> Tensor:
    """From the order of `counts`, a matrix of run lengths, to the order of its transpose."""
    runs = rows.split(counts.flatten().tolist())
    return torch.cat([run for column in range(counts.shape[1]) for run in runs[column :: counts.shape[1]]])


def _by_expert(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    groups = rows.float().split(counts.sum(0).tolist())
    return torch.cat([group @ weight for group, weight in zip(groups, weights, strict=True)])


def _shared_expert(limits: Limits, options: dict[str, Any]) -> Tensor | None:
    x, weight = options.get("mm_x"), options.get("mm_weight")
    if x is None or weight is None:
        limits.require(x is None and weight is None, "mm_x and mm_weight go together")
        return None
    limits.require(x.shape[1] <= 12288, "the shared expert's hidden size must be at most 12288")
    return torch.mm(x.float(), (weight.t() if options.get("trans_mm_weight") else weight).float())


@models("npu_alltoallv_gmm")
def alltoallv_gmm(
    x: Tensor, weight: Tensor, hcom: str, size: int, *counts: Sequence[int], **options: Any
) -> tuple[Tensor | None, ...]:
    limits = Limits("npu_alltoallv_gmm")
    weights = _expert_weights(limits, x, weight, hcom, size, counts, options)
    sent, received = torch.tensor(counts).view(2, size, -1)
    tokens = _regrouped(_all_to_all(limits, hcom, x, sent, received), received)
    permuted = tokens if options.get("permute_out_flag") else None
    return _by_expert(tokens, weights, received), _shared_expert(limits, options), permuted


@models("npu_gmm_alltoallv")
def gmm_alltoallv(
    x: Tensor, weight: Tensor, hcom: str, size: int, *counts: Sequence[int], **options: Any
) -> tuple[Tensor | None, ...]:
    limits = Limits("npu_gmm_alltoallv")
    weights = _expert_weights(limits, x, weight, hcom, size, counts, options)
    sent, received = torch.tensor(counts).view(2, size, -1)
    products = _regrouped(_by_expert(x, weights, sent).to(x.dtype), sent.t())
    return _all_to_all(limits, hcom, products, sent, received), _shared_expert(limits, options)
