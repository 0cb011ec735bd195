"""Each piece costs launches, so a tensor that is a small part of its optimizer is not cut."""

import pytest
import torch

from conformance import emulator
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


@pytest.mark.emulator
def test_a_norms_moments_do_not_stall_the_host(subject):
    def trained(compress_state):
        params = [torch.ones(size, dtype=torch.bfloat16, device=subject.device) for size in (SIZE, 64)]
        optimizer = MasterAdamW(params, compress_state=compress_state)
        # The first three steps take statistics.
        for seed in range(4):
            for param in params:
                grad = torch.randn(len(param), generator=torch.Generator().manual_seed(seed))
                param.grad = grad.to(subject.device, torch.bfloat16)
            with emulator.measure() as measured:
                optimizer.step()
        return measured, [optimizer.master(param).cpu() for param in params]

    (measured, masters), (_, expected) = trained(True), trained(False)
    assert (measured.operators["npu_hans_encode"], measured.host_syncs) == (4, 0)
    assert all(map(torch.equal, masters, expected))
