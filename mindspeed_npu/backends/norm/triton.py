"""Launches the Triton norms.

On CUDA, torch's fused norms read the rows and their gradient twice in backward, and have neither a zero-centred or fp32
gain for 16-bit rows, nor a bias for RMSNorm. On Ascend these kernels take what the vendor's operators do not.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.norm import triton_kernels
from mindspeed_npu.backends.norm.trial import first_disagreement
from mindspeed_npu.backends.triton_runtime import launch, programs, tried, tuned

# Narrower rows share one compiled kernel.
_FEWEST_COLUMNS = 128
# Here backward fills the registers on CUDA, and the buffer of A2 and A3. Wider rows go in strips.
_MOST_COLUMNS = {"cuda": 8192, "ascend": 2048}
_STRIP = 2048
_FEWEST_ELEMENTS = {"cuda": 2048, "ascend": 2048, "interpreter": 16384}
# Sixteen elements a thread: two 128-bit accesses of bf16, and five fp32 values of each in backward's 128 registers.
_ELEMENTS_PER_WARP = 512
# As many of those as a multiprocessor's 65,536 registers hold.
_ELEMENTS_PER_CORE = 8192
# Backward's few programs hide the memory's latency by fetching two tiles ahead.
_STAGES = {"cuda": 3, "ascend": 1}
_ALIGNMENT = 32


class _Tile(NamedTuple):
    rows: int
    columns: int

    @classmethod
    def of(cls, rows: Tensor) -> "_Tile":
        columns = max(triton.next_power_of_2(rows.shape[1]), _FEWEST_COLUMNS)
        columns = columns if columns <= tuned(rows.device, **_MOST_COLUMNS) else _STRIP
        return cls(max(tuned(rows.device, **_FEWEST_ELEMENTS) // columns, 1), columns)

    @property
    def constants(self) -> dict[str, int]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": self.rows * self.columns // _ELEMENTS_PER_WARP}


def _dense(tensor: Tensor) -> Tensor:
    """Triton orders its sums by the operands' alignment, and a recomputed norm must give the same bits."""
    is_dense = tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr() % _ALIGNMENT == 0
    return tensor if is_dense else tensor.clone(memory_format=torch.contiguous_format)


def _forward(
    rows: Tensor, weight: Tensor, bias: Tensor | None, subtract_mean: bool, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    (count, width), tile = rows.shape, _Tile.of(rows)
    normed, rstd = rows.new_empty(count, width), rows.new_empty(count, 1, dtype=torch.float32)
    mean = torch.empty_like(rstd) if subtract_mean else None
    tensors = (_dense(rows), _dense(weight), None if bias is None else _dense(bias), normed, mean, rstd)
    arguments = (*tensors, count, width, float(eps), float(zero_centered))
    constants = {**tile.constants, "WHOLE": width <= tile.columns}
    launch(triton_kernels.forward, triton.cdiv(count, tile.rows), *arguments, matmul=False, **constants)
    return normed, mean, rstd


def _backward(
    grad: Tensor, rows: Tensor, weight: Tensor, mean: Tensor | None, rstd: Tensor, has_bias: bool, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    (count, width), tile, offset = rows.shape, _Tile.of(rows), float(zero_centered)
    tiles, strips = triton.cdiv(count, tile.rows), triton.cdiv(width, tile.columns)
    inputs = [None if tensor is None else _dense(tensor) for tensor in (grad, rows, weight, mean, rstd)]
    inputs += [rstd.new_empty(count) if strips > 1 else None for _ in ("slopes", "levels")]
    if strips > 1:
        launch(triton_kernels.projections, tiles, *inputs, count, width, offset, matmul=False, **tile.constants)

    parts = programs(rows.device, tiles, per_core=triton.cdiv(_ELEMENTS_PER_CORE, tile.rows * tile.columns * strips))
    grad_rows, weight_sums = rows.new_empty(count, width), rstd.new_empty(parts, width)
    bias_sums = torch.empty_like(weight_sums) if has_bias else None
    arguments = (*inputs, grad_rows, weight_sums, bias_sums, count, width, parts, offset)
    # Further stages keep their rows in shared memory, of which some cards have only 99 KB.
    is_wide = tile.columns * (rows.itemsize + grad.itemsize) > 2**15
    constants = {**tile.constants, "STAGES": 1 if is_wide else tuned(rows.device, **_STAGES)}
    launch(triton_kernels.backward, parts * strips, *arguments, matmul=False, **constants)
    return grad_rows, weight_sums.sum(0), None if bias_sums is None else bias_sums.sum(0)


_device_objection = tried(
    "norm", lambda device: first_disagreement(_forward, _backward, device, tuned(device, **_MOST_COLUMNS))
)


def _objection(rows: Tensor, *others: object) -> str | None:
    if any(isinstance(tensor, Tensor) and tensor.dtype == torch.float64 for tensor in (rows, *others)):
        return "the Triton norm computes in fp32"
    return _device_objection(rows.device) if rows.numel() else "the Triton norm takes no empty input"


forward, backward = unless(_objection)(_forward), unless(_objection)(_backward)
