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
    dispatch._device_kernels.cache_clear()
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


@pytest.mark.parametrize(
    ("device", "vendor_first", "order"),
    [
        ("npu", False, ["triton", "ascend"]),
        ("npu", True, ["ascend", "triton"]),
        ("cuda", True, ["cuda", "triton"]),
        ("cpu", True, ["triton", "cpu"]),
    ],
)
def test_a_call_that_one_backend_declines_goes_to_the_next(kernel, monkeypatch, device, vendor_first, order):
    def which(tensor, declining):
        return "portable"

    which.__module__ = "made_up.chain.portable"
    for name in order:
        own = unless(lambda _, declining, name=name: f"not {name}" if name in declining else None)(lambda *_, n=name: n)
        monkeypatch.setitem(sys.modules, f"made_up.chain.{name}", types.SimpleNamespace(which=own))
    monkeypatch.setattr(dispatch, "uses_triton", lambda _: True)
    tensor, before = types.SimpleNamespace(device=types.SimpleNamespace(type=device)), kernel_usage()
    assert [Kernel(which, vendor_first=vendor_first)(tensor, order[:n]) for n in range(3)] == [*order, "portable"]
    reasons = {use.backend: use.reason for use in kernel_usage() - before}
    assert reasons == {order[0]: None, order[1]: f"not {order[0]}", "portable": f"not {order[0]}"}
