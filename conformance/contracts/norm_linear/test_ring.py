"""The ring under the fused collectives, at the smallest sizes, where a transfer might be thought needless."""

import torch
import torch.distributed as dist

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.differentiate import poisoned_memory
from mindspeed_npu.backends import ring


def go_round(subject):
    group = dist.group.WORLD
    size, rank = group.size(), group.rank()
    for rows, width in ((0, 1), (1, 0), (1, 1), (1, 2), (2, 1)):
        whole = subject.place(torch.arange(1.0, size * rows * width + 1).view(size * rows, width))
        own = whole.tensor_split(size)[rank]
        with poisoned_memory():
            product, gathered = ring.gather_and_apply(own, torch.neg, group)
            total = ring.apply_and_reduce_scatter(whole * (rank + 1), torch.neg, group)
        assert_identical("gathered", gathered, whole)
        assert_identical("product", product, -whole)
        assert_identical("sum", total, -own * sum(range(size + 1)))


@contract("norm-linear", ranks=(2, 4))
def test_parts_of_no_element_and_of_one_go_round(ranks):
    ranks.run(go_round)
