"""What the experts' contracts cannot see of the Triton kernels in the interpreter."""

import pytest
import torch

from conformance.compare import assert_identical
from mindspeed_npu import moe_block
from mindspeed_npu.backends import kernel_usage
from mindspeed_npu.backends.experts import Groups, trial
from mindspeed_npu.backends.experts import triton as backend


def test_the_block_reaches_the_triton_kernels():
    tokens, w1, w2 = (torch.ones(shape).bfloat16().requires_grad_() for shape in ((2, 4), (3, 4, 2), (3, 1, 4)))
    before = kernel_usage()
    moe_block(tokens, w1, w2, torch.tensor([[0, 2], [1, 3]]), torch.ones(2, 2)).sum().backward()
    served = {use.kernel for use in kernel_usage() - before if use.backend == "triton"}
    assert served == {"experts.activate", "experts.activate_backward", "permutation.gather", "permutation.combine"}


def test_wrong_counts_lead_nowhere_outside_the_operands():
    padded = torch.full((300, 1), torch.nan, dtype=torch.bfloat16)
    rows, totals = padded[100:104].fill_(1), torch.full((4, 1, 1), 7.0)
    backend.accumulate_wgrad(rows, rows, Groups(torch.tensor([-50, 150])), totals[1:3])
    assert_identical("totals", totals.flatten(), torch.tensor([7.0, 7, 11, 7]))


@pytest.mark.parametrize("lost", [0, 1])
def test_the_trial_notices_a_wrong_gradient(lost):
    def backward(*arguments):
        grads = backend.activate_backward(*arguments)
        grads[lost][-1] = 0
        return grads

    assert trial.of_activation(backend.activate, backward, torch.device("cpu")) == "swiglu"
