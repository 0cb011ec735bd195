"""Ways in which a script could reach around the optimizer and lose its masters."""

import pytest
import torch

from conformance.contracts.master_weights.bench import REUSE, Bench, Param, Setup, assert_same_state

SETUP = Setup(((Param(500), Param(300, "expert")), (Param(200),)), REUSE)
pytestmark = pytest.mark.ranks(1)


def offload(subject):
    bench = Bench(subject, SETUP).train(0)
    before = bench.snapshot()
    for buffer in (buffer for member in bench.members for buffer in member.buffers):
        for param, (start, stop, _) in buffer.param_index_map.items():
            assert buffer.param_data[start:stop].data_ptr() == param.data_ptr()
        # Pinning needs an accelerator.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
            buffer.offload_to_cpu()
        assert buffer.param_data.untyped_storage().nbytes() == 0
        buffer.reload_from_cpu()
    assert_same_state("after offloading", bench.snapshot(), before)


def test_flat_buffers_hold_the_weights_and_can_be_offloaded(ranks):
    ranks.run(offload)


def free_the_weights(subject):
    bench = Bench(subject, SETUP).train(0)
    bench.chunks[0].buffers[0].param_data.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="bring the model back"):
        bench.members[0].get_parameter_state_dp_zero()


def test_masters_cannot_be_read_while_their_weights_are_freed(ranks):
    ranks.run(free_the_weights)


def look_at_main_parameters(subject):
    bench = Bench(subject, SETUP).train(0)
    assert not any(hasattr(param, "main_param") for param in bench.params)
    for main in bench.members[0].get_parameters():
        assert main.isnan().all()


def test_main_parameters_do_not_pass_for_masters_between_steps(ranks):
    ranks.run(look_at_main_parameters)
