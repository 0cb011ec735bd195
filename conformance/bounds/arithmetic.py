"""Running error analysis: how far a correct kernel may be from the exact value, stage by stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.tolerances import (
    LIBRARY_ROUNDINGS,
    WORKING_DTYPE,
    WORKING_ROUNDOFF,
    underflow_floor,
    unit_roundoff,
)


@dataclass(frozen=True)
class Bounded:
    """An exact fp64 `value`, and the most by which a legal computation of it can differ.

    Every operation includes its own fp32 rounding; `rounded` declares where a result may be stored more coarsely.
    `error` is not finite where a legal intermediate overflows, and whatever depends on that element inherits this.
    """

    value: Tensor
    error: Tensor

    @classmethod
    def exact(cls, value: Tensor) -> Bounded:
        value = value.detach().cpu().double()
        subnormal = (value != 0) & (value.abs() < underflow_floor(WORKING_DTYPE))  # may be read as zero
        return cls(value, torch.where(subnormal, value.abs(), 0.0))

    @classmethod
    def constant(cls, number: float) -> Bounded:
        """A Python number, which a kernel holds in fp32."""
        value = torch.tensor(number, dtype=torch.float64)
        return cls(value, (value.to(WORKING_DTYPE).double() - value).abs())

    @classmethod
    def cat(cls, parts: Sequence[Bounded], dim: int = 0) -> Bounded:
        return cls(torch.cat([part.value for part in parts], dim), torch.cat([part.error for part in parts], dim))

    @classmethod
    def stack(cls, parts: Sequence[Bounded]) -> Bounded:
        return cls.cat([part.moved(lambda tensor: tensor[None]) for part in parts])

    @property
    def magnitude(self) -> Tensor:
        """The largest absolute value that a legal computation can hold."""
        return self.value.abs() + self.error

    def moved(self, move: Callable[[Tensor], Tensor]) -> Bounded:
        """Applies an operation that only rearranges elements."""
        return Bounded(move(self.value), move(self.error))

    def __getitem__(self, index: int | slice | Tensor | tuple[int | slice | Tensor | None, ...] | None) -> Bounded:
        return self.moved(lambda tensor: tensor[index])

    def transposed(self) -> Bounded:
        return self.moved(lambda tensor: tensor.mT)

    def rounded(self, dtype: torch.dtype, times: float = 1) -> Bounded:
        """Allows `times` roundings to `dtype`."""
        growth = (1 + unit_roundoff(dtype)) ** times - 1
        magnitude = self.magnitude
        error = self.error.add(magnitude, alpha=growth).add_(times * underflow_floor(dtype))
        return Bounded(self.value, error.masked_fill_(magnitude > torch.finfo(dtype).max, torch.inf))

    def __neg__(self) -> Bounded:
        return Bounded(-self.value, self.error)

    def __add__(self, other: Bounded | float) -> Bounded:
        other = _bounded(other)
        return Bounded(self.value + other.value, self.error + other.error).rounded(WORKING_DTYPE)

    def __sub__(self, other: Bounded | float) -> Bounded:
        return self + -_bounded(other)

    def __rsub__(self, other: float) -> Bounded:
        return -self + other

    def __mul__(self, other: Bounded | float) -> Bounded:
        other = _bounded(other)
        error = self.error * other.magnitude + self.value.abs() * other.error
        return Bounded(self.value * other.value, error).rounded(WORKING_DTYPE)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Bounded | float) -> Bounded:
        return self * _bounded(other).reciprocal()

    def __matmul__(self, other: Bounded) -> Bounded:
        """A product accumulated in fp32, in any order."""
        inherited = self.error @ other.magnitude + self.value.abs() @ other.error
        return _accumulated(self.value @ other.value, inherited, self.magnitude @ other.magnitude, self.value.shape[-1])

    def sum(self, dim: int, keepdim: bool = False) -> Bounded:
        """A sum accumulated in fp32, in any order."""
        value, inherited, magnitude = (part.sum(dim, keepdim) for part in (self.value, self.error, self.magnitude))
        return _accumulated(value, inherited, magnitude, self.value.shape[dim])

    def mean(self, dim: int, keepdim: bool = False) -> Bounded:
        return self.sum(dim, keepdim) / max(self.value.shape[dim], 1)

    def reciprocal(self) -> Bounded:
        nearest_zero = (self.value.abs() - self.error).clamp(min=0)
        error = 1 / nearest_zero - 1 / self.value.abs()
        return Bounded(1 / self.value, error).rounded(WORKING_DTYPE, LIBRARY_ROUNDINGS)

    def sqrt(self) -> Bounded:
        """The root of a quantity that no legal computation makes negative."""
        root = self.value.sqrt()
        error = torch.maximum(root - (self.value - self.error).clamp(min=0).sqrt(), self.magnitude.sqrt() - root)
        return Bounded(root, error).rounded(WORKING_DTYPE, LIBRARY_ROUNDINGS)

    def rsqrt(self) -> Bounded:
        return self.sqrt().reciprocal()

    def through(self, function: Callable[[Tensor], Tensor], *, curvature: float, terms: Tensor | float = 0) -> Bounded:
        """Applies an elementwise `function` whose second derivative never exceeds `curvature`.

        `terms` is the size of any terms that cancel inside it, as |x| does in x (1 + erf(x)) for negative x.
        """
        with torch.enable_grad():
            argument = self.value.clone().requires_grad_()
            value = function(argument)
            (slope,) = torch.autograd.grad(value.sum(), argument)
        inherited = (slope.abs() + curvature * self.error / 2) * self.error
        cancellation = LIBRARY_ROUNDINGS * WORKING_ROUNDOFF * terms
        return Bounded(value.detach(), inherited + cancellation).rounded(WORKING_DTYPE, LIBRARY_ROUNDINGS)


def _bounded(operand: Bounded | float) -> Bounded:
    return operand if isinstance(operand, Bounded) else Bounded.constant(operand)


def _accumulated(value: Tensor, inherited: Tensor, magnitude: Tensor, length: int) -> Bounded:
    error = inherited + length * (WORKING_ROUNDOFF * magnitude + underflow_floor(WORKING_DTYPE))
    # Some order of summation overflows, even if the terms cancel in the end.
    return Bounded(value, error.masked_fill(magnitude > torch.finfo(WORKING_DTYPE).max, torch.inf))
