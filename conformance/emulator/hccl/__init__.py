"""HCCL over gloo.

torch's collective operators get new kernels for NPU tensors, so every caller is served: Python, C++ such as
DistributedDataParallel's reducer, and groups with a backend for each device.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.emulator.dispatch.interception import override
from conformance.emulator.dispatch.operators import host_only
from conformance.emulator.errors import RefusedError
from conformance.emulator.hccl.backend import Backend
from conformance.emulator.hccl.routes import Routes
from conformance.emulator.hccl.transport import Route

# C++ holds a backend without holding its Python half, which has to live as long as the group.
_backends: WeakKeyDictionary[dist.ProcessGroup, Backend] = WeakKeyDictionary()


def _refuse(reason: str) -> Callable[..., list[Route]]:
    def routes(*_: Any, **__: Any) -> list[Route]:
        raise RefusedError(reason)

    return routes


# For each operator: what it is called, and its routes from its arguments, of which `a` is a mapping by name.
_COLLECTIVES: dict[str, tuple[str, Callable[[Routes, dict[str, Any]], list[Route]]]] = {
    "allreduce_": ("all_reduce", lambda r, a: [r.all_reduce(each, a["reduce_op"]) for each in a["tensors"]]),
    "allreduce_coalesced_": ("all_reduce", lambda r, a: [r.all_reduce(each, a["reduce_op"]) for each in a["tensors"]]),
    "reduce_": ("reduce", lambda r, a: [r.reduce(each, a["reduce_op"], a["root_rank"]) for each in a["tensors"]]),
    "broadcast_": ("broadcast", lambda r, a: [r.broadcast(each, a["root_rank"]) for each in a["tensors"]]),
    "allgather_": ("all_gather", lambda r, a: [*map(r.all_gather, a["output_tensors"], a["input_tensors"])]),
    "_allgather_base_": ("all_gather", lambda r, a: [r.all_gather_flat(a["output_tensor"], a["input_tensor"])]),
    "allgather_into_tensor_coalesced_": (
        "all_gather",
        lambda r, a: [*map(r.all_gather_flat, a["outputs"], a["inputs"])],
    ),
    "reduce_scatter_": (
        "reduce_scatter",
        lambda r, a: [r.reduce_scatter(a["output_tensors"][0], a["input_tensors"][0], a["reduce_op"])],
    ),
    "_reduce_scatter_base_": (
        "reduce_scatter",
        lambda r, a: [r.reduce_scatter_flat(a["output_tensor"], a["input_tensor"], a["reduce_op"])],
    ),
    "reduce_scatter_tensor_coalesced_": (
        "reduce_scatter",
        lambda r, a: [
            r.reduce_scatter_flat(*pair, a["reduce_op"]) for pair in zip(a["outputs"], a["inputs"], strict=True)
        ],
    ),
    "scatter_": (
        "scatter",
        lambda r, a: [r.scatter(a["output_tensors"][0], next(iter(a["input_tensors"]), []), a["root_rank"])],
    ),
    "alltoall_": ("all_to_all", lambda r, a: [r.all_to_all(a["output_tensors"], a["input_tensors"])]),
    "alltoall_base_": (
        "all_to_all",
        lambda r, a: [r.all_to_all_flat(a["output"], a["input"], a["output_split_sizes"], a["input_split_sizes"])],
    ),
    "barrier": ("barrier", lambda r, a: [Route()]),
    "send": ("send", lambda r, a: [r.send(each, a["dst"]) for each in a["tensors"]]),
    "recv_": ("recv", lambda r, a: [r.recv(each, a["src"]) for each in a["tensors"]]),
    "recv_any_source_": ("recv", _refuse("HCCL cannot receive from any source: name src.")),
    "gather_": ("gather", _refuse("HCCL has no gather: call torch.distributed.gather, which torch_npu replaces.")),
    "allgather_coalesced_": ("all_gather", _refuse("HCCL has no all_gather_coalesced on lists of lists.")),
}


def install() -> None:
    dist.Backend.register_backend("hccl", Backend, extended_api=True, devices=["npu"])
    for operator, (name, routes) in _COLLECTIVES.items():
        override(f"c10d::{operator}", _kernel(operator, name, routes))

    group: Any = dist.ProcessGroup
    register, start, end = group._register_backend, group._start_coalescing, group._end_coalescing
    shut_down = group.shutdown

    def register_backend(self: dist.ProcessGroup, device: torch.device, backend_type: Any, backend: Any = None) -> None:
        register(self, device, backend_type, backend)
        if isinstance(backend := getattr(backend, "wrapped_pg", backend), Backend):
            _backends[self] = backend

    def start_coalescing(self: dist.ProcessGroup, device: torch.device) -> Any:
        return _backends[self].start_coalescing() if _serves(self, device) else start(self, device)

    def end_coalescing(self: dist.ProcessGroup, device: torch.device) -> Any:
        return _backends[self].end_coalescing() if _serves(self, device) else end(self, device)

    def shutdown(self: dist.ProcessGroup) -> None:
        if self in _backends:
            _backends[self].is_connected = False
        shut_down(self)

    group.shutdown = shutdown
    group._register_backend = register_backend
    group._start_coalescing = start_coalescing
    group._end_coalescing = end_coalescing


def _serves(group: dist.ProcessGroup, device: torch.device) -> bool:
    return group in _backends and torch.device(device).type == "npu"


def _kernel(operator: str, name: str, routes: Callable[[Routes, dict[str, Any]], list[Route]]) -> Callable[..., Any]:
    real = torch.library.get_kernel(f"c10d::{operator}", "PrivateUse1")
    schema = getattr(torch.ops.c10d, operator).default._schema
    names = [argument.name for argument in schema.arguments]
    returns_outputs = len(schema.returns) == 2

    def kernel(keys: Any, /, *args: Any) -> Any:
        arguments = dict(zip(names, args, strict=False))
        backend = _backends.get(dist.ProcessGroup.unbox(arguments["process_group"]))
        if backend is None:
            return real.call_boxed(keys, *args)
        if "reduce_op" in arguments:
            arguments["reduce_op"] = dist.ReduceOp.RedOpType(arguments["reduce_op"].op()).name
        with host_only():
            chosen = routes(backend.routes, arguments)
        work = backend.launch(name, chosen, _flat(args[0]))
        if not arguments.get("async_op", True) and backend.coalesced is None:
            work.wait()
        return (args[0], work.boxed()) if returns_outputs else work.boxed()

    return kernel


def _flat(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [tensor for each in value for tensor in _flat(each)]
