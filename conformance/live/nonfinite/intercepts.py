"""What no hook shows: the loss, clipping, and what a rank hands to collectives. Each call goes on unchanged."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.utils import clip_grad

from conformance.locate import contents

# Makes work safe to call from the run.
Guard = Callable[[Callable[..., None]], Callable[..., None]]
# The place of the input among the arguments. Releases of torch differ in these names.
_COLLECTIVES = {
    "allreduce": 1,
    **dict.fromkeys(("allgather", "_allgather_base", "all_gather_single"), 2),
    **dict.fromkeys(("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"), 2),
    **dict.fromkeys(("alltoall", "alltoall_base", "all_to_all_single"), 2),
}


class Observer(Protocol):
    def on_loss(self, loss: Tensor | None) -> None: ...
    def on_clip(self, norm: Tensor) -> None: ...
    def on_collective(self, inputs: list[Tensor]) -> None: ...
    def on_point_to_point(self, group: ProcessGroup) -> None: ...


def intercept(observer: Observer, guarded: Guard) -> ExitStack:
    def before(owner: object, name: str, look: Callable[..., None]) -> None:
        original, safely = getattr(owner, name), guarded(look)

        @wraps(original)
        def run(*args: object, **kwargs: object) -> object:
            if not torch.compiler.is_compiling():
                safely(args, kwargs)
            return original(*args, **kwargs)

        # A wrapper that someone has wrapped in turn stays, and does nothing.
        stored = vars(owner)[name]
        undo.callback(lambda: setattr(owner, name, stored) if vars(owner)[name] is run else None)
        setattr(owner, name, run)

    def backward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        root = next((tensor for _, tensor in contents.tensors(args[0] if args else kwargs.get("tensors"))), None)
        is_loss = (args[1] if len(args) > 1 else kwargs.get("grad_tensors")) is None
        observer.on_loss(root if is_loss else None)

    def clip(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        observer.on_clip(args[2] if len(args) > 2 else kwargs["total_norm"])

    def collective(place: int, args: tuple[Any, ...], _: object) -> None:
        observer.on_collective([tensor for _, tensor in contents.tensors(args[place : place + 1])])

    undo = ExitStack()
    before(torch.autograd, "backward", backward)
    before(clip_grad, "_clip_grads_with_norm_", clip)
    before(torch.nn.utils, "clip_grads_with_norm_", clip)
    for name in _COLLECTIVES.keys() & vars(ProcessGroup).keys():
        before(ProcessGroup, name, partial(collective, _COLLECTIVES[name]))
    for name in ("send", "recv"):
        before(ProcessGroup, name, lambda args, _: observer.on_point_to_point(args[0]))
    return undo
