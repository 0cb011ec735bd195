"""One call's three matmuls with 8-bit operands, dense and grouped, as `mindspeed_npu.matmuls` describes them.

Each matmul quantizes its own two operands from their full precision, in tiles along the axis that it sums.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from mindspeed_npu.backends import fp8_matmul as kernels
from mindspeed_npu.backends.experts import Groups
from mindspeed_npu.backends.fp8 import Quantized
from mindspeed_npu.backends.fp8_matmul import Operand
from mindspeed_npu.fp8.recipe import Recipe, Role
from mindspeed_npu.matmuls import DenseMatmuls, GroupedMatmuls

Matmuls = DenseMatmuls | GroupedMatmuls
# Gives the scale of an operand, or None to have it measured from the operand itself.
Scales = Callable[[Role, Tensor], Tensor | None]


class _QuantizedCall(ABC):
    quantized = True

    def __init__(self, recipe: Recipe, scales: Scales | None = None, wgrad_by: Matmuls | None = None) -> None:
        self._recipe, self._scales, self._wgrad_by = recipe, scales, wgrad_by

    def wgrad(self, x: Tensor, grad: Tensor) -> Tensor:
        return self._wgrad(x, grad, None) if self._wgrad_by is None else self._wgrad_by.wgrad(x, grad)

    def accumulate_wgrad(self, x: Tensor, grad: Tensor, main_grad: Tensor) -> None:
        if self._wgrad_by is None:
            self._wgrad(x, grad, main_grad)
        else:
            self._wgrad_by.accumulate_wgrad(x, grad, main_grad)

    @abstractmethod
    def _wgrad(self, x: Tensor, grad: Tensor, into: Tensor | None) -> Tensor: ...

    def _operand(self, x: Tensor, role: Role, axis: int) -> Operand:
        x = x.detach()
        return Operand(x, self._recipe.scheme(role, axis), self._scales(role, x) if self._scales else None)

    def _quantize(self, x: Tensor, role: Role, axis: int) -> Quantized:
        return self._operand(x, role, axis).quantized()


class QuantizedDense(_QuantizedCall):
    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        a, b = self._quantize(x, "input", -1), self._quantize(weight, "weight", -1)
        product = kernels.matmul(a, b.transposed(), x.dtype)
        return product if bias is None else product.add_(bias.detach())

    def dgrad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return kernels.matmul(self._quantize(grad, "grad", -1), self._quantize(weight, "weight", -2), grad.dtype)

    def _wgrad(self, x: Tensor, grad: Tensor, into: Tensor | None) -> Tensor:
        a, b = self._quantize(grad, "grad", -2), self._quantize(x, "input", -2)
        return kernels.matmul(a.transposed(), b, x.dtype, into)


class QuantizedGrouped(_QuantizedCall):
    def __init__(
        self, recipe: Recipe, tokens_per_expert: Tensor, scales: Scales | None = None, wgrad_by: Matmuls | None = None
    ) -> None:
        super().__init__(recipe, scales, wgrad_by)
        self._groups = Groups(tokens_per_expert)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        a, b = self._quantize(x, "input", -1), self._quantize(weight, "weight", -2)
        return kernels.grouped_matmul(a, b, self._groups, x.dtype)

    def dgrad(self, grad: Tensor, weight: Tensor) -> Tensor:
        a, b = self._quantize(grad, "grad", -1), self._quantize(weight, "weight", -1)
        return kernels.grouped_matmul(a, b.transposed(), self._groups, grad.dtype)

    def _wgrad(self, x: Tensor, grad: Tensor, into: Tensor | None) -> Tensor:
        return kernels.grouped_wgrad(self._operand(x, "input", -2), self._operand(grad, "grad", -2), self._groups, into)
