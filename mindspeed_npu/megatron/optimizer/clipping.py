"""Megatron's gradient norm and clipping, with many tensors a launch, during the step of an optimizer of ours.

Megatron keeps its own logic and collectives, and still reads the norm once, since its step returns a number.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from mindspeed_npu.megatron.protocols import Function


class Clipped(Protocol):
    # The gradients are still to be multiplied by this.
    pending_clip: float

    def may_round_update(self) -> bool: ...

    def clips_in_update(self, grads: Sequence[Tensor]) -> bool: ...


_stepping: ContextVar[Sequence[Clipped]] = ContextVar("stepping", default=())


@contextmanager
def stepping(optimizers: Sequence[Clipped]) -> Iterator[None]:
    token = _stepping.set(optimizers)
    try:
        yield
    finally:
        _stepping.reset(token)
        for optimizer in optimizers:
            optimizer.pending_clip = 1.0


def is_stock(optimizer: object) -> bool:
    """Whether the script has put no code of its own between clipping and the update."""
    replaced = [vars(optimizer).get(name) for name in ("step_with_ready_grads", "clip_grad_norm")]
    return all(map(_is_known, (*type(optimizer).__mro__, *filter(None, replaced))))


def _is_known(code: object) -> bool:
    """Split parameter sync, which is ours, wraps a method in a partial."""
    if isinstance(code, partial):
        return all(map(_is_known, (code.func, *filter(callable, code.args))))
    return str(getattr(code, "__module__", "")).partition(".")[0] in ("mindspeed_npu", "megatron", "abc", "builtins")


def _is_fallback(function: Function) -> bool:
    """Without Apex or Transformer Engine, Megatron launches, and for a norm waits, once for each tensor."""
    return getattr(function, "__name__", "").startswith("local_")


def norming(l2_norm: Function) -> Function:
    def norm(chunk_size: int, flag: Tensor, lists: list[list[Tensor]], *others: object) -> object:
        # The device sums in another order than the host.
        if not (_is_fallback(l2_norm) and any(optimizer.may_round_update() for optimizer in _stepping.get())):
            return l2_norm(chunk_size, flag, lists, *others)
        norms = torch._foreach_norm([grad for grads in lists for grad in grads])
        return torch.stack(norms).float().norm().view(1), None

    return norm


def scaling(multi_tensor_scale: Function) -> Function:
    def scale(chunk_size: int, flag: Tensor, lists: list[list[Tensor]], factor: object) -> None:
        grads, optimizers = lists[0], _stepping.get()
        if not (optimizers and grads and isinstance(factor, float)):
            multi_tensor_scale(chunk_size, flag, lists, factor)
        elif owner := next((each for each in optimizers if each.clips_in_update(grads)), None):
            owner.pending_clip *= factor
        else:
            torch._foreach_mul_(grads, factor)

    return scale
