"""Explicit vector code for numba kernels.

LLVM vectorizes a numba loop only behind checks for aliasing, often at half the CPU's width, and never with masks or
sums in a fixed order. So inner loops are written on vectors of `LANES`, which LLVM fits to any CPU.

A function under `compiled_inline` runs once, while its caller is being compiled, and what it does to its arguments
becomes the code. Python's own `if` and `for` are thus resolved at that time; those of `Code` run with the kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mindspeed_npu.backends.vectors import FLOAT, INT32, INT64, Value, call

LANES = 16
LINE_BYTES = 64


class Span(NamedTuple):
    """`lanes` consecutive elements. Those that `mask` leaves out are not touched, and read as zero."""

    start: Value | int
    mask: Value | None = None
    lanes: int = LANES


class Code:
    """The control flow of a traced kernel."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def index(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else Value(self.builder, INT64(number))

    def range(self, count: Value | int) -> Iterator[Value]:
        with cgutils.for_range(self.builder, self.index(count).raw) as loop:
            yield Value(self.builder, loop.index)

    def when(self, condition: Value) -> AbstractContextManager[object]:
        block: AbstractContextManager[object] = self.builder.if_then(condition.raw)
        return block

    def spans(self, count: Value, lanes: int = LANES) -> Iterator[Span]:
        """Covers `count` elements. The body is traced twice: for whole vectors, and with a mask for the rest."""
        whole = count // lanes
        for index in self.range(whole):
            yield Span(index * lanes, None, lanes)
        with self.when(whole * lanes < count):
            yield self.span_before(count, whole * lanes, lanes)

    def span_before(self, end: Value, start: Value | int, lanes: int = LANES) -> Span:
        """The span at `start`, without the elements from `end` on."""
        places = Value(self.builder, ir.Constant(ir.VectorType(INT32, lanes), list(range(lanes))))
        return Span(start, places < (end - start).to(INT32), lanes)

    def total(self) -> Total:
        return Total(self.builder)

    def prefetch(self, address: Value, level: int) -> None:
        """Asks for a line to be brought into the cache of that level. Any address is harmless."""
        pointer = self.builder.inttoptr(address.raw, cgutils.voidptr_t)
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(4 - level), INT32(1))


class Total:
    """A vector of fp32 that starts at zero and lives through a loop."""

    def __init__(self, builder: Any) -> None:
        zeros = ir.Constant(ir.VectorType(FLOAT, LANES), None)
        self._builder, self._slot = builder, cgutils.alloca_once_value(builder, zeros)

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self._slot)

    def add(self, terms: Value, span: Span) -> None:
        self.value += terms if span.mask is None else terms.where(span.mask, 0.0)


class Memory:
    """A C-contiguous array as a flat pointer, indexed by a `Span` or by one position. Nothing checks the bounds."""

    def __init__(self, code: Code, pointer: Any, element: Any, dtype: Any) -> None:
        self._code, self._pointer, self._element, self.dtype = code, pointer, element, dtype

    def __add__(self, offset: Value | int) -> Memory:
        return Memory(self._code, self._at(offset), self._element, self.dtype)

    def __getitem__(self, at: Span | Value | int) -> Value:
        builder = self._code.builder
        if not isinstance(at, Span):
            return Value(builder, builder.load(self._at(at), align=1))
        vector, pointer = self._vector_at(at)
        if at.mask is None:
            return Value(builder, builder.load(pointer, align=1))
        name = f"llvm.masked.load.{self._suffix(at)}"
        return Value(builder, call(builder, name, vector, pointer, INT32(1), at.mask.raw, ir.Constant(vector, None)))

    def __setitem__(self, at: Span | Value | int, value: Value) -> None:
        builder = self._code.builder
        if not isinstance(at, Span):
            builder.store(value.raw, self._at(at), align=1)
        elif at.mask is None:
            builder.store(value.raw, self._vector_at(at)[1], align=1)
        else:
            name = f"llvm.masked.store.{self._suffix(at)}"
            call(builder, name, ir.VoidType(), value.raw, self._vector_at(at)[1], INT32(1), at.mask.raw)

    def prefetch(self, at: Span) -> None:
        address = Value(self._code.builder, self._code.builder.ptrtoint(self._at(at.start), INT64))
        for offset in range(0, at.lanes * self.dtype.bitwidth // 8, LINE_BYTES):
            self._code.prefetch(address + offset, level=1)

    def gather(self, indices: Value) -> Value:
        """The elements at a vector of unsigned indices."""
        assert indices.lanes is not None
        builder = self._code.builder
        found = ir.Constant(ir.VectorType(self._element, indices.lanes), None)
        for lane in map(INT32, range(indices.lanes)):
            index = indices.wrap(builder.extract_element(indices.raw, lane)).to(INT64)
            found = builder.insert_element(found, self[index].raw, lane)
        return Value(builder, found)

    def _at(self, offset: Value | int) -> Any:
        return self._code.builder.gep(self._pointer, [self._code.index(offset).raw])

    def _vector_at(self, span: Span) -> tuple[Any, Any]:
        vector = ir.VectorType(self._element, span.lanes)
        return vector, self._code.builder.bitcast(self._at(span.start), vector.as_pointer())

    def _suffix(self, span: Span) -> str:
        return f"v{span.lanes}{self._element.intrinsic_name}.p0"


def compiled_inline(function: Callable[..., None]) -> Callable[..., None]:
    """Makes `function(code, *arguments)` callable from a `compiled` kernel, as `function(*arguments)`.

    An array arrives as `Memory`, a number as a `Value`, and a tuple or None as such. Each combination is traced apart.
    """

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        code = Code(builder)

        def traced(kind: Any, raw: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return tuple(map(traced, kind, cgutils.unpack_tuple(builder, raw)))
            if not isinstance(kind, types.Array):
                return None if kind == types.none else Value(builder, raw)
            assert kind.layout == "C"
            data = context.make_array(kind)(context, builder, raw).data
            return Memory(code, data, context.get_data_type(kind.dtype), kind.dtype)

        function(code, *traced(signature.args[0], arguments[0]))
        return context.get_dummy_value()

    def infer(_context: Any, *kinds: Any) -> Any:
        return types.none(types.StarArgTuple.from_types([types.unliteral(kind) for kind in kinds])), lower

    inlined: Callable[..., None] = intrinsic(infer)
    return inlined
