"""The stored scaling state, and what the simulated matmuls leave undisturbed."""

import io

import pytest
import torch

from conformance.compare import assert_identical
from mindspeed_npu.backends.fp8_matmul import portable
from mindspeed_npu.fp8 import Fp8DenseFactory, Recipe


def trained(*amaxes, history=3):
    factory = Fp8DenseFactory(Recipe("e4m3", amax_history_len=history))
    for amax in amaxes:
        factory().forward(torch.full((2, 2), amax), torch.ones(2, 2))
    return factory


def test_the_state_has_this_form():
    assert trained(0.5, 3.0).scaling_state() == {
        "mindspeed_npu.fp8": 1,
        "input": {"calls": 2, "amaxes": [3.0, 0.5, 0.0]},
        "weight": {"calls": 2, "amaxes": [1.0, 1.0, 0.0]},
        "grad": {"calls": 0, "amaxes": [0.0, 0.0, 0.0]},
    }


@pytest.mark.parametrize(("history", "expected"), [(2, [3.0, 2.0]), (4, [3.0, 2.0, 1.0, 0.0])])
def test_a_history_of_another_length_keeps_its_newest_entries(history, expected):
    factory = trained(history=history)
    factory.load_scaling_state(trained(1.0, 2.0, 3.0).scaling_state())
    assert factory.scaling_state()["input"]["amaxes"] == expected


@pytest.mark.parametrize("foreign", [None, io.BytesIO(b"x"), torch.ones(3, dtype=torch.uint8), {"scale_fwd": 1}])
def test_a_foreign_state_starts_the_history_anew(foreign):
    factory = trained(1.0)
    factory.load_scaling_state(foreign)
    assert factory.scaling_state() == trained().scaling_state()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"mindspeed_npu.fp8": 2}, "version 2"),
        ({"grad": None}, "grad"),
        ({"grad": {"calls": 1, "amaxes": [float("nan")]}}, "grad"),
        ({"weight": {"amaxes": []}}, "weight"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage, cause):
    factory = trained(5.0)
    with pytest.raises(ValueError, match=cause):
        factory.load_scaling_state(trained(1.0).scaling_state() | damage)
    assert factory.scaling_state() == trained(5.0).scaling_state()


def test_casting_the_module_does_not_round_the_history():
    assert trained(1 + 2**-20).bfloat16().scaling_state()["input"]["amaxes"][0] == 1 + 2**-20


def test_autocast_does_not_narrow_the_simulation():
    x = torch.randn(9, 40, generator=torch.Generator().manual_seed(0))
    call = Fp8DenseFactory(Recipe("e4m3", "tensorwise"))()
    with torch.autocast("cpu"):
        narrowed = call.forward(x, x)
    assert_identical("product", narrowed, call.forward(x, x))


def test_recompute_can_still_free_an_operand_and_the_result():
    x = torch.ones(4, 4, dtype=torch.bfloat16)
    y = Fp8DenseFactory(Recipe("e4m3", "mxfp8"))().forward(x, x)
    assert x.untyped_storage().resizable()
    assert y.untyped_storage().resizable()


def test_simulation_is_announced_once(caplog):
    portable._say_simulated.cache_clear()
    trained(1.0, 2.0)
    assert ["simulated" in record.getMessage() for record in caplog.records] == [True]
