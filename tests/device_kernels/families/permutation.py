import torch

from mindspeed_npu.backends.permutation import Permutation
from mindspeed_npu.backends.permutation import triton as backend
from tests.device_kernels.cases import Case, meta

TOKENS, TOP_K, HIDDEN = 4096, 8, 2048


def move(kernel, rows, dtype, routed):
    places = meta(TOKENS, TOP_K, dtype=torch.int32)
    kernel(meta(rows, HIDDEN, dtype=dtype), Permutation(places, meta(128, dtype=torch.int64), routed))


ROUTED = meta(1, dtype=torch.int32)
CASES = {
    "gather": Case(lambda: move(backend.gather, TOKENS, torch.bfloat16, None)),
    "gather, spare rows": Case(lambda: move(backend.gather, TOKENS, torch.float32, ROUTED)),
    "combine, spare rows": Case(lambda: move(backend.combine, TOKENS * TOP_K, torch.bfloat16, ROUTED)),
}
