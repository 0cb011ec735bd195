import numpy as np
import pytest
import torch

from conformance.locate import Placement
from conformance.recording.fingerprint import Fingerprinter

BY_TORCH, COMPILED = Fingerprinter(compiled=False), Fingerprinter()
both_ways = pytest.mark.parametrize("fingerprinter", [BY_TORCH, COMPILED], ids=["torch", "compiled"])


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def whole(tensor, samples=None):
    shape = tuple(0 if axis == samples else size for axis, size in enumerate(tensor.shape))
    return Placement(shape, (None,) * tensor.dim(), samples, "")


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-5 * expected[..., -1, :].max().sqrt().item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_compiled_kernel_and_every_device_sum_alike(subject, dtype):
    cases = [((), None), ((5,), 0), ((3, 7), 1), ((130, 65), 0), ((9, 3, 5, 200), 1), ((17000, 3), None)]
    tensors = [(randn(*shape, dtype=dtype), samples) for shape, samples in cases]
    block = randn(9, 6, 150, dtype=dtype)
    views = [
        block[2].T,
        block[1:, :, 20:90],
        block.transpose(0, 1),
        block[..., ::2],
        block[0, :, 3],
        block[:1].expand(4, -1, -1),
    ]
    for tensor, samples in tensors + [(view, 0) for view in views]:
        for placement in (whole(tensor, samples), None):
            expected = COMPILED.of_activation(tensor, placement, 3)
            assert_same(BY_TORCH.of_activation(tensor.to(subject.device), placement, 3), expected)
            assert expected[0, -1].sum().item() == pytest.approx(tensor.double().square().sum().item(), rel=1e-5)


@both_ways
@pytest.mark.parametrize("shape", [(300, 96), (70_000,), (6, 4, 3, 3), (4, 50, 32), (50,)])
def test_the_shards_of_a_parameter_add_up_to_it(fingerprinter, shape):
    tensor = randn(*shape)
    expected = fingerprinter.of_parameter(tensor, whole(tensor))
    for axis, length in enumerate(shape):
        for parts in (torch.arange(length).chunk(2), [torch.arange(first, length, 2) for first in (0, 1)]):
            indices = [tuple(part if each == axis else None for each in range(len(shape))) for part in parts]
            shards = [(tensor.index_select(axis, own[axis]), whole(tensor)._replace(index=own)) for own in indices]
            assert_same(sum(fingerprinter.of_parameter(*shard) for shard in shards), expected)


@both_ways
def test_samples_add_up_in_any_order_but_their_order_shows_on_one_rank(fingerprinter):
    tensor = randn(40, 4, 32)
    placement = whole(tensor, samples=1)
    expected = fingerprinter.of_activation(tensor, placement, 0)
    dealt = sum(fingerprinter.of_activation(tensor[:, first::2], placement, first) for first in (0, 1))
    assert_same(dealt[1], expected[1])
    for axis in range(3):
        assert (fingerprinter.of_activation(tensor.flip(axis), placement, 0) - expected)[0, :-1].norm() > tensor.norm()


def test_the_projections_have_the_norm_of_the_tensor_even_if_all_rows_are_alike():
    tensors = [randn(256, 64 + extra) for extra in range(8)] + [
        randn(1, 64 + extra).repeat(256, 1) for extra in range(8)
    ]
    ratios = [(COMPILED.of_activation(each, None, 0)[0, :-1].norm() / each.norm()).item() for each in tensors]
    assert np.allclose(ratios[:8], 1, atol=0.12)
    assert np.allclose(ratios[8:], 1, atol=0.5)
