"""The codec on and beside each vector and block width, whatever the seed draws."""

import torch

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.compression.samples import Sample, samples
from conformance.strategies import FLOAT_DTYPES, LAYOUTS, edges

EDGES = [
    *(Sample((size,), dtype, seed=size) for size in edges(2**16) for dtype in (torch.bfloat16, torch.float32)),
    *(Sample((2, 3, 2, 4, 5), dtype, layout=layout) for layout in (*LAYOUTS, "broadcast") for dtype in FLOAT_DTYPES),
]


@contract("compression", "compress", "decompress", depth="default", cases=samples(300), always=EDGES, examples=3)
def test_every_edge_size_returns(subject, case):
    tensor = case.make()
    restored = subject.impl.decompress(subject.impl.compress(subject.place(tensor)))
    assert_identical("the restored tensor", restored, tensor)
