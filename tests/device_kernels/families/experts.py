import torch

from mindspeed_npu.backends.experts import Groups
from mindspeed_npu.backends.experts import triton as backend
from tests.device_kernels.cases import Case, meta

# Qwen3-30B-A3B, on 4,096 tokens.
ROWS, HIDDEN, INNER, EXPERTS = 32768, 2048, 768, 128
BF16, FP16 = torch.bfloat16, torch.float16


def backward(activation, halves, dtype, probs):
    backend.activate_backward(
        meta(ROWS, INNER, dtype=dtype), meta(ROWS, halves * INNER, dtype=dtype), probs, activation
    )


def accumulate():
    x, grad = meta(ROWS, HIDDEN, dtype=BF16), meta(ROWS, 2 * INNER, dtype=BF16)
    backend.accumulate_wgrad(x, grad, Groups(meta(EXPERTS, dtype=torch.int64)), meta(EXPERTS, HIDDEN, 2 * INNER))


# These err by a few units of fp32, and their results are rounded to 16 bits.
ROUGH = ("ex2", "div")
# The library's erf flushes subnormals, which vanish beside the 0.5 that it is added to.
ERF = (*ROUGH, "abs", "fma")
CASES = {
    "swiglu": Case(lambda: backend.activate(meta(ROWS, 2 * INNER, dtype=BF16), meta(ROWS), "swiglu"), ROUGH),
    "swiglu backward": Case(lambda: backward("swiglu", 2, BF16, meta(ROWS)), ROUGH),
    "geglu backward": Case(lambda: backward("geglu", 2, FP16, meta(ROWS, dtype=FP16)), ERF),
    "squared ReLU backward": Case(lambda: backward("squared_relu", 1, BF16, None)),
    "accumulated weight gradient": Case(accumulate),
}
