"""Holds AdamW's steps to the arithmetic rule."""

import torch

import mindspeed_ref
from conformance.bounds import Bounded
from conformance.bounds.adamw import adamw
from conformance.compare import assert_identical, assert_within


class Judge:
    """Follows one parameter in fp64. Each step starts from the candidate's master; the moments' bounds carry on."""

    def __init__(self, shape, settings):
        self.param = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
        self.oracle = mindspeed_ref.MasterAdamW([self.param], **settings)
        self.moments, self.steps = (Bounded.exact(self.param), Bounded.exact(self.param)), 0

    def judge(self, name, before, grad, after):
        if grad is None:
            assert_identical(f"{name}, which had no gradient", after, before, any_nan=True)
            return
        self.param.data, self.param.grad, self.steps = before.double(), grad.double(), self.steps + 1
        self.oracle.reload_weights()
        self.oracle.step()
        settings = self.oracle.param_groups[0]
        bound, self.moments = adamw(Bounded.exact(before), self.moments, Bounded.exact(grad), self.steps, settings)
        assert_within(name, after, self.param.detach(), bound, torch.float32, inf_as_nan=True)
