"""Both sides of what a stored amax history may hold, and factories without one."""

import math
from unittest import mock

import pytest

from mindspeed_npu.fp8 import Fp8DenseFactory, Fp8GroupedFactory, Recipe
from mindspeed_npu.matmuls import restore_state, saved_state


def with_history(history):
    factory = Fp8GroupedFactory(Recipe("e4m3", amax_history_len=2))
    factory.load_scaling_state(factory.scaling_state() | {"grad": history})
    return factory.scaling_state()["grad"]


@pytest.mark.parametrize("amax", [0.0, 2.0**-149, 2.0**127])
def test_any_finite_magnitude_returns(amax):
    assert with_history({"calls": 0, "amaxes": [amax]}) == {"calls": 0, "amaxes": [amax, 0.0]}


@pytest.mark.parametrize(
    ("calls", "amaxes"), [(1.0, []), (1, (1.0,)), *((1, [1.0, amax]) for amax in (-1e-30, math.inf, "1", None))]
)
def test_each_flaw_alone_is_refused(calls, amaxes):
    with pytest.raises(ValueError, match="grad"):
        with_history({"calls": calls, "amaxes": amaxes})


def test_a_recipe_without_a_history_keeps_and_needs_no_state():
    recipe = Recipe("e4m3", "blockwise")
    factory = Fp8DenseFactory(recipe)
    factory.load_scaling_state({"mindspeed_npu.fp8": 2})
    assert factory.scaling_state() is None
    assert repr(recipe) in repr(factory)


def test_a_weight_gradient_that_is_left_to_other_matmuls_also_accumulates_there():
    plain = mock.Mock()
    Fp8DenseFactory(Recipe("e4m3"), start_wgrad=lambda: plain)().accumulate_wgrad("x", "grad", "main_grad")
    assert plain.mock_calls == [mock.call.accumulate_wgrad("x", "grad", "main_grad")]


def test_a_layer_saves_and_restores_the_state_of_any_factory_that_has_one():
    source, target = (Fp8GroupedFactory(Recipe("e4m3")) for _ in range(2))
    source.load_scaling_state(source.scaling_state() | {"grad": {"calls": 3, "amaxes": [2.0]}})
    restore_state(target, saved_state(source))
    assert target.scaling_state() == source.scaling_state()
    restore_state(object, saved_state(source))
    assert saved_state(object) is None
