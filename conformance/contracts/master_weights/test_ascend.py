"""On Ascend: which operators are launched."""

import torch

from conformance import emulator
from conformance.contract import contract
from conformance.strategies import Fill
from mindspeed_npu.backends import KernelUse, kernel_usage
from mindspeed_npu.backends.triton_switch import uses_triton

NAMES = ("master-weights", "split_master", "merge_master", "MasterAdamW")


def check(subject):
    master = subject.place(Fill().make([5000], torch.float32))
    param = master.bfloat16().requires_grad_()
    param.grad = torch.ones_like(param)
    optimizer = subject.impl.MasterAdamW([param])

    def work():
        subject.impl.merge_master(*subject.impl.split_master(master))
        optimizer.step()

    usage = kernel_usage()
    work()
    backend = "triton" if not subject.emulated and uses_triton("npu") else "ascend"
    assert (kernel_usage() - usage)[KernelUse("masters.adamw", backend)] == 1
    if subject.emulated:
        with emulator.measure() as measured:
            work()
        assert measured.operators["npu_apply_adam_w"] == 1
        assert not measured.ai_cpu
        assert (measured.cpu_fallbacks, measured.host_syncs) == (0, 0)


@contract(*NAMES, ours=True, ranks=1, chip="a2")
def test_the_vendors_adamw_runs_and_nothing_slow_on_a2(ranks):
    ranks.run(check)


@contract(*NAMES, ours=True, ranks=1, chip="a3")
def test_the_vendors_adamw_runs_and_nothing_slow_on_a3(ranks):
    ranks.run(check)


@contract(*NAMES, ours=True, ranks=1, chip="950")
def test_the_vendors_adamw_runs_and_nothing_slow_on_950(ranks):
    ranks.run(check)
