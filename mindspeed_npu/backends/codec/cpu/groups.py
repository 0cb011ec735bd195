"""Groups of 64 bytes as values in compiled code, and words of one bit for each byte.

Arrays are contiguous bytes, at any alignment. Under `NUMBA_BOUNDSCHECK`, every access is checked like numba's own,
for the most that it touches on any CPU.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_npu.backends.addresses import checked_address
from mindspeed_npu.backends.codec.cpu.instructions import BYTE, GROUP, WORD, Generic, Value, instructions_for

Bytes = NDArray[np.uint8]


class _GroupType(types.Type):  # type: ignore[misc]
    pass


register_model(_GroupType)(lambda manager, kind: models.PrimitiveModel(manager, kind, GROUP))
_group, _bytes = _GroupType("ByteGroup"), types.uint8[::1]
_byte, _word, _index, _pair = types.uint8, types.uint64, types.int64, types.UniTuple(_group, 2)


class _Memory:
    """An array argument, while code is generated."""

    def __init__(self, context: Any, builder: Any, array: Value) -> None:
        self._context, self._builder = context, builder
        fields = context.make_array(_bytes)(context, builder, array)
        self.data, self._length = fields.data, fields.nitems

    def pointer(self, at: Value, nbytes: int) -> Value:
        if self._context.enable_boundscheck:
            for place in (at, self._builder.add(at, WORD(nbytes - 1))):
                cgutils.do_boundscheck(self._context, self._builder, place, self._length)
        return self._builder.gep(self.data, [at])


def _operation(result: Any, *kinds: Any) -> Callable[[Callable[..., Value]], Any]:
    """Makes `emit(cpu, *arguments)` a function of those arguments that compiled code can call."""

    def define(emit: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Value:
            triple, _, features = context.codegen().magic_tuple()
            values = cgutils.unpack_tuple(builder, args[0])
            given = zip(signature.args[0], kinds, values, strict=True)
            values = [context.cast(builder, value, actual, kind) for actual, kind, value in given]
            values = [_Memory(context, builder, v) if k is _bytes else v for k, v in zip(kinds, values, strict=True)]
            value = emit(instructions_for(triple, features)(builder), *values)
            if result is _pair:
                return context.make_tuple(builder, _pair, value)
            return context.get_dummy_value() if value is None else value

        def resolve(typing_context: Any, *args: Any) -> Any:
            return result(types.StarArgTuple.from_types(args)), generate

        resolve.__name__ = emit.__name__
        return intrinsic(resolve)

    return define


@_operation(_group, _bytes, _index)
def load(cpu: Generic, source: _Memory, at: Value) -> Value:
    return cpu.load(source.pointer(at, 64), GROUP)


@_operation(types.none, _bytes, _index, _group)
def store(cpu: Generic, target: _Memory, at: Value, group: Value) -> None:
    cpu.store(target.pointer(at, 64), group)


@_operation(_word, _bytes, _index)
def load_word(cpu: Generic, source: _Memory, at: Value) -> Value:
    return cpu.load(source.pointer(at, 8), WORD)


@_operation(types.none, _bytes, _index, _word)
def store_word(cpu: Generic, target: _Memory, at: Value, word: Value) -> None:
    cpu.store(target.pointer(at, 8), word)


@_operation(_group, _bytes, _index, _group, _word)
def load_chosen(cpu: Generic, source: _Memory, at: Value, group: Value, word: Value) -> Value:
    """`group`, with consecutive bytes of `source` in the places that `word` chooses."""
    return cpu.load_chosen(source.pointer(at, 64), group, word)


@_operation(types.none, _bytes, _index, _group, _word)
def store_chosen(cpu: Generic, target: _Memory, at: Value, group: Value, word: Value) -> None:
    """Stores the chosen bytes side by side, and anything in the rest of 64."""
    cpu.store_chosen(target.pointer(at, 64), group, word)


@_operation(_group, _bytes, _index, _index, _group, _group)
def look_up(cpu: Generic, table: _Memory, lowest: Value, highest: Value, indices: Value, others: Value) -> Value:
    """`table[indices]`. An index that is not from `lowest` to `highest` may get the byte of `others` instead."""
    return cpu.look_up(table.pointer(WORD(0), 256), lowest, highest, indices, others)


@_operation(types.none, _index)
def prefetch(cpu: Generic, address: Value) -> None:
    cpu.prefetch(address)


@_operation(_index, _bytes)
def address_of(cpu: Generic, array: _Memory) -> Value:
    return cpu.builder.ptrtoint(array.data, WORD)


@_operation(_index, _index)
def as_int(cpu: Generic, number: Value) -> Value:
    """numba's `int()` keeps an unsigned type, and for a constant argument it would compile the callee again."""
    return number


@_operation(_group, _byte)
def repeat(cpu: Generic, byte: Value) -> Value:
    return cpu.repeat(byte)


@_operation(_index, _word)
def count_bits(cpu: Generic, word: Value) -> Value:
    return cpu.builder.ctpop(word)


@_operation(_word, _group, _group, _group)
def neither(cpu: Generic, group: Value, first: Value, second: Value) -> Value:
    return cpu.word_of(cpu.builder.and_(*(cpu.builder.icmp_unsigned("!=", group, each) for each in (first, second))))


@_operation(_word, _group, _byte)
def having_bit(cpu: Generic, group: Value, bit: Value) -> Value:
    weight = cpu.repeat(bit)
    return cpu.word_of(cpu.builder.icmp_unsigned("!=", cpu.builder.and_(group, weight), GROUP(None)))


@_operation(_group, _group, _word, _byte)
def with_bit(cpu: Generic, group: Value, word: Value, bit: Value) -> Value:
    return cpu.builder.or_(group, cpu.builder.select(cpu.flags_of(word), cpu.repeat(bit), GROUP(None)))


@_operation(_group, _word, _group, _group)
def choose(cpu: Generic, word: Value, where_set: Value, where_clear: Value) -> Value:
    return cpu.builder.select(cpu.flags_of(word), where_set, where_clear)


@_operation(_pair, _group, _group)
def unzip(cpu: Generic, first: Value, second: Value) -> Value:
    """The even bytes of two consecutive groups, and the odd ones."""
    return [cpu.pick(first, range(start, 128, 2), second) for start in (0, 1)]


@_operation(_pair, _group, _group)
def interleave(cpu: Generic, even: Value, odd: Value) -> Value:
    lanes = [lane // 2 + lane % 2 * 64 for lane in range(128)]
    return [cpu.pick(even, half, odd) for half in (lanes[:64], lanes[64:])]


@_operation(_pair, _group, _group)
def to_symbols(cpu: Generic, low: Value, high: Value) -> Value:
    """Planes 0 and 1, from the two bytes of each value's upper half."""
    builder = cpu.builder
    exponent = builder.or_(builder.add(high, high), builder.lshr(low, cpu.repeat(BYTE(7))))
    return [exponent, _under_top_bit(cpu, high, low)]


@_operation(_pair, _group, _group)
def from_symbols(cpu: Generic, exponent: Value, leading: Value) -> Value:
    low = _under_top_bit(cpu, cpu.builder.shl(exponent, cpu.repeat(BYTE(7))), leading)
    return [low, _under_top_bit(cpu, leading, cpu.builder.lshr(exponent, cpu.repeat(BYTE(1))))]


def _under_top_bit(cpu: Generic, top: Value, rest: Value) -> Value:
    builder = cpu.builder
    return builder.or_(builder.and_(top, cpu.repeat(BYTE(0x80))), builder.and_(rest, cpu.repeat(BYTE(0x7F))))


def memory_of(tensor: Tensor) -> tuple[int, int]:
    """The arguments of `bytes_at` for a contiguous tensor on the CPU, which is not empty."""
    return checked_address(tensor), tensor.nbytes


@intrinsic  # type: ignore[untyped-decorator]
def bytes_at(typing_context: Any, address: Any, nbytes: Any) -> Any:
    """Memory that the caller keeps alive, as an array. Making one in Python takes as long as coding 50 KB."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        array, data = context.make_array(_bytes)(context, builder), builder.inttoptr(args[0], BYTE.as_pointer())
        context.populate_array(array, data=data, shape=[args[1]], strides=[WORD(1)], itemsize=WORD(1), meminfo=None)
        return array._getvalue()

    return _bytes(_index, _index), generate
