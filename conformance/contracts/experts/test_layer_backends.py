"""Which of the vendor's operators run inside Megatron's MoE layer."""

from dataclasses import replace

from conformance import emulator
from conformance.contract import contract
from conformance.contracts.experts.cases import Call, Routing
from conformance.contracts.experts.layers import LayerCase, judge_layer, run_layer
from conformance.contracts.experts.tracing import kernels_of
from conformance.training import Layout


def measure_experts(subject, case):
    experts = case.build(subject).experts
    call = Call(Routing.of(3, 4), case.hidden, case.inner)
    tokens, probs = (subject.place(call.inputs()[name]).requires_grad_() for name in ("tokens", "probs"))
    upstream = subject.place(call.upstream())
    with emulator.measure() as measured:
        experts(tokens, call.counts(), probs)[0].backward(upstream)
    return measured


@contract("experts", ranks=1, devices=["emulated"])
def test_weight_gradients_accumulate_in_the_vendors_operator(ranks):
    case = LayerCase(Layout(), into_main_grad=True)
    (measured,) = ranks.run(measure_experts, case)
    assert (measured.operators["npu_grouped_matmul"], measured.operators["npu_grouped_matmul_add_"]) == (4, 2)
    assert (measured.host_syncs, measured.cpu_fallbacks) == (0, 0)
    judge_layer(case, ranks.run(run_layer, case))


def run_layer_and_count(subject, case):
    return kernels_of(lambda: run_layer(subject, case))


@contract("experts", ranks=8, chip="a3", depth="default")
def test_the_vendor_fuses_the_all_to_all_within_its_limits(ranks):
    """At 2 MB a card, the least that it takes. Below that, the portable kernel runs."""
    large = LayerCase(Layout(ep=8), "bmm", hidden=1024, inner=2, tokens=512, into_main_grad=True)
    for case, backend in ((large, "ascend"), (replace(large, tokens=8), "portable")):
        used, results = zip(*ranks.run(run_layer_and_count, case), strict=True)
        judge_layer(case, results)
        for counts in used:
            exchanges = {(use.kernel, use.backend): count for use, count in counts.items() if "exchange" in use.kernel}
            assert exchanges == {("experts.exchange_matmul", backend): 2, ("experts.matmul_exchange", backend): 2}
