"""The mended interpreter treats bf16 as torch does."""

import torch
import triton
import triton.language as tl

from conformance.compare import assert_identical
from mindspeed_npu.backends.triton_runtime import launch


@triton.jit
def convert(source, target, TILE: tl.constexpr):
    tl.store(target + tl.arange(0, TILE), tl.load(source + tl.arange(0, TILE)).to(target.dtype.element_ty))


@triton.jit
def square(matrix, product):
    places = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(product + places, tl.dot(tl.load(matrix + places), tl.load(matrix + places)))


def test_every_value_widens_exactly_and_ties_round_to_even():
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    narrow, *ties = (
        bits.view(torch.float32).bfloat16(),
        *((bits + 0x8000 + side).view(torch.float32) for side in (0, 1)),
    )
    for source, dtype in ((narrow, torch.float32), *((tie, torch.bfloat16) for tie in ties)):
        target = torch.empty_like(source, dtype=dtype)
        launch(convert, 1, source, target, TILE=len(source))
        assert_identical("converted", target, source.to(dtype), any_nan=True)


def test_matrices_are_multiplied_by_their_values():
    matrix, product = (torch.arange(256) % 7 - 3).view(16, 16).bfloat16(), torch.empty(16, 16)
    launch(square, 1, matrix, product)
    assert torch.equal(product, matrix.float() @ matrix.float())
