"""The values of a traced kernel (see `tracing`): each operator emits one LLVM instruction.

A value is a scalar or a vector of lanes, of fp32, integers or truth values. A scalar or a Python number takes the shape
of the other operand. Nothing is fused or reordered, so results are the same on every CPU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core.cgutils import get_or_insert_function

FLOAT, BIT, INT16, INT32, INT64 = ir.FloatType(), ir.IntType(1), ir.IntType(16), ir.IntType(32), ir.IntType(64)


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Value, Value | float], Value]:
    def emit(self: Value, other: Value | float) -> Value:
        left, right = self.matched(other)
        return self.wrap(getattr(self.builder, on_floats if self.element == FLOAT else on_integers)(left, right))

    return emit


def _comparison(symbol: str) -> Callable[[Value, object], Value]:
    def emit(self: Value, other: Any) -> Value:
        on_floats = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        compare = on_floats if self.element == FLOAT else self.builder.icmp_signed
        return self.wrap(compare(symbol, *self.matched(other)))

    return emit


class Value:
    """Integers compare as signed, and `>>` shifts zeros in."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw
        is_vector = isinstance(raw.type, ir.VectorType)
        self.lanes: int | None = raw.type.count if is_vector else None
        self.element = raw.type.element if is_vector else raw.type

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __truediv__, __floordiv__ = _operator("", "fdiv"), _operator("sdiv")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]
    __lt__, __gt__ = _comparison("<"), _comparison(">")

    def __bool__(self) -> bool:
        raise TypeError("a traced value is unknown until the kernel runs: use `where` or `Code.when`")

    def wrap(self, raw: Any) -> Value:
        return Value(self.builder, raw)

    def matched(self, other: Value | float) -> tuple[Any, Any]:
        """Both operands in one shape, as LLVM values."""
        if not isinstance(other, Value):
            return self.raw, ir.Constant(self.raw.type, other if self.lanes is None else [other] * self.lanes)
        lanes = self.lanes or other.lanes
        return self.spread(lanes).raw, other.spread(lanes).raw

    def spread(self, lanes: int | None) -> Value:
        """A scalar in every lane. A vector stays as it is."""
        if self.lanes == lanes:
            return self
        assert self.lanes is None
        assert lanes is not None
        return self.reinterpreted(self.element, 1).picked([0] * lanes)

    def shuffled(self, other: Value, picks: Sequence[int]) -> Value:
        """The lanes `picks` of this vector followed by the other."""
        order = ir.Constant(ir.VectorType(INT32, len(picks)), list(picks))
        return self.wrap(self.builder.shuffle_vector(self.raw, other.raw, order))

    def picked(self, picks: Sequence[int]) -> Value:
        return self.shuffled(self, picks)

    def interleaved(self, odd: Value) -> Value:
        """A vector of twice the length, with this one's lanes in the even places."""
        assert self.lanes is not None
        return self.shuffled(odd, [lane + side for lane in range(self.lanes) for side in (0, self.lanes)])

    def deinterleaved(self) -> tuple[Value, Value]:
        assert self.lanes is not None
        return self.picked(range(0, self.lanes, 2)), self.picked(range(1, self.lanes, 2))

    def reinterpreted(self, element: Any, lanes: int | None) -> Value:
        return self.wrap(self.builder.bitcast(self.raw, _shaped(element, lanes)))

    def as_bits(self) -> Value:
        return self.reinterpreted(INT32, self.lanes)

    def as_float(self) -> Value:
        return self.reinterpreted(FLOAT, self.lanes)

    def to(self, element: Any) -> Value:
        """Converts an integer: to fp32, or to another width by adding zeros or dropping high bits."""
        convert = "sitofp" if element == FLOAT else "zext" if element.width > self.element.width else "trunc"
        return self.wrap(getattr(self.builder, convert)(self.raw, _shaped(element, self.lanes)))

    def where(self, condition: Value, otherwise: Value | float) -> Value:
        """As `Tensor.where`."""
        return self.wrap(self.builder.select(condition.raw, *self.matched(otherwise)))

    def reciprocal(self) -> Value:
        own, one = self.matched(1.0)
        return self.wrap(self.builder.fdiv(one, own))

    def sqrt(self) -> Value:
        name = "llvm.sqrt.f32" if self.lanes is None else f"llvm.sqrt.v{self.lanes}f32"
        return self.wrap(call(self.builder, name, self.raw.type, self.raw))

    def sum(self) -> Value:
        """Adds a power of two of lanes, half to half."""
        assert self.lanes is not None
        if self.lanes == 1:
            return self.reinterpreted(self.element, None)
        half = self.lanes // 2
        return (self.picked(range(half)) + self.picked(range(half, self.lanes))).sum()


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Calls one of LLVM's intrinsics. Give the signature of LLVM 15, which later versions translate."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(get_or_insert_function(builder.module, signature, name), arguments)


def _shaped(element: Any, lanes: int | None) -> Any:
    return element if lanes is None else ir.VectorType(element, lanes)
