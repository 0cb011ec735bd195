"""Calibrates the contracts of `norm_linear`: other correct implementations pass, and faulty ones do not."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

import mindspeed_ref
from conformance.compare import Mismatch, assert_statistics
from conformance.contracts.norm_linear.cases import Case
from conformance.contracts.norm_linear.test_values import AWKWARD, LARGE
from conformance.strategies import Fill


@dataclass(frozen=True)
class Variant:
    """The formula, with one thing done differently. It stands for a package."""

    change: str

    def norm_linear(self, x, norm_weight, norm_bias, weight, bias, *, norm, eps, zero_centered_gamma, recompute):
        change = self.change
        gain = norm_weight + 1 if zero_centered_gamma and change != "gamma is never zero-centred" else norm_weight
        if change == "torch's norms" and norm == "layer":
            return F.linear(F.layer_norm(x, gain.shape, gain, norm_bias, eps), weight, bias)
        rows = x if change == "squares in the input's dtype" else x.float()
        mean = rows.mean(-1, keepdim=True) if norm == "layer" else 0
        variance = (rows - mean).square().mean(-1, keepdim=True)
        if change == "variance about zero":
            variance = rows.square().mean(-1, keepdim=True) - mean**2
        if change == "unbiased variance":
            variance = variance * x.shape[-1] / max(x.shape[-1] - 1, 1)
        if change == "no gradient through the variance":
            variance = variance.detach()
        rstd = 1 / (variance.sqrt() + eps) if change == "eps outside the root" else (variance + eps).rsqrt()
        unit = (rows - mean) * rstd * (1.002 if change == "a scale error of 0.2%" else 1)
        normed = (unit.to(x.dtype) if change == "Llama's roundings" else unit) * gain
        normed = normed if norm_bias is None else normed + norm_bias
        if change == "a truncating cast" and x.dtype == torch.bfloat16:
            normed = normed + ((normed.detach().view(torch.int32) & -65536).view(torch.float32) - normed.detach())
        if change == "one rounding in all":
            return F.linear(normed.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
        output = normed.to(x.dtype) @ weight.t()
        return output if bias is None else output + bias


def judge(variant):
    for case in AWKWARD:
        case.judge(case.run(variant))
    case = replace(LARGE, absent=("norm_bias",))
    results, reference = case.run(variant), case.run(mindspeed_ref)
    for name, exact in case.oracle().items():
        assert_statistics(name, results[name], exact, reference[name])


@pytest.mark.parametrize("change", ["torch's norms", "Llama's roundings", "one rounding in all"])
def test_a_correct_implementation_passes(change):
    judge(Variant(change))


HUGE_WEIGHTS = Case(width=7, dtype=torch.float32, absent=("norm_bias",), shift=2.0, specials_in="weight")


@pytest.mark.parametrize(
    ("changes", "seed"),
    [({"out": 1}, 326), ({"leading": (9,), "out": 2, "norm": "layer", "eps": 0.25}, 175)],
    ids=["through the raw rows", "in the mean's gradient"],
)
def test_autograd_may_overflow_on_its_way_to_a_finite_gradient(changes, seed):
    case = replace(HUGE_WEIGHTS, **changes, fill=Fill(seed=seed, scale=1e-3, specials=("largest",)))
    results = case.run(Variant("Llama's roundings"))
    assert (case.oracle()["x.grad"].float().isfinite() & ~results["x.grad"].isfinite()).any()
    case.judge(results)


@pytest.mark.parametrize(
    "change",
    [
        "gamma is never zero-centred",
        "squares in the input's dtype",
        "variance about zero",
        "unbiased variance",
        "no gradient through the variance",
        "eps outside the root",
        "a scale error of 0.2%",
        "a truncating cast",
    ],
)
def test_a_faulty_one_fails(change):
    with pytest.raises(Mismatch):
        judge(Variant(change))
