"""Stands in for apex's extension, which stock linear layers call under `gradient_accumulation_fusion`."""

from torch import Tensor

from mindspeed_npu.backends import linear as kernels
from mindspeed_npu.layernorm_linear.rows import as_rows


def wgrad_gemm_accum_fp32(x: Tensor, grad: Tensor, main_grad: Tensor) -> None:
    """Adds the weight's gradient to `main_grad`."""
    kernels.accumulate_wgrad(as_rows(x), as_rows(grad), main_grad)


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32
