import pytest
import torch

from mindspeed_npu.backends.experts.cpu import grouped


@pytest.fixture
def compiled_matmul(monkeypatch):
    """bf16 goes to the compiled matmul, also on a CPU that would leave it to the library."""
    monkeypatch.setattr(grouped, "takes", lambda dtype: dtype == torch.bfloat16)
