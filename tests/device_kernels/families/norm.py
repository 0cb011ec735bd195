import torch

from mindspeed_npu.backends.norm import triton as backend
from tests.device_kernels.cases import Case, meta


def both_ways(count, width, dtype, is_layer):
    rows, weight = meta(count, width, dtype=dtype), meta(width, dtype=dtype)
    _, mean, rstd = backend.forward(rows, weight, weight if is_layer else None, is_layer, 1e-5, False)
    backend.backward(rows, rows, weight, mean, rstd, is_layer, False)


# The narrowest tile and the strips. A whole row takes the same code as the first, in a tile like the second's.
CASES = {
    "RMSNorm of heads": Case(lambda: both_ways(2**33, 128, torch.bfloat16, False)),
    "LayerNorm in strips": Case(lambda: both_ways(8192, 12288, torch.float32, True)),
}
