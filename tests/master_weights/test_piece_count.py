"""Each piece costs launches, so a tensor that is a small part of its optimizer is not cut."""

import pytest
import torch

from conformance.contracts.master_weights.bench import COMPRESS, REUSE, Bench, Param, Setup
from mindspeed_npu import MasterAdamW
from mindspeed_npu.backends import kernel_usage

# Alone, each would be two pieces.
SIZE, TENSORS = 2**17, 8


def calls(kernel, work):
    before = kernel_usage()
    work()
    return sum(count for use, count in (kernel_usage() - before).items() if use.kernel == kernel)


@pytest.mark.parametrize("compress_state", [False, True])
def test_master_adamw_takes_one_call_a_tensor_also_after_loading(compress_state):
    params = [torch.ones(SIZE, dtype=torch.bfloat16, requires_grad=True) for _ in range(TENSORS)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = MasterAdamW(params, compress_state=compress_state)
    assert calls("masters.adamw", optimizer.step) == TENSORS
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls("masters.adamw", optimizer.step) == TENSORS


def step_and_reload(subject, distributed):
    chunks = ((Param(SIZE),) * TENSORS,)
    for options, kernel in (({"fused_adamw": True, **COMPRESS}, "masters.adamw"), (REUSE, "masters.merge")):
        bench = Bench(subject, Setup(chunks, options, distributed))
        bench.backward(0)
        assert calls(kernel, bench.optimizer.step) == TENSORS
        (member,) = bench.members
        if distributed:
            for param in bench.params:
                member._set_main_param_and_optimizer_states(param, member._get_main_param_and_optimizer_states(param))
        else:
            member.load_state_dict(member.state_dict())
        assert calls(kernel, bench.optimizer.step) == TENSORS


@pytest.mark.ranks(1)
@pytest.mark.parametrize("distributed", [False, True])
def test_megatron_takes_one_call_a_tensor_also_after_loading(ranks, distributed):
    ranks.run(step_and_reload, distributed)
