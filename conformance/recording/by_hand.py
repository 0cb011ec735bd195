"""Finds the gradients of a loop that has no optimizer, as one with `weight -= rate * weight.grad`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class ByHand:
    """`after_backward` runs while the gradients are still there, after data parallelism has reduced them."""

    def __init__(self, parameters: Sequence[Tensor], after_backward: Callable[[], None]) -> None:
        self._parameters, self._after_backward = parameters, after_backward
        self._task = -1

    def backward_runs(self) -> None:
        if (task := torch._C._current_graph_task_id()) not in (self._task, -1):
            self._task = task
            # The second turn comes after the callbacks that others queue during this pass.
            _when_backward_ends(lambda: _when_backward_ends(self._backward_ends))

    def _backward_ends(self) -> None:
        if any(each.grad is not None for each in self._parameters):
            self._after_backward()


def _when_backward_ends(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
