"""Pins the reference to code that nobody here wrote."""

from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.func import functional_call

import mindspeed_npu
import mindspeed_ref
from conformance.compare import assert_identical, assert_within
from conformance.contracts.norm_linear.cases import Case, with_each_norm
from conformance.contracts.norm_linear.parallel import Sharded
from conformance.differentiate import differentiate

CASES = with_each_norm(
    *(Case((3, 2), 5, 4, torch.float64, eps=0.25, zero_centered_gamma=centered) for centered in (False, True))
)


def torch_modules(case):
    def operator(x, norm_weight, norm_bias, weight, bias):
        gain = norm_weight + 1 if case.zero_centered_gamma else norm_weight
        if case.norm == "rms":
            normed = functional_call(nn.RMSNorm(case.width, case.eps), {"weight": gain}, x)
        else:
            normed = functional_call(nn.LayerNorm(case.width, case.eps), {"weight": gain, "bias": norm_bias}, x)
        return functional_call(nn.Linear(case.width, case.out), {"weight": weight, "bias": bias}, normed)

    return operator


@pytest.mark.parametrize("case", CASES)
def test_it_is_torchs_norm_and_linear(case):
    expected = differentiate(torch_modules(case), case.inputs(), case.upstream())
    torch.testing.assert_close(case.run(mindspeed_ref), expected)


@pytest.mark.parametrize("package", [mindspeed_ref, mindspeed_npu])
@pytest.mark.parametrize("case", CASES)
def test_gradcheck(package, case):
    inputs = [tensor if tensor is None else tensor.requires_grad_() for tensor in case.inputs().values()]
    assert torch.autograd.gradcheck(case.operator(package, recompute=case.zero_centered_gamma), inputs)


@pytest.mark.parametrize("case", CASES)
def test_the_bounds_carry_the_references_values(case):
    bounds = replace(case, dtype=torch.float32).bounds()
    for name, exact in replace(case, dtype=torch.float32).oracle().items():
        torch.testing.assert_close(bounds[name].value, exact)


def run_reference(subject, case):
    operator = case.share.operator(mindspeed_ref, group=dist.group.WORLD, sequence_parallel=case.sequence_parallel)
    return differentiate(operator, *case.part(dist.group.WORLD))


@pytest.mark.ranks(2)
def test_its_collectives_give_the_unsharded_result(ranks):
    for share, split in product(CASES[2:], (False, True)):
        case = Sharded(share, split)
        torch.testing.assert_close(case.join(ranks.run(run_reference, case)), case.whole(ranks.size).oracle())


@pytest.mark.parametrize("recompute", [False, True])
def test_under_autocast_the_norm_stays_wide_and_the_linear_narrows(recompute):
    case = Case((3, 2), dtype=torch.float32, norm="layer", recompute=recompute)
    narrow = replace(case, dtype=torch.bfloat16)
    inputs = {name: tensor.float() for name, tensor in narrow.inputs().items()}
    results = {
        package: differentiate(torch.autocast("cpu", torch.bfloat16)(case.operator(package)), inputs, narrow.upstream())
        for package in (mindspeed_ref, mindspeed_npu)
    }
    bounds = narrow.bounds()
    for name, exact in narrow.oracle().items():
        assert_within(name, results[mindspeed_npu][name], exact, bounds[name], results[mindspeed_ref][name].dtype)


def test_no_features_leave_the_bias():
    case = Case(width=0, norm="layer")
    for package in (mindspeed_ref, mindspeed_npu):
        assert_identical("output", case.run(package)["output"], case.inputs()["bias"].expand(3, -1))
