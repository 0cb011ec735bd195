"""8-bit products simulated: operands are dequantized, multiplied in fp32, and the result is rounded once.

These kernels read the experts' row counts on the host.
"""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from mindspeed_npu.backends.experts import Groups
from mindspeed_npu.backends.fp8 import Quantized, dequantize
from mindspeed_npu.backends.fp8_matmul.operand import Operand

Matmul = Callable[[Quantized, Quantized, torch.dtype, Tensor | None], Tensor]


def matmul(a: Quantized, b: Quantized, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
    """Returns `a [M, K] @ b [K, N]` in `dtype`; or adds it, in fp32, to `into` and returns that."""
    product = torch.empty(a.codes.shape[0], b.codes.shape[1], dtype=torch.float32, device=a.device)
    _simulate(dequantize(a), b, product)
    return product.to(dtype) if into is None else into.add_(product)


def grouped_matmul(a: Quantized, b: Quantized, groups: Groups, dtype: torch.dtype) -> Tensor:
    """Multiplies consecutive runs of rows of `a` [M, K] by one matrix each of `b` [E, K, N]."""
    product = torch.empty(a.codes.shape[0], b.codes.shape[2], dtype=torch.float32, device=a.device)
    sizes = groups.counts
    for rows, codes, scales, out in zip(
        dequantize(a).split(sizes), b.codes, b.scales, product.split(sizes), strict=True
    ):
        if len(rows):
            _simulate(rows, Quantized(codes, scales, b.scheme), out)
    return product.to(dtype)


def grouped_wgrad(x: Operand, grad: Operand, groups: Groups, into: Tensor | None = None) -> Tensor:
    """Returns `x[run].T @ grad[run]` for each run, as [E, K, N] in the operands' dtype; or adds it to `into`.

    The operands come unquantized, because their tiles start afresh at each run.
    """
    return wgrad_by_expert(matmul, x, grad, groups, into)


def wgrad_by_expert(dense_matmul: Matmul, x: Operand, grad: Operand, groups: Groups, into: Tensor | None) -> Tensor:
    sizes = groups.counts
    out = x.values.new_zeros(len(sizes), x.values.shape[1], grad.values.shape[1]) if into is None else into
    experts = (expert for expert, size in enumerate(sizes) if size)
    for expert, rows, grad_rows in zip(experts, x.quantized_runs(sizes), grad.quantized_runs(sizes), strict=True):
        # Transposed, because the vendor takes square tiles only on the right.
        dense_matmul(grad_rows.transposed(), rows, out.dtype, out[expert].mT)
    return out


def _simulate(a: Tensor, b: Quantized, out: Tensor) -> None:
    if a.numel():
        _say_simulated(a.device.type)
    # Autocast leaves an operator alone when it is given `out`.
    torch.mm(a, dequantize(b), out=out)


@cache
def _say_simulated(device_type: str) -> None:
    logging.getLogger("mindspeed_npu").warning(
        "8-bit matmuls are simulated on this %s device: 8-bit numerics, at less than the speed of bf16", device_type
    )
