"""The backward pass that this thread is in."""

import weakref
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(owner: T, action: Callable[[T], None]) -> None:
    """Acts at the end of this pass, on an owner that is still alive then."""
    reference = weakref.ref(owner)

    def act() -> None:
        if (survivor := reference()) is not None:
            action(survivor)

    torch.autograd.Variable._execution_engine.queue_callback(act)
