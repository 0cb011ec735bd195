"""The three matmuls of a linear map, as one replaceable object: how 8-bit floats plug into a layer.

A layer is given a *factory*. It calls the factory once in each forward, keeps the result on its autograd context,
and uses that same object in backward. The object holds what one call must remember, such as its scales, and never
an operand: the layer saves, recomputes or gathers those itself, in their own dtype.

Operands are 2-D (a grouped weight is 3-D), share one float dtype, and may be strided or have no rows. No method
records gradients or changes an operand. Any method may be skipped, or repeated with the same result.

Shapes: M rows, K input features, N output features, E experts.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, Protocol, TypeVar

from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


class DenseMatmuls(Protocol):
    """One call of `x [M, K] @ weight [N, K].T`."""

    @property
    def quantized(self) -> bool:
        """If so, each method needs its operands whole: no chunks of rows, and no operator that fuses a collective."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Returns a new [M, N]."""

    def dgrad(self, grad: Tensor, weight: Tensor) -> Tensor:
        """Returns a new, contiguous [M, K]."""

    def wgrad(self, x: Tensor, grad: Tensor) -> Tensor:
        """Returns a new [N, K]; zeros if there are no rows."""

    def accumulate_wgrad(self, x: Tensor, grad: Tensor, main_grad: Tensor) -> None:
        """Adds the weight gradient to `main_grad` [N, K], without first rounding it to the operands' dtype."""


class GroupedMatmuls(Protocol):
    """One call of `x [M, K] @ weight [E, K, N]`, where consecutive runs of rows meet one expert's weight each."""

    @property
    def quantized(self) -> bool:
        """If so, each method needs its operands whole: no chunks of rows, and no operator that fuses a collective."""

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        """Returns a new [M, N]."""

    def dgrad(self, grad: Tensor, weight: Tensor) -> Tensor:
        """Returns a new, contiguous [M, K]."""

    def wgrad(self, x: Tensor, grad: Tensor) -> Tensor:
        """Returns a new [E, K, N], zero for experts with no rows."""

    def accumulate_wgrad(self, x: Tensor, grad: Tensor, main_grad: Tensor) -> None:
        """Adds the weight gradient to `main_grad` [E, K, N], without first rounding it to the operands' dtype."""


DenseFactory = Callable[[], DenseMatmuls]
# Takes the rows of each expert: int64 [E], on the host or the device. An MLP has one factory for each projection.
GroupedFactory = Callable[[Tensor], GroupedMatmuls]


def saved_state(factory: object) -> object:
    """What a layer keeps in its `_extra_state` for this factory: None, or plain numbers that all ranks share."""
    return factory.scaling_state() if hasattr(factory, "scaling_state") else None


def restore_state(factory: object, state: object) -> None:
    """Hands a factory whatever a checkpoint had in that place. It ignores what is not its own."""
    if hasattr(factory, "load_scaling_state"):
        factory.load_scaling_state(state)


_recall: ContextVar[Callable[[Callable[[], Any]], Any] | None] = ContextVar("recall", default=None)


def remembered(compute: Callable[[], R]) -> R:
    """Returns `compute()`, or, in a rerun of a `replayable` function, what the first run got at this point."""
    recall = _recall.get()
    return compute() if recall is None else recall(compute)


def replayable(function: Callable[P, R]) -> Callable[P, R]:
    """Wraps a function for recompute: its reruns see the 8-bit scales of its first run, and do not advance them.

    Wrap afresh for each checkpointed call. Wrapped functions may nest.
    """
    tape: list[Any] | None = None

    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal tape
        if tape is None:
            tape = []
            token = _recall.set(_recorder(tape))
        else:
            values = iter(tape)
            token = _recall.set(lambda _: next(values))
        try:
            return function(*args, **kwargs)
        finally:
            _recall.reset(token)

    return run


def _recorder(tape: list[Any]) -> Callable[[Callable[[], Any]], Any]:
    enclosing = _recall.get()

    def record(compute: Callable[[], Any]) -> Any:
        tape.append(compute() if enclosing is None else enclosing(compute))
        return tape[-1]

    return record
