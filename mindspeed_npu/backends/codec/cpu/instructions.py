"""LLVM code for the few steps on 64 bytes that no compiler finds by itself, for each family of CPUs.

A group is 64 bytes. A word has one bit for each, and flags are the same bits as a vector.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

Value = Any

BYTE, INT, WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
GROUP, FLAGS = ir.VectorType(BYTE, 64), ir.VectorType(ir.IntType(1), 64)

_BITS_OF = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little").astype(np.int64)
# For each byte of a word: the places of its set bits, and for each place how many set bits come before it.
_PLACES, _RANKS = np.argsort(1 - _BITS_OF, axis=1, kind="stable"), _BITS_OF.cumsum(1) - _BITS_OF
_WEIGHTS = ir.Constant(GROUP, [1 << lane % 8 for lane in range(64)])


class Generic:
    """For any CPU. All follows from `shuffle`, which most CPUs have as one instruction."""

    # How many entries of a table `shuffle_group` reaches.
    reach = 16

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def shuffle(self, table: Value, indices: Value) -> Value:
        """`table[indices]`, for 16 entries and 16 indices below 16."""
        result = table
        for lane in map(INT, range(16)):
            entry = self.builder.extract_element(table, self.builder.extract_element(indices, lane))
            result = self.builder.insert_element(result, entry, lane)
        return result

    def shuffle_group(self, table: Value, indices: Value) -> Value:
        return self._join([self.shuffle(table, self.pick(indices, range(at, at + 16))) for at in range(0, 64, 16)])

    def word_of(self, flags: Value) -> Value:
        return self.builder.bitcast(flags, WORD)

    def flags_of(self, word: Value) -> Value:
        spread = self.pick(self.builder.bitcast(word, ir.VectorType(BYTE, 8)), [lane // 8 for lane in range(64)])
        return self.builder.icmp_unsigned("==", self.builder.and_(spread, _WEIGHTS), _WEIGHTS)

    def store_chosen(self, pointer: Value, group: Value, word: Value) -> None:
        """Stores the chosen bytes side by side. It may overwrite 64 bytes in all."""
        for at in range(0, 64, 8):
            eight = self.pick(group, [at + lane % 8 for lane in range(16)])
            self.store(self._after(pointer, word, at), self._shuffle_eight(eight, "places", _PLACES, word, at))

    def load_chosen(self, pointer: Value, group: Value, word: Value) -> Value:
        """Replaces the chosen bytes with consecutive ones from memory. It may read 64 bytes in all."""
        eights = [
            self._shuffle_eight(self._load_eight(self._after(pointer, word, at)), "ranks", _RANKS, word, at)
            for at in range(0, 64, 8)
        ]
        return self.builder.select(self.flags_of(word), self._join(eights), group)

    def look_up(self, table: Value, lowest: Value, highest: Value, indices: Value, others: Value) -> Value:
        """Visits only the rows of a 256-byte table that hold entries `lowest` to `highest`; the rest get `others`."""
        builder, result = self.builder, cgutils.alloca_once_value(self.builder, others)
        within = builder.and_(indices, self.repeat(BYTE(self.reach - 1)))
        rows = builder.xor(indices, within)
        first, stop = builder.and_(lowest, WORD(-self.reach)), builder.add(highest, WORD(1))
        with cgutils.for_range_slice(builder, first, stop, WORD(self.reach)) as (row, _):
            entries = self.load(builder.gep(table, [row]), ir.VectorType(BYTE, self.reach))
            here = builder.icmp_unsigned("==", rows, self.repeat(builder.trunc(row, BYTE)))
            builder.store(builder.select(here, self.shuffle_group(entries, within), builder.load(result)), result)
        return builder.load(result)

    def load(self, pointer: Value, kind: ir.Type) -> Value:
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=1)

    def store(self, pointer: Value, value: Value) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)

    def prefetch(self, address: Value) -> None:
        """Into the second-level cache. It is a hint, and never faults."""
        pointer = self.builder.inttoptr(address, BYTE.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, INT, INT, INT])
        function = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        self.builder.call(function, [pointer, INT(0), INT(2), INT(1)])

    def repeat(self, byte: Value) -> Value:
        return self.pick(self.builder.insert_element(GROUP(None), byte, INT(0)), [0] * 64)

    def pick(self, vector: Value, lanes: Sequence[int], following: Value = None) -> Value:
        order = ir.Constant(ir.VectorType(INT, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(vector, vector if following is None else following, order)

    def call(self, name: str, *args: Value) -> Value:
        """An LLVM intrinsic whose result is of its first argument's type."""
        kind = ir.FunctionType(args[0].type, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), args)

    def _join(self, parts: list[Value]) -> Value:
        while len(parts) > 1:
            parts = [self.pick(a, range(2 * a.type.count), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def _after(self, pointer: Value, word: Value, lanes: int) -> Value:
        return self.builder.gep(pointer, [self.builder.ctpop(self.builder.and_(word, WORD((1 << lanes) - 1)))])

    def _load_eight(self, pointer: Value) -> Value:
        eight = self.load(pointer, ir.VectorType(BYTE, 8))
        return self.pick(eight, range(16), eight.type(None))

    def _shuffle_eight(self, source: Value, name: str, orders: Any, word: Value, at: int) -> Value:
        builder, name = self.builder, f"mindspeed.codec.{name}"
        content = cgutils.make_bytearray(orders.astype(np.uint8).tobytes())
        table = builder.module.globals.get(name) or cgutils.global_constant(builder.module, name, content)
        row = builder.shl(builder.and_(builder.lshr(word, WORD(at)), WORD(255)), WORD(3))
        order = self._load_eight(builder.gep(builder.bitcast(table, BYTE.as_pointer()), [row]))
        return self.pick(self.shuffle(source, order), range(8))


class Ssse3(Generic):
    def shuffle(self, table: Value, indices: Value) -> Value:
        return self.call("llvm.x86.ssse3.pshuf.b.128", table, indices)


class Avx2(Ssse3):
    def shuffle_group(self, table: Value, indices: Value) -> Value:
        twice = self._join([table, table])
        halves = (self.pick(indices, range(at, at + 32)) for at in (0, 32))
        return self._join([self.call("llvm.x86.avx2.pshuf.b", twice, half) for half in halves])


class Avx512(Generic):
    """With VBMI2, each step is one instruction."""

    reach = 64

    def shuffle_group(self, table: Value, indices: Value) -> Value:
        return self.call("llvm.x86.avx512.permvar.qi.512", table, indices)

    def flags_of(self, word: Value) -> Value:
        return self.builder.bitcast(word, FLAGS)

    def store_chosen(self, pointer: Value, group: Value, word: Value) -> None:
        # In a register: compressing straight to memory is microcoded on Zen 4.
        self.store(pointer, self.call("llvm.x86.avx512.mask.compress.v64i8", group, group, self.flags_of(word)))

    def load_chosen(self, pointer: Value, group: Value, word: Value) -> Value:
        return self.call("llvm.x86.avx512.mask.expand.v64i8", self.load(pointer, GROUP), group, self.flags_of(word))


class Neon(Generic):
    def shuffle(self, table: Value, indices: Value) -> Value:
        return self.call("llvm.aarch64.neon.tbl1.v16i8", table, indices)

    def word_of(self, flags: Value) -> Value:
        """Arm cannot move flags to a register, so their weights are added in pairs."""
        weights = self.builder.select(flags, _WEIGHTS, GROUP(None))
        a, b, c, d = (self.pick(weights, range(at, at + 16)) for at in range(0, 64, 16))
        add = partial(self.call, "llvm.aarch64.neon.addp.v16i8")
        fours = add(add(a, b), add(c, d))
        return self.builder.bitcast(self.pick(add(fours, fours), range(8)), WORD)

    def _after(self, pointer: Value, word: Value, lanes: int) -> Value:
        """Arm counts bits only in vectors. So all eight bytes are counted at once, and a product sums them up."""
        builder = self.builder
        counts = builder.bitcast(self.call("llvm.ctpop.v8i8", builder.bitcast(word, ir.VectorType(BYTE, 8))), WORD)
        before = builder.mul(counts, WORD(0x0101010101010100))
        return builder.gep(pointer, [builder.and_(builder.lshr(before, WORD(lanes)), WORD(255))])


def instructions_for(triple: str, features: str) -> type[Generic]:
    """By what the compiler was told of the CPU, which is also what numba's cache is keyed on."""
    present = set(features.split(","))
    if triple.startswith(("aarch64", "arm64")):
        return Neon
    if {"+avx512bw", "+avx512vbmi", "+avx512vbmi2"} <= present:
        return Avx512
    if "+avx2" in present:
        return Avx2
    return Ssse3 if "+ssse3" in present else Generic
