"""Measures savings from what happened: live storages, and the collectives that were issued."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, compress, repeat, starmap
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_MOST_COLLECTIONS = 8


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    """The memory behind some tensors, each storage counted once."""
    return sum(storage.nbytes() for storage in _storages(tensors))


def collect_garbage() -> None:
    """Until there is none. A dropped Megatron model takes two passes, since its hooks hold it from inside autograd."""
    for _ in range(_MOST_COLLECTIONS):
        if not gc.collect():
            return


class _Observer(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler, which takes seconds, to hide the mode from it.
        return False


class NewStorages(_Observer):
    """Follows the storages that its block allocates, on `device` if given. Ask `live_bytes()` inside it or later.

    Watching operators finds the tensors that only autograd holds, and the garbage collector those of other threads.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kind = device.type if device else None
        self._earlier = WeakSet(_storages(_python_tensors()))
        self._produced: WeakSet[UntypedStorage] = WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._produced.update(_storages(leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)))
        return result

    def live_bytes(self) -> int:
        collect_garbage()
        live = {*self._produced, *_storages(_python_tensors())}
        new = (storage for storage in live if storage not in self._earlier)
        return sum(storage.nbytes() for storage in new if self._kind in (None, storage.device.type))


@dataclass(frozen=True)
class Collective:
    """One call. `nbytes` and `address` describe its first argument, which is the result's buffer."""

    name: str
    ranks: tuple[int, ...]
    nbytes: int
    address: int


class Collectives(_Observer):
    """Lists in `calls` the collectives that its block issues, under c10d's names ("_allgather_base_")."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Collective] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d" and (buffers := [t for t in tree_leaves(args[0]) if isinstance(t, Tensor)]):
            group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
            self.calls.append(
                Collective(
                    name=func.__name__.partition(".")[0],
                    ranks=tuple(dist.get_process_group_ranks(group)),
                    nbytes=sum(buffer.nbytes for buffer in buffers),
                    address=buffers[0].data_ptr(),
                )
            )
        return func(*args, **(kwargs or {}))

    @property
    def gathered_bytes(self) -> int:
        return sum(call.nbytes for call in self.calls if "allgather" in call.name)


def _python_tensors() -> list[Tensor]:
    # The collector lists tuples that other threads are still building, and an extra reference to one breaks its
    # builder. So the list is made, sifted and dropped inside one call of C code, during which no other thread runs.
    everything: list[Any] = []
    listing = map(everything.extend, starmap(gc.get_objects, [()]))
    # By type alone: isinstance would ask proxies for their class, which runs their code or raises.
    sifting = compress(everything, map(issubclass, map(type, everything), repeat(Tensor)))
    dropping = starmap(everything.clear, [()])
    return [tensor for tensor in list(chain(listing, sifting, dropping)) if tensor is not None]


def _storages(tensors: Iterable[Tensor]) -> set[UntypedStorage]:
    # Under torch 2.7 the collector also lists tensors that have been given up, and have no storage.
    return {tensor.untyped_storage() for tensor in tensors if torch._C._has_storage(tensor) and not tensor.is_meta}
