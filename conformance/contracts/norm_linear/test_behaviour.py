"""What `norm_linear` promises besides its values: the same bits again, less memory, and clear refusals."""

from dataclasses import replace

import pytest
import torch

import mindspeed_ref
from conformance.compare import assert_identical, assert_same_error, assert_saving, assert_within
from conformance.contract import contract
from conformance.contracts.norm_linear.cases import FEATURE, Case, cases, with_each_norm
from conformance.differentiate import differentiate, poisoned_memory
from conformance.meters import NewStorages

BLOCKS = with_each_norm(Case(leading=(67, 3), width=131, out=33, zero_centered_gamma=True, eps=0.25))
EACH_PATH = [Case(zero_centered_gamma=True, eps=0.25), Case(norm="layer", recompute=True)]


def leaves(subject, case):
    return {
        name: None if tensor is None else subject.place(tensor).requires_grad_(name not in case.frozen)
        for name, tensor in case.inputs().items()
    }


def assert_all_identical(what, results, expected):
    for name, tensor in expected.items():
        assert_identical(f"{name} {what}", results[name], tensor, any_nan=True)


@contract(FEATURE, "norm_linear", portable=True, cases=cases(), always=BLOCKS, examples=9)
def test_recompute_and_a_second_run_change_no_bit(subject, case):
    kept = case.run(subject.impl, subject.device, recompute=False)
    assert_all_identical("with recompute", case.run(subject.impl, subject.device, recompute=True), kept)
    with poisoned_memory():
        again = case.run(subject.impl, subject.device, recompute=False)
    assert_all_identical("in a second run", again, kept)


@contract(FEATURE, "norm_linear", ours=True, devices=["cpu"], depth="default")
def test_a_caller_may_be_compiled(subject):
    case = Case(norm="layer")
    # An earlier contract's `enable()` may have turned compilation off.
    with torch.compiler.set_stance("default"):
        compiled = torch.compile(case.operator(subject.impl), backend="eager")
        results = differentiate(compiled, case.inputs(), case.upstream())
    assert_all_identical("when compiled", results, case.run(subject.impl))


@contract(FEATURE, "norm_linear", ours=True, devices=["cpu"])
def test_inputs_whose_sign_is_pending(subject):
    """torch negates some views lazily, so their memory holds the opposite values."""
    case = Case(norm="layer", dtype=torch.float32)
    pending = {name: torch._neg_view(-tensor) for name, tensor in case.inputs().items()}
    assert_identical("output", case.operator(subject.impl)(**pending), case.run(subject.impl)["output"])


@contract(FEATURE, "norm_linear", ours=True)
@pytest.mark.parametrize("case", EACH_PATH, ids=["rms", "layer"])
@pytest.mark.parametrize("narrow", ["x", "norm_weight", "weight"])
def test_under_autocast_the_dtypes_may_be_mixed(subject, case, narrow):
    """An earlier linear map hands over a 16-bit x, and the parameters are fp32."""
    case = replace(case, absent=("norm_bias",) if case.norm == "rms" else ())
    mixed = {name: t if t is None or name == narrow else t.float() for name, t in case.inputs().items()}
    ours, formula = (
        differentiate(torch.autocast(device.type, case.dtype)(case.operator(package)), mixed, case.upstream(), device)
        for package, device in ((subject.impl, subject.device), (mindspeed_ref, torch.device("cpu")))
    )
    bounds = case.bounds()
    for name, exact in case.oracle().items():
        assert_within(name, ours[name], exact, bounds[name], formula[name].dtype)


@contract(FEATURE, "norm_linear", ours=True, devices=["cpu"])
def test_what_autocast_leaves_alone_is_still_refused(subject):
    inputs = {**Case().inputs(), "weight": Case().inputs()["weight"].double()}
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_error(subject, "weight", lambda package: package.norm_linear(**inputs))


def kept_bytes(subject, package, case):
    """What stays alive between forward and backward, besides the inputs and the output."""
    inputs = leaves(subject, case)
    with NewStorages(subject.device) as storages:
        output = case.operator(package)(**inputs)
    return storages.live_bytes() - output.untyped_storage().nbytes()


@contract(FEATURE, "norm_linear")
@pytest.mark.parametrize("case", with_each_norm(Case(leading=(32, 2), width=256)), ids=["rms", "layer"])
def test_less_is_kept_for_backward(subject, case):
    fused = kept_bytes(subject, subject.impl, case)
    unfused = kept_bytes(subject, mindspeed_ref, case)
    assert_saving(subject, FEATURE, "norm activations", baseline=unfused, measured=fused)
    if fused:
        recomputed = kept_bytes(subject, subject.impl, replace(case, recompute=True))
        assert_saving(
            subject, FEATURE, "fused norm activations, by recompute", baseline=fused, measured=recomputed, at_most=0
        )


@contract(FEATURE, "norm_linear", ours=True)
def test_a_frozen_weight_keeps_no_normed_rows(subject):
    case = Case(leading=(32, 2), width=256, frozen=("weight",))
    assert 0 < kept_bytes(subject, subject.impl, case) < case.inputs()["x"].nbytes


REFUSALS = {
    "x-scalar": ("x", lambda x: x[0, 0]),
    "x-integers": ("x", lambda x: x.int()),
    "x-list": ("x", lambda x: [1.0]),
    "norm_weight-short": ("norm_weight", lambda weight: weight[1:]),
    "norm_weight-broadcast": ("norm_weight", lambda weight: weight[:1]),
    "norm_weight-matrix": ("norm_weight", lambda weight: weight[None]),
    "norm_weight-dtype": ("norm_weight", lambda weight: weight.half()),
    "norm_weight-none": ("norm_weight", lambda weight: None),
    "norm_bias-short": ("norm_bias", lambda bias: bias[:1]),
    "norm_bias-dtype": ("norm_bias", lambda bias: bias.half()),
    "weight-transposed": ("weight", lambda weight: weight.t()),
    "weight-vector": ("weight", lambda weight: weight[0]),
    "weight-dtype": ("weight", lambda weight: weight.float()),
    "weight-device": ("weight", lambda weight: torch.empty(weight.shape, dtype=weight.dtype, device="meta")),
    "bias-short": ("bias", lambda bias: bias[:1]),
    "bias-dtype": ("bias", lambda bias: bias.float()),
    "norm-unknown": ("norm", lambda _: "RMSNorm"),
    "eps-negative": ("eps", lambda _: -1e-5),
    "eps-nan": ("eps", lambda _: float("nan")),
    "eps-text": ("eps", lambda _: "1e-5"),
    "group-number": ("group", lambda _: 2),
}


@contract(FEATURE, "norm_linear")
@pytest.mark.parametrize(("argument", "spoil"), REFUSALS.values(), ids=REFUSALS)
def test_a_bad_argument_is_refused_by_name(subject, argument, spoil):
    arguments = {name: subject.place(tensor) for name, tensor in Case().inputs().items()}
    arguments[argument] = spoil(arguments.get(argument))
    assert_same_error(subject, argument, lambda package: package.norm_linear(**arguments))
