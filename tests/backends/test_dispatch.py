import sys
import types

import pytest
import torch

from mindspeed_npu.backends import Kernel, KernelUse, dispatch, kernel_usage, portable_only, unless


@pytest.fixture
def kernel(monkeypatch):
    def which(label, tensor):
        return "portable"

    @unless(lambda label, tensor: "it is empty" if not tensor.numel() else None)
    def on_cpu(label, tensor):
        if label == "broken":
            raise RuntimeError("the kernel failed")
        return "cpu"

    which.__module__ = "made_up.family.portable"
    monkeypatch.setitem(sys.modules, "made_up.family.cpu", types.SimpleNamespace(which=on_cpu))
    monkeypatch.setattr(dispatch, "find_spec", sys.modules.get)
    monkeypatch.setattr(dispatch, "import_module", sys.modules.get)
    dispatch._backend.cache_clear()
    dispatch._device_kernel.cache_clear()
    return Kernel(which)


def test_the_device_and_the_limits_pick_the_backend_and_the_choice_is_recorded(kernel):
    before = kernel_usage()
    assert kernel("", torch.ones(1)) == "cpu"
    assert kernel("", torch.ones(0)) == "portable"
    assert kernel("", torch.ones(1, device="meta")) == "portable"
    with portable_only():
        assert kernel("", torch.ones(1)) == "portable"
    assert kernel_usage() - before == {
        KernelUse("family.which", "cpu"): 1,
        KernelUse("family.which", "portable", "it is empty"): 1,
        KernelUse("family.which", "portable"): 2,
    }


def test_a_kernel_that_raises_is_not_replaced_by_another(kernel):
    with pytest.raises(RuntimeError, match="the kernel failed"):
        kernel("broken", torch.ones(1))
