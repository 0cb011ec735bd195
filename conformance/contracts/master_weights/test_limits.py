"""Both sides of each limit on the arguments and on a saved state: the edge is taken, and one step beyond is named."""

import copy
import math

import pytest
import torch

from conformance.compare import assert_identical
from conformance.contract import contract

NAMES = ("master-weights", "MasterAdamW")
BELOW_ZERO, BELOW_ONE = math.nextafter(0, -1), math.nextafter(1, 0)
SETTINGS = {
    **dict.fromkeys(("lr", "eps", "weight_decay"), ((0.0, 0, 1e30), (BELOW_ZERO, math.inf, math.nan))),
    "betas": (
        ((0.0, 0.0), (BELOW_ONE, BELOW_ONE)),
        ((1.0, 0.0), (0.0, 1.0), (BELOW_ZERO, 0.0), (0.0, math.nan), (0.5, 0.5, 0.5), 0.5),
    ),
}


def parameter(subject, *shape):
    return subject.place(torch.ones(shape or (4,), dtype=torch.bfloat16)).requires_grad_()


def stepped(subject, **settings):
    param = parameter(subject)
    optimizer = subject.impl.MasterAdamW([param], **settings)
    param.grad = torch.ones_like(param)
    optimizer.step()
    return optimizer, param


@contract(*NAMES, ours=True)
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_judged_wherever_it_comes_from(subject, name):
    taken, refused = SETTINGS[name]
    for value in taken:
        optimizer, _ = stepped(subject, **{name: value})
        optimizer.load_state_dict(optimizer.state_dict())
        assert optimizer.param_groups[0][name] == value
    for value in refused:
        optimizer, param = stepped(subject)
        saved, before = copy.deepcopy(optimizer.state_dict()), optimizer.master(param)
        with pytest.raises(ValueError, match=f"^{name} "):
            subject.impl.MasterAdamW([param], **{name: value})
        if value in (BELOW_ZERO, (BELOW_ZERO, 0.0)):
            # As in torch, only the constructor refuses these: a linear schedule may end there.
            optimizer, _ = stepped(subject)
            optimizer.param_groups[0][name] = value
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
            continue
        with pytest.raises(ValueError, match=f"^{name} "):
            optimizer.add_param_group({"params": [parameter(subject)], name: value})
        assert len(optimizer.param_groups) == 1
        saved["param_groups"][0][name] = optimizer.param_groups[0][name] = value
        with pytest.raises(ValueError, match=f"^{name} "):
            optimizer.load_state_dict(saved)
        with pytest.raises(ValueError, match=f"^{name} "):
            optimizer.step()
        assert_identical("the master after the refusals", optimizer.master(param), before)


@contract(*NAMES, ours=True)
def test_each_entry_of_a_saved_state_is_demanded_by_name(subject):
    optimizer, _ = stepped(subject)
    for name in ("lr", "betas", "eps", "weight_decay", "params", "step", "exp_avg", "exp_avg_sq", "state"):
        saved = copy.deepcopy(optimizer.state_dict())
        del next(part for part in (saved["param_groups"][0], saved["state"][0], saved) if name in part)[name]
        with pytest.raises(ValueError, match=rf"^state_dict.*\b{name.removesuffix('s')}(s|eters)?\b"):
            optimizer.load_state_dict(saved)


@contract(*NAMES, ours=True)
def test_a_state_from_before_the_first_step_counts_from_zero(subject):
    param = parameter(subject)
    optimizer = subject.impl.MasterAdamW([param])
    saved = optimizer.state_dict()
    assert (saved.pop("version"), saved["state"][0]["step"]) == (1, 0)
    optimizer.load_state_dict(saved)
    saved["state"][0]["step"] = -1
    with pytest.raises(ValueError, match="step"):
        optimizer.load_state_dict(saved)


@contract(*NAMES, "split_master", "merge_master", ours=True, devices=["cpu"])
def test_each_tensor_is_refused_by_name_for_its_type_layout_dtype_shape_and_device(subject):
    def step_on(main_grad):
        optimizer, param = stepped(subject)
        param.main_grad = main_grad
        optimizer.step()

    master, impl = torch.ones(4), subject.impl
    weight, residual = impl.split_master(master)
    for name, call, good, fits_another in (
        ("master", impl.split_master, master, False),
        ("weight", lambda bad: impl.merge_master(bad, residual), weight, False),
        ("residual", lambda bad: impl.merge_master(weight, bad), residual, True),
        ("main_grad", step_on, master, True),
    ):
        with pytest.raises(TypeError, match=f"^{name} "):
            call(good.tolist())
        for bad in (good.to_sparse(), good.int(), *((good[1:], good[None], good.to("meta")) if fits_another else ())):
            with pytest.raises(ValueError, match=f"^{name} "):
                call(bad)
