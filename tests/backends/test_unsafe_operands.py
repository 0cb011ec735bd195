"""Operands on which a compiled kernel would touch memory that is not theirs."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from mindspeed_npu import MasterAdamW, norm_linear, split_master
from mindspeed_npu.master_weights.split import SplitMaster, zero_residual
from mindspeed_npu.master_weights.updates import split_member


class Wrapper(torch.Tensor):
    """Like a DTensor, it claims a storage and keeps its values elsewhere."""

    @staticmethod
    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, operator(*args, **kwargs))


def emptied(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


CALLS = {
    "split": lambda offset: split_master(Wrapper(torch.ones(64 + offset)[offset:])),
    "norm": lambda offset: norm_linear(Wrapper(torch.ones(4 + offset, 8)[offset:]), torch.ones(8), None, torch.eye(8)),
}


@pytest.mark.parametrize("offset", [0, 5])
@pytest.mark.parametrize("call", CALLS)
def test_a_tensor_without_memory_is_refused(call, offset):
    with pytest.raises(ValueError, match="must hold its own data"):
        CALLS[call](offset)


def resize(param, count):
    param.data = param.new_ones(count)
    param.grad = torch.ones_like(param)


CHANGES = {
    "grown": (lambda param, state: resize(param, 70), "exp_avg has shape"),
    "shrunk": (lambda param, state: resize(param, 60), "exp_avg has shape"),
    "a short moment": (lambda param, state: state.update(exp_avg_sq=torch.zeros(3)), "exp_avg_sq has shape"),
    "an emptied weight": (lambda param, state: emptied(param), "a parameter must hold its own data"),
    "an emptied gradient": (lambda param, state: emptied(param.grad), "grad must hold its own data"),
}


@pytest.mark.parametrize("compress_state", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_step_that_does_not_fit_its_state_changes_nothing(name, compress_state):
    first, second = params = [torch.nn.Parameter(torch.ones(64, dtype=torch.bfloat16)) for _ in range(2)]
    optimizer, (change, message) = MasterAdamW(params, compress_state=compress_state), CHANGES[name]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    before = optimizer.master(first)
    change(second, optimizer.state[second])
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert torch.equal(optimizer.master(first), before)


def test_megatrons_update_refuses_moments_of_another_size():
    weight = torch.ones(64, dtype=torch.bfloat16)
    state = {"step": 0, "exp_avg": torch.zeros(64), "exp_avg_sq": torch.zeros(63)}
    with pytest.raises(ValueError, match="exp_avg_sq is 63 of"):
        split_member(SplitMaster.over(weight, zero_residual(weight)), weight.float(), state)
