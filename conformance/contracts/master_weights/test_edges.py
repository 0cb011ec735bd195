"""`split_master` and `merge_master` on and beside each vector and block width, whatever the seed draws."""

from conformance.contract import contract
from conformance.contracts.master_weights.test_split import NAMES, Case, cases, check_round_trip
from conformance.strategies import LAYOUTS, edges

EDGES = [
    *(Case((size,), seed=size) for size in edges(2**16)),
    *(Case((3, 5, 7), layout=layout) for layout in LAYOUTS),
    Case((2**21 + 3,)),
]


@contract(*NAMES, depth="default", cases=cases, always=EDGES, examples=3)
def test_every_edge_size_returns(subject, case):
    check_round_trip(subject, case.master(), case.layout)
