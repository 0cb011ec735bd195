"""Long fp32 sums give the same bits in every run. Rounding to 16 bits would hide nearly any change in their order."""

import pytest
import torch

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.norm_linear.cases import FEATURE, Case, with_each_norm

LONG_SUMS = with_each_norm(Case(leading=(259, 2), width=131, out=67, dtype=torch.float32))


@contract(FEATURE, "norm_linear", portable=True)
@pytest.mark.parametrize("case", LONG_SUMS, ids=["rms", "layer"])
def test_sums_keep_their_order(subject, case):
    first = case.run(subject.impl, subject.device)
    for recompute in (False, True):
        again = case.run(subject.impl, subject.device, recompute=recompute)
        for name, expected in first.items():
            assert_identical(f"{name} in another run, with recompute={recompute}", again[name], expected)
