"""Makes a second derivative through a kernel raise, where it would otherwise come out partial or zero.

`once_differentiable` falls short twice. It does nothing if the incoming gradient is a constant, and its error hangs on
no input, so `torch.autograd.grad` passes it by. Here the error hangs on all that the gradients depend on.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

F = TypeVar("F", bound=type[torch.autograd.Function])
Grads = tuple[Tensor | None, ...]


def first_order(name: str) -> Callable[[F], F]:
    """For an autograd function whose backward autograd cannot follow. Users know it as `name`."""

    def decorate(function: Any) -> Any:
        forward, backward = function.forward, function.backward

        @wraps(forward)
        def linked_forward(ctx: Any, *args: Any) -> Any:
            if ctx.next_functions:
                ctx.link_to_inputs = _link(name, args)
            return forward(ctx, *args)

        @wraps(backward)
        def guarded_backward(ctx: Any, *grads: Tensor) -> Any:
            if not torch.is_grad_enabled():
                return backward(ctx, *grads)
            with torch.no_grad():
                results = backward(ctx, *grads)
            return _guarded(name, results if isinstance(results, tuple) else (results,), ctx.link_to_inputs, *grads)

        function.forward, function.backward = staticmethod(linked_forward), staticmethod(guarded_backward)
        return function

    return decorate


def first_order_result(name: str, result: Tensor, *inputs: Tensor) -> Tensor:
    """The same for a vendor's operator with a backward of its own, which drops tangents and second derivatives."""
    if any(unpack_dual(each).tangent is not None for each in inputs):
        raise NotImplementedError(f"{name} has no forward-mode derivative on this device")
    if result.grad_fn is not None:
        link = _link(name, inputs)
        result.grad_fn.register_hook(
            lambda results, grads: _guarded(name, results, link, *grads) if torch.is_grad_enabled() else None
        )
    return result


def _link(name: str, args: Sequence[object]) -> Tensor:
    """An empty tensor that descends from the arguments, and keeps none of their memory."""
    with torch.enable_grad():
        return _refusing(name, torch.empty(0, device="cpu"), *args)[0]


def _guarded(name: str, results: Grads, *sources: Tensor | None) -> Grads:
    guarded = iter(_refusing(name, *results, *sources))
    return tuple(None if result is None else next(guarded) for result in results)


def _refusing(name: str, *values: object) -> tuple[Tensor, ...]:
    """Aliases of the tensors among `values`, as outputs of one node that raises when a gradient reaches it."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    message = (
        f"{name} has no second derivative: a gradient that was taken through it with create_graph=True "
        "cannot be differentiated. The formulas in mindspeed_ref can be differentiated twice."
    )
    aliases = torch._C._functions.DelayedError(message, len(tensors))(*tensors)
    return aliases if isinstance(aliases, tuple) else (aliases,)
