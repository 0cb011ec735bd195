"""CUDA's backend, on the CPU's `grouped_mm`, which takes the same layouts and makes the same checks."""

import pytest
import torch

from mindspeed_npu.backends.experts import Groups, cuda

pytestmark = pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="needs torch 2.10")


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(cuda, "_device_objection", cuda._device_objection.__wrapped__)


def objection(depth=8, experts=2, dtype=torch.bfloat16, offset=0):
    x = torch.zeros(depth + offset, dtype=dtype)[offset:][None]
    return cuda._objection(x, torch.zeros(experts, depth, 8, dtype=dtype), Groups(torch.zeros(experts).long()))


def test_it_passes_its_trial_and_takes_only_what_is_one_kernel(monkeypatch):
    assert objection() is None
    assert "16 bytes" in objection(depth=12)
    assert "16 bytes" in objection(offset=1)
    assert "bf16" in objection(dtype=torch.float16)
    assert "1024" in objection(experts=1024)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert "capability" in objection()


def test_an_unwritten_gradient_of_an_idle_expert_fails_the_trial(monkeypatch):
    monkeypatch.setattr(cuda, "_wgrad", lambda *given: cuda.wgrad(*given).index_fill_(0, torch.tensor(1), torch.nan))
    assert "wgrad" in objection()
