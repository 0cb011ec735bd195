"""The trial that a device's norms must pass: each kind of wrong kernel fails it, and another order of sums does not."""

import pytest
import torch

from mindspeed_npu.backends.norm import cpu, portable
from mindspeed_npu.backends.norm.trial import first_disagreement


def verdict(forward=portable.forward, backward=portable.backward):
    return first_disagreement(forward, backward, torch.device("cpu"), 8192)


def test_other_right_kernels_pass_and_no_random_number_is_drawn():
    state = torch.get_rng_state()
    assert verdict(cpu.forward, cpu.backward) is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["forward", "backward"])
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("error", [0.01, torch.nan])
def test_one_wrong_element_of_any_result_fails(name, place, error):
    def kernel(*arguments):
        results = getattr(portable, name)(*arguments)
        if results[place] is not None and arguments[0].dtype == torch.float32:
            results[place].view(-1)[-1] += error
        return results

    assert verdict(**{name: kernel}) == ("LayerNorm" if name == "forward" else "the gradients of LayerNorm")


def test_cutting_bits_off_in_place_of_rounding_fails():
    def forward(rows, *others):
        normed, *statistics = portable.forward(rows.float(), *others)
        return (normed.view(torch.int32) & -(2**16)).view(torch.float32).to(rows.dtype), *statistics

    assert verdict(forward) == "RMSNorm"
