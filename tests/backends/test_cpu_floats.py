import numpy as np
import pytest
import torch
from numba import njit

from mindspeed_npu.backends.cpu_floats import array_of, read, write
from mindspeed_npu.backends.tracing import compiled_inline

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@compiled_inline
def convert_loop(code, count, source, target):
    for at in code.spans(count):
        write(target, at, read(source, at))


@njit
def convert(source, target):
    convert_loop(len(source), source, target)


def every_value(dtype):
    return torch.from_numpy(np.arange(1 << 16, dtype=np.uint16).view(np.int16)).view(dtype)


def assert_same_values(got, expected):
    assert torch.equal(got.isnan(), expected.isnan())
    real = ~expected.isnan()
    assert torch.equal(got[real].view(torch.uint8), expected[real].view(torch.uint8))


def test_widening_equals_torch_on_every_pattern(dtype):
    values, wide = every_value(dtype), torch.empty(1 << 16)
    convert(array_of(values), array_of(wide))
    assert_same_values(wide, values.float())


def test_narrowing_equals_torch_on_both_sides_of_every_rounding_boundary(dtype):
    # Every boundary of both formats, fp16's subnormals included, has twelve low zero bits.
    coarse = np.arange(1 << 20, dtype=np.uint32) << 12
    wide = torch.from_numpy(np.concatenate([coarse, coarse + 1, coarse - 1]).view(np.float32))
    short = torch.empty(len(wide), dtype=dtype)
    convert(array_of(wide), array_of(short))
    assert_same_values(short, wide.to(dtype))


def test_an_array_shares_memory_and_leaves_the_storage_resizable(dtype):
    tensor = torch.ones(2, 3, dtype=dtype)
    array_of(tensor[1])[:] = 0
    assert tensor.tolist() == [[1, 1, 1], [0, 0, 0]]
    assert tensor.untyped_storage().resizable()
