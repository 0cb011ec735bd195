"""How the Triton kernels are launched on a card, and which cards get them. Triton and the card are stand-ins."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mindspeed_npu import backends
from mindspeed_npu.backends import ascend_operators

NPU, CUDA = (mock.Mock(type=kind, index=1) for kind in ("npu", "cuda"))


@pytest.fixture
def runtime(monkeypatch):
    triton = mock.MagicMock(__version__="9.9")
    triton.runtime.driver.active.utils.get_device_properties = {1: {"num_vectorcore": 40, "num_aicore": 20}}.get
    monkeypatch.setattr(ascend_operators, "chip_of", lambda device: device.chip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: device.capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {CUDA: SimpleNamespace(multi_processor_count=132)}.get)
    monkeypatch.setitem(sys.modules, "triton", triton)
    folder = Path(backends.__file__).with_name("triton_runtime")
    return SimpleNamespace(**runpy.run_path(str(folder / "launching.py")) | runpy.run_path(str(folder / "trial.py")))


@pytest.mark.parametrize(
    ("device", "tiles", "matmul", "programs"),
    [
        (NPU, 2, False, 2),
        (NPU, 512, False, 40),
        (NPU, 512, True, 20),
        (CUDA, 512, True, 512),
        (CUDA, 2**32, False, 2**31 - 1),
    ],
)
def test_a_launch_has_a_program_for_each_tile_as_far_as_the_card_allows(runtime, device, tiles, matmul, programs):
    kernel, tensor, module = mock.MagicMock(), mock.Mock(torch.Tensor, device=device), mock.MagicMock()
    with mock.patch.object(torch, "get_device_module", {device: module}.get):
        for count in (0, tiles):
            runtime.launch(kernel, count, 5, tensor, matmul=matmul, TILE=64, num_warps=8)
    module.device.assert_called_once_with(device)
    kernel.__getitem__.assert_called_once_with((programs,))
    kernel[0].assert_called_once_with(5, tensor, TILE=64, **({"num_warps": 8} if device is CUDA else {}))


def test_each_device_gets_its_own_settings(runtime):
    devices = CUDA, NPU, torch.device("cpu")
    assert [runtime.programs(device, 1000, per_core=2) for device in devices] == [264, 40, 3]
    assert [runtime.tuned(device, cuda=1, ascend=2) for device in devices] == [1, 2, 2]
    assert [runtime.tuned(device, cuda=1, ascend=2, interpreter=0) for device in devices] == [1, 2, 0]


@pytest.mark.parametrize(
    ("card", "is_tried"),
    [
        *(({"type": "npu", "chip": chip}, chip != "Ascend310P3") for chip in ("a2", "a3", "950", "Ascend310P3")),
        *(({"type": "cuda", "capability": (major, minor)}, major == 8) for major, minor in ((7, 9), (8, 0))),
    ],
)
def test_a_card_that_is_new_enough_is_tried_once_and_any_other_gets_a_reason(runtime, card, is_tried):
    device, trial = mock.Mock(**card), mock.Mock(return_value=None)
    objection = runtime.tried("norm", trial)
    assert [objection(device) is None for _ in range(3)] == 3 * [is_tried]
    assert trial.mock_calls == [mock.call(device)] * is_tried


def test_a_trial_is_shielded_from_the_callers_modes(runtime):
    def trial(_device):
        product = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
        return None if product.is_cpu and product.dtype == torch.float32 and not product.requires_grad else "all"

    with torch.autocast("cpu"), torch.device("meta"):
        assert runtime.tried("norm", trial)(torch.device("cpu")) is None


@pytest.mark.parametrize(("outcome", "cause"), [(ValueError(), "cannot run"), (["the split"], "get the split wrong")])
def test_a_failed_trial_says_how_to_go_on_every_time(runtime, outcome, cause):
    objection = runtime.tried("master", mock.Mock(side_effect=outcome * 2 if isinstance(outcome, list) else outcome))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"9\.9.*{cause}.*MINDSPEED_TRITON=0"):
            objection(torch.device("cpu"))
