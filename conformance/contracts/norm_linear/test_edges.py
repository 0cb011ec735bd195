"""Every axis of `norm_linear` on and beside each tile width, whatever the seed draws."""

from conformance.contract import contract
from conformance.contracts.norm_linear.cases import FEATURE, Case, cases, with_each_norm
from conformance.differentiate import poisoned_memory
from conformance.strategies import edges

EDGES = [
    *with_each_norm(*(Case(leading=(size,), width=5, out=3) for size in edges(1024))),
    *with_each_norm(*(Case(leading=(2,), width=size, out=3) for size in edges(4096))),
    *(Case(leading=(2,), width=5, out=size) for size in edges(1024)),
]


@contract(FEATURE, "norm_linear", depth="default", cases=cases(), always=EDGES, examples=3)
def test_each_axis_at_every_edge(subject, case):
    with poisoned_memory():
        results = case.run(subject.impl, subject.device)
    case.judge(results)
