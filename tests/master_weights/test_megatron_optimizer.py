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


def move_a_parameter(subject):
    bench = Bench(subject, Setup(SETUP.chunks, REUSE, distributed=False))
    bench.params[0].data = bench.params[0].data.clone()
    with pytest.raises(RuntimeError, match="moved"):
        bench.train(0)


def test_a_parameter_that_left_its_region_is_an_error(ranks):
    ranks.run(move_a_parameter)


def look_at_main_parameters(subject):
    bench = Bench(subject, SETUP).train(0)
    assert not any(hasattr(param, "main_param") for param in bench.params)
    for main in bench.members[0].get_parameters():
        assert main.isnan().all()


def test_main_parameters_do_not_pass_for_masters_between_steps(ranks):
    ranks.run(look_at_main_parameters)
