"""What `grouped_mlp` promises besides its arithmetic."""

from dataclasses import replace

import pytest
import torch

import mindspeed_ref
from conformance.compare import assert_identical, assert_same_error, assert_saving
from conformance.contract import contract
from conformance.contracts.experts.cases import ACTIVATIONS, Call, Routing, calls
from conformance.differentiate import differentiate
from conformance.meters import NewStorages

SKEWED = Routing.of(5, 0, 67, 1)


def leaves(subject, case):
    return {name: subject.place(tensor).requires_grad_() for name, tensor in case.inputs().items()}


@contract(
    "experts",
    "grouped_mlp",
    portable=True,
    examples=6,
    cases=calls(),
    always=[*(Call(SKEWED, 33, 130, activation=name) for name in ACTIVATIONS), Call(Routing.of(0, 0))],
)
def test_neither_recompute_nor_a_second_run_changes_a_bit(subject, case):
    first = replace(case, recompute=False).run(subject)
    for what, recompute in (("a second run", False), ("recompute", True)):
        again = replace(case, recompute=recompute).run(subject)
        for name, expected in first.items():
            assert_identical(f"{name} of {what}", again[name], expected)


@contract("experts", "grouped_mlp", portable=True)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("counts", [(4, 0), (0, 0, 3, 0), (0, 0), (0,)], ids=str)
def test_idle_experts_get_zero_gradients(subject, counts, recompute):
    """Even when their weights, which nothing may read, are NaN."""
    case, idle = Call(Routing.of(*counts), recompute=recompute), torch.tensor(counts) == 0
    inputs, upstream = case.inputs(), case.upstream()
    inputs["w1"][idle] = inputs["w2"][idle] = torch.nan
    results = case.run(subject, inputs, upstream)
    case.judge(results, inputs, upstream)
    for name in ("w1.grad", "w2.grad"):
        assert_identical(name, results[name][idle].abs(), torch.zeros_like(results[name][idle]))


@contract("experts", "grouped_mlp")
@pytest.mark.parametrize(("hidden", "inner"), [(0, 4), (4, 0)])
def test_a_width_of_zero(subject, hidden, inner):
    case = Call(Routing.of(2, 1), hidden, inner, recompute=True)
    case.judge(case.run(subject), case.inputs(), case.upstream())


@contract("experts", "grouped_mlp")
def test_the_defaults(subject):
    case = Call(SKEWED, probs_dtype=None)
    with torch.no_grad():
        tensors = [subject.place(case.inputs()[name]).requires_grad_() for name in ("tokens", "w1", "w2")]
        output = subject.impl.grouped_mlp(*tensors, case.counts())
    assert not output.requires_grad
    assert_identical("the output of SwiGLU without probabilities", output, case.run(subject)["output"])


@contract("experts", "grouped_mlp", ours=True, devices=["cpu"])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("narrow", [None, "tokens", "w1", "w2"])
def test_under_autocast_the_matmuls_narrow_as_the_formulas_do(subject, narrow, recompute):
    """The dtypes may be mixed: an earlier linear map hands over 16-bit tokens, and the weights are fp32."""
    case = Call(SKEWED, recompute=recompute)
    mixed = {name: tensor if name == narrow else tensor.float() for name, tensor in case.inputs().items()}
    ours, formula = (
        differentiate(torch.autocast("cpu", case.dtype)(case.bind(package)), mixed, case.upstream())
        for package in (subject.impl, mindspeed_ref)
    )
    for name, expected in case.run(subject).items():
        assert_identical(name, ours[name], expected.to(formula[name].dtype))


@contract("experts", "grouped_mlp", ours=True, devices=["cpu"])
@pytest.mark.parametrize(("name", "spoil"), [("w1", torch.Tensor.double), ("w2", torch.Tensor.int), ("tokens", list)])
def test_what_autocast_leaves_alone_is_still_refused(subject, name, spoil):
    case = Call(SKEWED)
    inputs = {**case.inputs(), name: spoil(case.inputs()[name])}
    with torch.autocast("cpu", case.dtype):
        assert_same_error(subject, name, lambda package: case.bind(package)(**inputs))


@contract("experts", "grouped_mlp", ours=True, devices=["cpu"], depth="default")
def test_a_caller_may_be_compiled(subject):
    case = Call(SKEWED, recompute=True)
    # An earlier contract's `enable()` may have turned compilation off.
    with torch.compiler.set_stance("default"):
        results = differentiate(torch.compile(case.bind(subject.impl), backend="eager"), case.inputs(), case.upstream())
    for name, expected in case.run(subject).items():
        assert_identical(name, results[name], expected)


@contract("experts", "grouped_mlp", ours=True, devices=["cpu"])
def test_probabilities_whose_sign_is_pending(subject):
    """torch negates some views lazily, so their memory holds the opposite values."""
    case = Call(SKEWED)
    inputs = case.inputs()
    lazy = {**inputs, "probs": torch._neg_view(-inputs["probs"])}
    assert_identical("output", case.bind(subject.impl)(**lazy), case.bind(subject.impl)(**inputs))


@contract("experts", "grouped_mlp")
def test_fusion_and_recompute_free_memory(subject):
    case = Call(Routing.of(200, 0, 56), 32, 128)

    def kept(package, call):
        inputs = leaves(subject, call)
        with NewStorages(subject.device) as storages:
            output = call.bind(package)(**inputs)
        return storages.live_bytes() - output.nbytes

    case.run(subject)  # Whatever is made once for all calls is made here.
    formula, plain = kept(mindspeed_ref, case), kept(subject.impl, case)
    # A checkpoint also keeps the random generators' state, whose size does not depend on the tokens.
    with_tokens, without = (replace(case, recompute=True, routing=routing) for routing in (case.routing, Routing(3, 0)))
    recomputed = kept(subject.impl, with_tokens) - kept(subject.impl, without)
    assert_saving(subject, "experts", "expert activations", baseline=formula, measured=plain)
    if plain:
        rest = plain - case.rows * case.inner * case.dtype.itemsize
        what = "grouped activations, by recompute"
        assert_saving(subject, "experts", what, baseline=plain, measured=recomputed, at_most=rest / plain)


def _counts(*counts, dtype=torch.int64):
    return lambda good: torch.tensor(counts, dtype=dtype)


BAD_ARGUMENTS = {
    "tokens": {"3-D": lambda good: good[None], "integer": lambda good: good.int(), "a list": lambda good: [1.0]},
    "w1": {
        "2-D": lambda good: good[0],
        "another hidden width": lambda good: good[:, 1:],
        "odd for a gate": lambda good: good[:, :, 1:],
        "another dtype": lambda good: good.float(),
        "another device": lambda good: torch.empty(good.shape, dtype=good.dtype, device="meta"),
        "no experts": lambda good: good[:0],
        "missing": lambda good: None,
    },
    "w2": {
        "fewer experts": lambda good: good[1:],
        "another inner width": lambda good: good[:, 1:],
        "another hidden width": lambda good: good[:, :, 1:],
        "another dtype": lambda good: good.half(),
    },
    "tokens_per_expert": {
        "too few rows": _counts(2, 0, 2),
        "too many rows": _counts(2, 1, 3),
        "negative": _counts(6, -1, 0),
        "wrapping around": _counts(2**63 - 1, 2**63 - 1, 7),
        "too few experts": _counts(2, 3),
        "int32": _counts(2, 0, 3, dtype=torch.int32),
        "float": _counts(2, 0, 3, dtype=torch.float32),
        "2-D": lambda good: good[None],
        "a list": lambda good: good.tolist(),
    },
    "probs": {
        "one for all rows": lambda good: good[:1],
        "a column": lambda good: good[:, None],
        "integer": lambda good: good.int(),
        "a number": lambda good: 0.5,
    },
    "activation": {"unknown": lambda good: "relu", "a function": lambda good: torch.relu},
}


@contract("experts", "grouped_mlp")
@pytest.mark.parametrize(
    ("name", "fault"), [(name, fault) for name, faults in BAD_ARGUMENTS.items() for fault in faults]
)
def test_a_bad_argument_is_named(subject, name, fault):
    case = Call(Routing.of(2, 0, 3))
    arguments = {key: subject.place(tensor) for key, tensor in case.inputs().items()}
    arguments.update(tokens_per_expert=case.counts(), activation="swiglu")
    arguments[name] = BAD_ARGUMENTS[name][fault](arguments[name])
    assert_same_error(subject, name, lambda package: package.grouped_mlp(**arguments))
