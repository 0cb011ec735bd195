"""Every axis of `grouped_mlp` on and beside each tile width, whatever the seed draws."""

from conformance.contract import contract
from conformance.contracts.experts.cases import ACTIVATIONS, Call, Routing, calls
from conformance.strategies import edges

EDGES = [
    *(Call(Routing.of(*edges(1024)), 4, 3, activation=activation) for activation in ACTIVATIONS),
    *(Call(Routing.of(size - 1, 1), 4, 3) for size in edges(1024)),
    *(Call(Routing.of(2, 1), size, 3) for size in edges(1024)),
    *(Call(Routing.of(2, 1), 3, size) for size in edges(1024)),
    *(Call(Routing(size, 1), 2, 2) for size in edges(64)),
]


@contract("experts", "grouped_mlp", depth="default", cases=calls(widest=260), always=EDGES, examples=3)
def test_each_axis_at_every_edge(subject, case):
    inputs, upstream = case.inputs(), case.upstream()
    case.judge(case.run(subject, inputs, upstream), inputs, upstream)
