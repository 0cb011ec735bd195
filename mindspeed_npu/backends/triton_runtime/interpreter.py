"""Makes Triton's interpreter treat bf16 as cards do, so that it judges the very source that they compile.

NumPy has no bf16, so the interpreter holds one as a uint16. Left alone, it narrows by cutting off bits, widens
subnormals wrongly, and multiplies matrices of those integers.
"""

from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle, interpreter_builder


def mend_bfloat16() -> None:
    plain_cast, plain_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def cast(builder: InterpreterBuilder, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        if dtype.scalar != tl.bfloat16:
            return plain_cast(builder, _widened(source), dtype)
        rounded = torch.from_numpy(_widened(source).data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def dot(builder: InterpreterBuilder, left: TensorHandle, right: TensorHandle, *others: object) -> TensorHandle:
        return plain_dot(builder, _widened(left), _widened(right), *others)

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast, dot


def spare_needless_work() -> None:
    """Most of the interpreter's time goes into overflow checks that it never reads, and into patching the whole
    language again at every call of a jitted helper.
    """
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    plain_call, patched = InterpretedFunction.__call__, set()

    def call(function: InterpretedFunction, *arguments: object, **constants: object) -> object:
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **constants)
        patched.add(function.fn.__module__)
        return plain_call(function, *arguments, **constants)

    InterpretedFunction.__call__ = call


def _widened(values: TensorHandle) -> TensorHandle:
    if values.dtype.scalar != tl.bfloat16:
        return values
    return TensorHandle((values.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
