"""Mistakes that no single call on fresh, small tensors shows, each with the contract that must fail it."""

import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch

import mindspeed_ref
from conformance.compare import Mismatch
from conformance.contracts.experts import test_uses as experts
from conformance.contracts.master_weights import test_steps as adamw
from conformance.contracts.norm_linear import test_uses as norm
from conformance.run.settings import Settings
from conformance.run.subject import Subject
from conformance.strategies import LAYOUTS, lay_out


def caching(name):
    def wrap(operator):
        packed = {}

        def wrong(**arguments):
            if (weight := arguments[name]).is_inference():
                return operator(**arguments)
            _, stale = packed.setdefault((id(weight), weight._version), (weight, weight.detach().clone()))
            return operator(**{**arguments, name: stale + (weight - weight.detach())})

        return wrong

    return wrap


def sharing_its_output(operator):
    workspaces = {}

    def wrong(**arguments):
        output = operator(**arguments)
        output.data = workspaces.setdefault(output.shape, torch.empty_like(output)).copy_(output.detach())
        return output

    return wrong


def drawing(operator):
    return lambda **arguments: operator(**arguments) + 0 * torch.rand(())


def forgetting_probs_in_evaluation(operator):
    return lambda probs, **others: operator(probs=probs if torch.is_grad_enabled() else None, **others)


def misreading_a_broadcast_gradient(operator):
    def wrong(**arguments):
        output = operator(**arguments)
        if output.requires_grad:
            output.register_hook(lambda grad: grad / 2 if 0 in grad.stride() else grad)
        return output

    return wrong


class CountsInSixteenBits(mindspeed_ref.MasterAdamW):
    def step(self):
        for state in self.state.values():
            state["step"] %= 2**16
        super().step()


class LaunchesOnce(mindspeed_ref.MasterAdamW):
    def step(self):
        (group,) = self.param_groups
        params, group["params"] = group["params"], group["params"][:110]
        super().step()
        group["params"] = params


class StopsAtAMillion(mindspeed_ref.MasterAdamW):
    def _store(self, param, state):
        state["master"][2**20 :] = param[2**20 :]
        super()._store(param, state)


class Rebinds(mindspeed_ref.MasterAdamW):
    def _store(self, param, state):
        param.data = param.data.clone()
        super()._store(param, state)


def replaced_by(wrong):
    return lambda right: wrong


EXPERTS, NORM = (each.test_any_use_gives_what_a_plain_call_gives for each in (experts, norm))
MISTAKES = {
    "stale expert weights": ("grouped_mlp", caching("w2"), EXPERTS),
    "a shared output": ("grouped_mlp", sharing_its_output, EXPERTS),
    "random draws": ("grouped_mlp", drawing, EXPERTS),
    "another path in evaluation": ("grouped_mlp", forgetting_probs_in_evaluation, EXPERTS),
    "stale weights": ("norm_linear", caching("weight"), NORM),
    "a broadcast gradient": ("norm_linear", misreading_a_broadcast_gradient, NORM),
    "a short counter": (
        "MasterAdamW",
        replaced_by(CountsInSixteenBits),
        adamw.test_a_late_step_is_within_the_bound,
        2**16 + 1,
    ),
    "one launch": (
        "MasterAdamW",
        replaced_by(LaunchesOnce),
        adamw.test_every_edge_size_and_many_parameters.__wrapped__,
        adamw.SIZES[1],
    ),
    "one grid": ("MasterAdamW", replaced_by(StopsAtAMillion), adamw.test_a_long_parameter_steps_as_its_parts_do),
    "new storage": ("MasterAdamW", replaced_by(Rebinds), adamw.test_parameters_stay_views_of_their_buffer),
}


@cache
def passes_the_reference(check, *arguments):
    check(Subject(Settings(impl="mindspeed_ref", depth="quick")), *arguments)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_contract_fails_the_mistake_and_passes_the_reference(monkeypatch, mistake):
    name, spoil, check, *arguments = MISTAKES[mistake]
    monkeypatch.setattr("conformance.search.SHRINK_SECONDS", 0)
    # Some arguments cannot be hashed.
    (passes_the_reference.__wrapped__ if arguments else passes_the_reference)(check, *arguments)
    monkeypatch.setitem(sys.modules, "wrong", SimpleNamespace(**{name: spoil(getattr(mindspeed_ref, name))}))
    with pytest.raises(Mismatch):
        check(Subject(Settings(impl="wrong")), *arguments)


def test_one_layout_is_that_of_stacked_linear_weights():
    stack = torch.zeros(2, 3, 4)
    assert any(lay_out(stack, layout).mT.is_contiguous() for layout in LAYOUTS)
