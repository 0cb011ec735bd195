"""Experts that share a padded batch never see each other's values, whichever row of whichever operand is not finite."""

import pytest
import torch

from conformance.compare import assert_identical
from conformance.contract import contract
from mindspeed_npu.backends import experts as kernels

COUNTS = [3, 0, 1, 3, 2, 3]


@contract("experts", portable=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("poisoned", ["x", "grad"])
def test_a_nan_stays_in_its_own_experts_weight_gradient(subject, poisoned, dtype):
    for row in range(sum(COUNTS)):
        operands = {name: torch.ones(sum(COUNTS), width, dtype=dtype) for name, width in (("x", 4), ("grad", 6))}
        operands[poisoned][row] = torch.nan
        runs = zip(*(operand.split(COUNTS) for operand in operands.values()), strict=True)
        expected = torch.stack([x.t() @ grad for x, grad in runs])
        actual = kernels.wgrad(*map(subject.place, operands.values()), kernels.Groups(torch.tensor(COUNTS)))
        assert_identical(f"with a NaN in row {row}", actual.cpu().nan_to_num(-1), expected.nan_to_num(-1))
