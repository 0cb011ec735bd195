import operator
import re

import numpy as np
import pytest
from llvmlite import ir
from numba import njit, types

from mindspeed_npu.backends.codec.cpu.instructions import GROUP, Generic
from mindspeed_npu.backends.tracing import LANES, Code, Memory, Span, compiled_inline
from mindspeed_npu.backends.vectors import FLOAT, INT32, INT64, Value

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.gt]
ARITHMETIC = [operator.add, operator.sub, operator.mul]


def test_pythons_if_on_a_traced_value_is_an_error():
    """It would silently take one branch for all data."""

    @compiled_inline
    def clamp_first(code, values):
        if values[0] < 0.0:
            values[0] = values[0] * 0.0

    with pytest.raises(TypeError, match="unknown until the kernel runs"):
        njit(lambda values: clamp_first(values))(np.zeros(1, np.float32))


@pytest.mark.parametrize(
    ("values", "operators"),
    [
        (np.array([np.nan, -0.0, 0.0, 2.5], np.float32), [operator.truediv]),
        (np.array([-7, 1, 3, 7], np.int32), [operator.and_, operator.or_, operator.xor]),
    ],
    ids=["floats", "integers"],
)
def test_operators_do_what_numpys_do_on_vectors_and_on_scalars(values, operators):
    operators = [*operators, *ARITHMETIC, *COMPARISONS]

    @compiled_inline
    def apply_all(code, left, right, out):
        for at in (Span(0), LANES):
            for row, each in enumerate(operators):
                result = each(left[at], right[at])
                if each in COMPARISONS:
                    result = result.to(INT32).to(FLOAT) if values.dtype == np.float32 else result.to(INT32)
                (out + row * (LANES + 1))[at] = result

    left, right = np.r_[values.repeat(4), values[0]], np.r_[np.tile(values, 4), values[3]]
    out = np.empty((len(operators), LANES + 1), values.dtype)
    njit(lambda *arrays: apply_all(*arrays))(left, right, out)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(out, [each(left, right) for each in operators])


def emitted(emit):
    """The instructions that `emit(builder, pointer)` adds to an empty function."""
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [FLOAT.as_pointer()]), "probe")
    emit(ir.IRBuilder(function.append_basic_block()), *function.args)
    return str(function)


def test_no_access_to_memory_counts_on_alignment():
    def copy_in_every_way(builder, pointer):
        code, cpu = Code(builder), Generic(builder)
        memory = Memory(code, pointer, FLOAT, types.float32)
        for at in (0, Span(0), code.span_before(code.index(3), 0)):
            memory[at] = memory[at]
        cpu.store(pointer, cpu.load(pointer, GROUP))

    accesses = [line for line in emitted(copy_in_every_way).splitlines() if re.search(r"\b(load|store)\b", line)]
    assert [bool(re.search(r", align 1$|, i32 1, <16 x i1>", line)) for line in accesses] == [True] * 8


def test_a_prefetch_is_a_read_of_data_into_the_cache_that_it_names():
    def fetch_in_every_way(builder, pointer):
        for level in (1, 2):
            Code(builder).prefetch(Value(builder, INT64(0)), level)
        Generic(builder).prefetch(INT64(0))

    # To LLVM, a locality of 3 is the first level.
    assert re.findall(r'"llvm.prefetch.p0"\(.*, i32 0, i32 (\d), i32 1\)', emitted(fetch_in_every_way)) == list("322")
