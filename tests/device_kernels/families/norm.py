import torch

from mindspeed_npu.backends.norm import triton as backend
from mindspeed_npu.backends.triton_runtime import tuned
from tests.device_kernels.cases import Case, meta

META = torch.device("meta")


def both_ways(count, width, dtype, is_layer):
    rows, weight = meta(count, width, dtype=dtype), meta(width, dtype=dtype)
    _, mean, rstd = backend.forward(rows, weight, weight if is_layer else None, is_layer, 1e-5, False)
    backend.backward(rows, rows, weight, mean, rstd, is_layer, False)


# The narrowest tile, whole rows (on Ascend the widest), and the strips.
CASES = {
    "RMSNorm of heads": Case(lambda: both_ways(2**33, 128, torch.float16, False)),
    "whole LayerNorm": Case(lambda: both_ways(8192, tuned(META, cuda=4096, ascend=2048), torch.float32, True)),
    "LayerNorm in strips": Case(lambda: both_ways(8192, 12288, torch.bfloat16, True)),
}
