"""On Ascend: which operators are launched."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from conformance import emulator
from conformance.contract import contract
from conformance.strategies import Fill
from mindspeed_npu.backends import KernelUse, kernel_usage
from mindspeed_npu.backends.triton_switch import uses_triton

NAMES = ("master-weights", "split_master", "merge_master", "MasterAdamW")


class ScalarCoreOperators(TorchDispatchMode):
    """Lists the calls that A2 and A3 would run on their scalar cores."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_bitwise = any(word in func.__name__ for word in ("bitwise", "__and", "__or", "__xor", "__iand", "__ior"))
        on_bytes = any(torch.is_tensor(leaf) and leaf.element_size() == 1 for leaf in tree_leaves(args))
        if "shift" in func.__name__ or (is_bitwise and on_bytes):
            self.calls.append(func.__name__)
        return func(*args, **(kwargs or {}))


def check(subject):
    master = subject.place(Fill().make([5000], torch.float32))
    param = master.bfloat16().requires_grad_()
    param.grad = torch.ones_like(param)
    optimizer = subject.impl.MasterAdamW([param])

    def work():
        subject.impl.merge_master(*subject.impl.split_master(master))
        optimizer.step()

    usage = kernel_usage()
    with ScalarCoreOperators() as slow:
        work()
    assert not slow.calls
    backend = "triton" if not subject.emulated and uses_triton("npu") else "ascend"
    assert (kernel_usage() - usage)[KernelUse("masters.adamw", backend)] == 1
    if subject.emulated:
        with emulator.measure() as measured:
            work()
        assert measured.operators["npu_apply_adam_w"] == 1
        assert not [name for name in measured.operators if "shift" in name]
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
