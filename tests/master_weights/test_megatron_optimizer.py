"""Ways in which a script could reach around the optimizer and lose its masters."""

import pytest

from conformance.contracts.master_weights.bench import REUSE, Bench, Param, Setup

SETUP = Setup(((Param(500), Param(300, "expert")), (Param(200),)), REUSE)
pytestmark = pytest.mark.ranks(1)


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
