"""Compressed moments, whose values drift between the scheduled looks at their statistics."""

import torch

from conformance import tolerances
from mindspeed_npu.master_weights.moments import plain_moment, stored_moment


def test_a_drifting_moment_stays_within_its_share_on_every_step():
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    # A product has the heavy tails of real gradients, which leave little room under the share.
    values = torch.randn(2**15, generator=generator) * torch.randn(2**15, generator=generator)
    moment = stored_moment(values, cpu, compressed=True)
    for _ in range(30):
        values = values * 1.2
        moment.write(slice(0, len(values)), values)
        assert moment.nbytes <= tolerances.OPTIMIZER_STATE_SHARE * values.nbytes
    assert torch.equal(plain_moment(moment, cpu), values)
