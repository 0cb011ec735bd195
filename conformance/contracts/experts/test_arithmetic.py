"""The output of `grouped_mlp` and every gradient, against the formula in fp64."""

from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import strategies as st

import mindspeed_ref
from conformance.compare import assert_identical, assert_statistics
from conformance.contract import contract
from conformance.contracts.experts.cases import ACTIVATIONS, GATED, INPUTS, Call, Routing, calls
from conformance.differentiate import differentiate
from conformance.strategies import FINITE_SPECIALS, LAYOUTS, Fill, seeds
from conformance.tolerances import STATISTICAL_ROWS
from mindspeed_npu.experts.linear import PlainMatmuls

SKEWED = Routing.of(5, 0, 67, 1, 0)
EVERY_TENSOR = (*INPUTS, "upstream")


@contract(
    "experts",
    "grouped_mlp",
    portable=True,
    examples=90,
    cases=calls(specials=(*FINITE_SPECIALS, "largest"), scales=(1.0, 8.0, 2**-6)),
    always=[
        *(Call(SKEWED, 33, 17, activation=name, probs_dtype=torch.bfloat16) for name in ACTIVATIONS),
        *(Call(SKEWED, dtype=torch.float32, activation=name, probs_dtype=None) for name in ACTIVATIONS),
        *(Call(SKEWED, dtype=torch.float32, fills=dict.fromkeys(EVERY_TENSOR, Fill(layout=way))) for way in LAYOUTS),
        *(Call(SKEWED, recompute=True, frozen=INPUTS[:trained] + INPUTS[trained + 1 :]) for trained in range(4)),
        Call(Routing.of(1), 1, 1, torch.float16),
        Call(Routing(16, 4), counts_on_device=True),
    ],
)
def test_results_are_within_their_bounds(subject, case):
    inputs, upstream = case.inputs(), case.upstream()
    case.judge(case.run(subject, inputs, upstream), inputs, upstream)


@contract("experts", "grouped_mlp", portable=True, depth="default")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Call(Routing.of(4099, 0, 3), 9, 7), id="long expert"),
        pytest.param(Call(Routing.of(3, 2), 4099, 5, activation="geglu"), id="wide tokens"),
        pytest.param(Call(Routing.of(2, 3), 5, 4099), id="wide inner"),
        pytest.param(Call(Routing.of(257, 0, 129), 257, 129, recompute=True), id="beyond tiles"),
        pytest.param(Call(Routing(257, 1, ((0, 0), (200, 513), (256, 9))), 8, 8), id="many experts"),
        pytest.param(Call(Routing(1031, 0, ((1, 2), (1024, 5), (1030, 3))), 4, 4), id="over a thousand experts"),
    ],
)
def test_large_sizes_are_within_their_bounds(subject, case, dtype):
    case = replace(case, dtype=dtype)
    inputs, upstream = case.inputs(), case.upstream()
    case.judge(case.run(subject, inputs, upstream), inputs, upstream)


@contract(
    "experts",
    "grouped_mlp",
    portable=True,
    examples=45,
    cases=calls(specials=("nan", "inf", "negative_inf"), widest=34),
    always=[
        Call(Routing(8, 3, ((2, 1), (5, 0))), 9, 5, activation=activation, fills={name: Fill(specials=(special,) * 2)})
        for name in EVERY_TENSOR
        for special, activation in (("nan", "squared_relu"), ("inf", "swiglu"))
    ],
)
def test_nan_and_inf_reach_only_what_depends_on_them(subject, case):
    inputs, upstream = case.inputs(), case.upstream()
    infinite = any(set(fill.specials) - {"nan"} for fill in case.fills.values())
    case.judge(case.run(subject, inputs, upstream), inputs, upstream, inf_as_nan=infinite)


@contract("experts", "grouped_mlp", portable=True)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.depth("default"))])
def test_the_activation_over_its_whole_range(subject, dtype, activation):
    """Through unit weights the bound is a few roundings of each value, which no approximate activation meets."""
    patterns = torch.arange(-(2**15), 2**15, 1 if subject.depth == "deep" else 7).short().view(dtype)
    gates = patterns[patterns.isfinite()]
    case = Call(Routing.of(len(gates)), 2, 1, dtype, activation)
    w1 = torch.eye(2, 2 if activation in GATED else 1, dtype=dtype)[None]
    inputs, upstream = {**case.inputs(), "w1": w1, "w2": torch.eye(1, 2, dtype=dtype)[None]}, case.upstream()
    inputs["tokens"][:, 0] = gates
    case.judge(case.run(subject, inputs, upstream), inputs, upstream, inf_as_nan=True)


@contract("experts", "grouped_mlp", portable=True)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.depth("default"))])
def test_many_rows_are_as_accurate_as_the_formula(subject, dtype, activation):
    routing = Routing.of(STATISTICAL_ROWS, 0, STATISTICAL_ROWS // 2 + 1, 37)
    case = Call(
        routing, 72, 40, dtype, activation, dtype, fills=dict.fromkeys(EVERY_TENSOR, Fill(subject.seed % 2**16))
    )
    inputs, upstream = case.inputs(), case.upstream()
    results, plain = case.run(subject, inputs, upstream), differentiate(case.bind(mindspeed_ref), inputs, upstream)
    for name, exact in case.oracle(inputs, upstream).items():
        assert_statistics(name, results[name], exact, plain[name])


@dataclass(frozen=True)
class Integers:
    """Values of -1, 0 and 1, so sparse along the hidden axis that everything between the matmuls is a small integer."""

    call: Call
    seed: int = 0
    dense_weights: bool = True
    # Without negative values nothing cancels, and long sums outgrow the integers that 16 bits can hold.
    signed: bool = False

    def tensors(self):
        generator, call = torch.Generator().manual_seed(self.seed), self.call

        def draw(*leading, dense):
            values = torch.randint(-self.signed, 2, (*leading, call.hidden), generator=generator)
            kept = torch.randint(call.hidden, (*leading, 3), generator=generator)
            return (values if dense else values * torch.zeros_like(values).scatter_(-1, kept, 1)).to(call.dtype)

        tokens, upstream = (draw(call.rows, dense=not self.dense_weights) for _ in range(2))
        w1, w2 = (draw(call.routing.experts, call.inner, dense=self.dense_weights) for _ in range(2))
        probs = call.probs_dtype and (2.0 ** torch.randint(-1, 2, [call.rows], generator=generator)).to(
            call.probs_dtype
        )
        return {"tokens": tokens, "w1": w1.mT.contiguous(), "w2": w2, "probs": probs}, upstream


@contract(
    "experts",
    "grouped_mlp",
    portable=True,
    examples=30,
    cases=st.builds(
        Integers,
        calls(activations=["squared_relu"], widest=130).map(lambda call: replace(call, fills={})),
        seeds(),
        st.booleans(),
        st.booleans(),
    ),
    always=[
        Integers(Call(routing, hidden, inner, dtype, "squared_relu", dtype))
        for routing, hidden, inner, dtype in (
            (Routing.of(4099, 0, 2), 9, 17, torch.bfloat16),
            (Routing.of(9, 8), 3, 4099, torch.bfloat16),
            (Routing.of(9, 8), 3, 4099, torch.float32),
            (Routing.of(1100), 1027, 3, torch.bfloat16),
            (Routing(130, 2, ((0, 0), (64, 300))), 8, 8, torch.bfloat16),
            (Routing.of(2047, 2048, 2049), 3, 5, torch.bfloat16),
            *((Routing.of(*range(15), 31, 33), hidden, 128 - hidden, torch.bfloat16) for hidden in (31, 63, 64, 65)),
        )
    ],
)
def test_small_integers_are_exact(subject, case):
    """Such sums are exact in any order, so one term lost from thousands shows, as does a 16-bit accumulator."""
    call, (inputs, upstream) = case.call, case.tensors()
    results, oracle = call.run(subject, inputs, upstream), call.oracle(inputs, upstream)
    # The probabilities' gradient may be computed from the rounded output, and may pass through the tokens' dtype.
    if call.probs_dtype != call.dtype or not torch.equal(oracle["output"], oracle["output"].to(call.dtype).double()):
        oracle.pop("probs.grad", None)
    for name, exact in oracle.items():
        # Adding zero gives both zeros one sign.
        assert_identical(name, None if results[name] is None else results[name] + 0, exact.to(call.dtype) + 0)


@contract("experts", portable=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_weight_gradients_are_added_to_main_grad_exactly(subject, dtype):
    """The sums are integers that 16 bits cannot hold, over more than one tile each way."""
    counts, generator = [3, 0, 261], torch.Generator().manual_seed(0)
    x, grad, before = (torch.randint(9, shape, generator=generator) for shape in ((264, 131), (264, 9), (3, 131, 9)))
    main_grad = subject.place(before.float())
    matmuls = PlainMatmuls(subject.place(torch.tensor(counts)))
    matmuls.accumulate_wgrad(subject.place(x.to(dtype)), subject.place(grad.to(dtype)), main_grad)
    added = torch.stack([rows.t() @ own for rows, own in zip(x.split(counts), grad.split(counts), strict=True)])
    assert_identical("main_grad", main_grad.cpu(), (before + added).float())
