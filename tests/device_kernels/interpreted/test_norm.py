"""What the ordinary contracts cannot see of the Triton norms in the interpreter."""

from unittest import mock

import pytest
import torch

import mindspeed_npu
from conformance.contracts.norm_linear.cases import Case, with_each_norm
from mindspeed_npu.backends import kernel_usage
from mindspeed_npu.backends.norm import triton as backend
from mindspeed_npu.backends.triton_runtime import launching

FILL, MARGIN = 7, 2**14


@pytest.mark.parametrize("kind", ["cuda", "npu"])
@pytest.mark.parametrize("case", with_each_norm(Case(leading=(83,), width=100), Case(leading=(5,), width=4100)))
def test_the_cards_own_tiles_conform_and_write_nothing_beyond_a_tensor(case, kind):
    margins = []

    def new_empty(like, *shape, dtype=None, device=None):
        count = torch.Size(shape).numel()
        padded = torch.full((count + 2 * MARGIN,), FILL, dtype=dtype or like.dtype)
        margins.extend([padded[:MARGIN], padded[-MARGIN:]])
        return padded[MARGIN:-MARGIN].fill_(torch.nan).view(shape)

    backend._device_objection(torch.device("cpu"))
    before = kernel_usage()
    with (
        mock.patch.multiple(launching, _kind=lambda _: kind, _cores=lambda *_: 1),
        mock.patch.object(torch.Tensor, "new_empty", new_empty),
    ):
        results = case.run(mindspeed_npu)
    case.judge(results)
    assert {(use.kernel, use.backend) for use in kernel_usage() - before} == {
        ("norm.forward", "triton"),
        ("norm.backward", "triton"),
    }
    assert margins
    assert all((margin == FILL).all() for margin in margins)


def test_a_device_that_fails_the_trial_gives_no_result(monkeypatch):
    monkeypatch.setattr(backend, "_dense", lambda tensor: tensor.flip(0))
    backend._device_objection.cache_clear()
    with pytest.raises(RuntimeError, match=r"norm kernels get RMSNorm wrong.*MINDSPEED_TRITON=0"):
        Case().run(mindspeed_npu)
