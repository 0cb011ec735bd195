"""How the Triton kernels are launched on a card, and which cards get them. Triton and the card are stand-ins."""

import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mindspeed_npu.backends import ascend_operators, dispatch, masters
from mindspeed_npu.backends.masters import portable, trial

NPU, CUDA = (mock.Mock(type=kind, index=1) for kind in ("npu", "cuda"))


@pytest.fixture
def launcher(monkeypatch):
    triton = mock.MagicMock(cdiv=lambda count, unit: -(-count // unit), __version__="9.9")
    triton.runtime.driver.active.utils.get_device_properties = {1: {"num_vectorcore": 40}}.get
    monkeypatch.setattr(masters, "triton_kernels", mock.Mock(), raising=False)
    monkeypatch.setattr(dispatch, "_objections", {})
    monkeypatch.setattr(trial, "first_disagreement", mock.Mock(return_value=None))
    monkeypatch.setattr(ascend_operators, "chip_of", lambda device: device.chip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: device.capability)
    with mock.patch.dict(sys.modules, triton=triton):
        sys.modules.pop("mindspeed_npu.backends.masters.triton", None)
        return SimpleNamespace(**runpy.run_module("mindspeed_npu.backends.masters.triton"))


@pytest.mark.parametrize(
    ("device", "count", "programs"), [(NPU, 2049, 2), (NPU, 2**20, 40), (CUDA, 2**20, 512), (CUDA, 2**43, 2**31 - 1)]
)
def test_a_launch_has_a_program_for_each_tile_as_far_as_the_card_allows(launcher, device, count, programs):
    kernel, weight = mock.MagicMock(), mock.MagicMock(device=device, is_cpu=False, **{"__len__.return_value": count})
    module = mock.MagicMock()
    with mock.patch.object(torch, "get_device_module", {device: module}.get), mock.patch.object(portable, "bit_values"):
        launcher._launch(kernel, weight=weight, low=None, carries=None)
        portable.bit_values.assert_called_once_with(device)
    module.device.assert_called_once_with(device)
    kernel.__getitem__.assert_called_once_with((programs,))
    assert kernel[0].call_args.kwargs == {"TILE": 2048, "num_warps": 8}


@pytest.mark.parametrize(
    ("card", "is_tried"),
    [
        *(({"type": "npu", "chip": chip}, chip != "Ascend310P3") for chip in ("a2", "a3", "950", "Ascend310P3")),
        *(({"type": "cuda", "capability": (major, minor)}, major == 8) for major, minor in ((7, 9), (8, 0))),
    ],
)
def test_a_card_that_is_new_enough_is_tried_once_and_any_other_gets_a_reason(launcher, card, is_tried):
    tensor = SimpleNamespace(device=mock.Mock(**card))
    kernels = launcher.split, launcher.merge, launcher.adamw
    assert [dispatch._objections[kernel](tensor) is None for kernel in kernels] == 3 * [is_tried]
    assert trial.first_disagreement.mock_calls == [mock.call(*kernels, tensor.device, 2048)] * is_tried


@pytest.mark.parametrize(("outcome", "cause"), [(ValueError(), "cannot run"), (["the split"], "get the split wrong")])
def test_a_failed_trial_says_how_to_go_on(launcher, outcome, cause):
    trial.first_disagreement.side_effect = outcome
    with pytest.raises(RuntimeError, match=rf"9\.9.*{cause}.*MINDSPEED_TRITON=0"):
        launcher._device_objection(torch.device("cpu"))
