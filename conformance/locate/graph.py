"""Looks at gradients as autograd passes them on. Nothing is added to the graph, so no bit of a result changes."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

# It may return a tensor to go on with.
Receiver = Callable[[Tensor], Tensor | None]
# The node that takes a tensor's gradient, and at which of its inputs.
Edge = tuple[Any, int]


def clock() -> int:
    """The number that this thread's next autograd node will have."""
    return torch._C._autograd._get_sequence_nr()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_node() -> int:
    """The number of the node whose backward is running."""
    node = torch._C._current_autograd_node()
    return clock() if node is None else int(node._sequence_nr())


def is_made_since(tensor: Tensor, since: int) -> bool:
    """What a module only passes on has a gradient from all its other uses too."""
    return tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() >= since


def edge(tensor: Tensor) -> Edge:
    """Take it before the tensor can be changed in place."""
    return torch.autograd.graph.get_gradient_edge(tensor)[:2]


def on_gradient(tensor: Tensor, receive: Receiver) -> None:
    """Before the tensor's earlier hooks, which belong to the module that made it or to one inside that."""
    newest = tensor.register_hook(lambda gradient: None if gradient is None else receive(gradient)).id
    hooks = tensor._backward_hooks or {}
    # Autograd goes by the order of insertion, and ignores `move_to_end`.
    for key in [key for key in hooks if key != newest]:
        hooks[key] = hooks.pop(key)


def on_shares(outputs: Iterable[Tensor], since: int, inputs: Mapping[Edge, Receiver], summed: bool = True) -> None:
    """Gives each input the part of its gradient that comes from the nodes made `since`, not from its other uses."""
    shares = {edge: _Share(receive) for edge, receive in inputs.items()}
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while pending:
        node = pending.pop()
        if node in seen or node._sequence_nr() < since:
            continue
        seen.add(node)
        for index, following in enumerate(node.next_functions):
            if share := shares.get(following):
                share = share if summed else _Share(share.receive)
                share.expected += 1
                node.register_hook(partial(share.add, index))
            else:
                pending.append(following[0])


class _Share:
    def __init__(self, receive: Receiver) -> None:
        self.receive, self.expected = receive, 0
        self._arrived = 0
        self._sum: Tensor | None = None

    def add(self, index: int, gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...] | None:
        part, earlier = gradients[index], self._sum
        total = earlier if part is None else part if earlier is None else earlier + part
        self._arrived = (self._arrived + 1) % self.expected
        if self._arrived:
            # It may lie in a buffer that the next collective uses again.
            self._sum = part.clone() if part is not None and earlier is None else total
            return None
        self._sum = None
        other = None if total is None else self.receive(total)
        if other is None or part is None:
            return None
        return (*gradients[:index], other if earlier is None else other - earlier, *gradients[index + 1 :])


class Replaced(torch.autograd.Function):
    """Other values, whose gradient goes to the tensor that they replace."""

    @staticmethod
    def forward(ctx: object, tensor: Tensor, values: Tensor) -> Tensor:
        return torch.empty_like(tensor).copy_(values)

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
