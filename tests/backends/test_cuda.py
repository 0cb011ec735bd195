"""The code that only a CUDA card runs, with the host or meta tensors in the card's place."""

import os
from unittest import mock

import pytest
import torch

from conformance.run import cuda as gate
from mindspeed_npu.backends import dispatch
from mindspeed_npu.backends.linear import cuda as linear


@pytest.mark.skipif(torch.__version__ < "2.8", reason="mm has no out_dtype")
def test_a_weight_gradient_is_added_without_widening_its_operands(monkeypatch):
    x, grad, main_grad = torch.randn(5, 3).bfloat16(), torch.randn(5, 4).bfloat16(), torch.ones(4, 3)
    plain_mm, objection = torch.mm, dispatch._objections[linear.accumulate_wgrad]

    def mm(left, right, **keywords):
        """The CPU has no such product, but its signature and its checks hold on any device."""
        assert left.dtype == right.dtype == torch.bfloat16
        return (left.float() @ right.float()).to(plain_mm(left.to("meta"), right.to("meta"), **keywords).dtype)

    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    linear.accumulate_wgrad(x, grad, main_grad)
    assert torch.equal(main_grad, 1 + grad.float().t() @ x.float())
    assert objection(x, grad, main_grad) is None
    assert all(
        objection(*call) for call in ((x.float(), grad.float(), main_grad), (x, grad, x), (x[:0], grad[:0], main_grad))
    )


@pytest.mark.parametrize("trains", [False, True])
def test_the_gate_has_cublas_round_once_and_makes_only_training_deterministic(monkeypatch, trains):
    """Elsewhere that mode would hide a kernel whose sums change their order."""
    names = ("allow_tf32", "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")
    matmul = mock.Mock(names, **dict.fromkeys(names, True))
    assert all(hasattr(torch.backends.cuda.matmul, name) for name in names)
    monkeypatch.setattr(torch.backends.cuda, "matmul", matmul)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(torch, "use_deterministic_algorithms", deterministic := mock.Mock())
    monkeypatch.setattr(torch.compiler, "set_stance", stance := mock.Mock())
    with mock.patch.dict(os.environ, TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="1"):
        gate.prepare(trains=trains)
        assert os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] == "0"
    assert not any(getattr(matmul, name) for name in names)
    assert deterministic.called == stance.called == trains
