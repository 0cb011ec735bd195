"""Long fp32 sums give the same bits in every run. Rounding to 16 bits would hide nearly any change in their order."""

from dataclasses import replace

import torch

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.experts.cases import Call, Routing

LONG_SUMS = Call(Routing.of(259, 0, 67, 5), 67, 131, torch.float32)


@contract("experts", "grouped_mlp", portable=True)
def test_sums_keep_their_order(subject):
    first = LONG_SUMS.run(subject)
    for recompute in (False, True):
        again = replace(LONG_SUMS, recompute=recompute).run(subject)
        for name, expected in first.items():
            assert_identical(f"{name} in another run, with recompute={recompute}", again[name], expected)
