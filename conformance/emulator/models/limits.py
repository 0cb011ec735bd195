"""How models refuse what CANN documents as refused."""

import torch
from torch import Tensor

from conformance.emulator.chips import active_chip
from conformance.emulator.errors import MissingModelError, RefusedError

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
# The integers that stand for them among the vendor's arguments.
FLOAT_CODES = {torch.float16: 5, torch.float32: 6, torch.bfloat16: 15}


class Limits:
    """The checks of one operator, whose name every refusal carries."""

    def __init__(self, operator: str) -> None:
        self.operator = operator

    def require(self, condition: object, rule: str) -> None:
        if not condition:
            raise RefusedError(f"{self.operator} on {active_chip()} (emulated): {rule}.")

    def chips(self, *chips: str) -> None:
        self.require(active_chip() in chips, f"it exists only on {' and '.join(chips)}")

    def dtype(self, name: str, tensor: Tensor, allowed: tuple[torch.dtype, ...]) -> None:
        if tensor.dtype not in allowed:
            self.require(False, f"{name} must be {' or '.join(map(str, allowed))}, not {tensor.dtype}")

    def axes(self, name: str, tensor: Tensor, fewest: int, most: int) -> None:
        if not fewest <= tensor.dim() <= most:
            wanted = fewest if fewest == most else f"{fewest} to {most}"
            self.require(False, f"{name} must have {wanted} axes, not {tensor.dim()}")

    def shape(self, name: str, tensor: Tensor, expected: tuple[int, ...]) -> None:
        if tensor.shape != expected:
            self.require(False, f"{name} must have shape {tuple(expected)}, not {tuple(tensor.shape)}")

    def unmodelled(self, **arguments: object) -> None:
        """For arguments that CANN takes and the model does not: each must be None, false or empty."""
        given = [name for name, value in arguments.items() if isinstance(value, Tensor) or value]
        if given:
            raise MissingModelError(
                f"The NPU emulator has no model of {self.operator} with {', '.join(given)}: give it one with "
                "conformance.emulator.register_model."
            )


def is_transposed(matrix: Tensor) -> bool:
    """CANN reads transposition from the strides of the last two axes."""
    return matrix.stride(-2) == 1 and matrix.stride(-1) == matrix.shape[-2] and matrix.shape[-2:] != (1, 1)
