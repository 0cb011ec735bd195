"""The decision on a checkpoint's parameter order, without the training that the contracts wrap around it."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mindspeed_npu.megatron.optimizer import guards, parameter_order
from mindspeed_npu.megatron.versions import fsdp_flag

KEY, FLAG = "mindspeed_npu_parameter_order", "fused_norm_linear"
WEIGHT = torch.tensor([1.0, -3.0, 0.0, torch.nan], dtype=torch.bfloat16)


def optimizer(*flags, bf16=True, fp16=False, frozen=False, stub=False, fsdp=False):
    params = [torch.nn.Parameter(torch.ones(1), not frozen) for _ in (*flags, None)]
    for param, flag in zip(params, flags, strict=False):
        param.reordered_by = flag
    return SimpleNamespace(
        is_stub_optimizer=stub,
        config=SimpleNamespace(bf16=bf16, fp16=fp16),
        ddp_config=SimpleNamespace(**{fsdp_flag(): fsdp}),
        get_parameters=lambda: params,
    )


def saved_by(saver):
    return guards.saving(lambda _: {"optimizer": {"param_groups": []}})(saver).get("optimizer", {})


def test_the_mark_has_this_form():
    assert saved_by(optimizer("b", "a", "b")) == {KEY: {"version": 2, "flags": ["a", "b"], "param_groups": []}}


@pytest.mark.parametrize("why", ["frozen", "stub", "fsdp"])
def test_state_that_has_no_order_gets_no_mark(why):
    assert KEY not in saved_by(optimizer(FLAG, **{why: True})) | saved_by(optimizer())


@pytest.mark.parametrize(
    ("loader", "saved", "master", "cause"),
    [
        (optimizer(FLAG), saved_by(optimizer(FLAG)), WEIGHT + 1, None),
        (optimizer(), {}, WEIGHT + 1, None),
        (optimizer(FLAG), {KEY: {"version": 3, "flags": [FLAG]}}, WEIGHT, "version 3"),
        (optimizer(), saved_by(optimizer(FLAG, "x")), WEIGHT, r"\(--fused-norm-linear\) with x .* stock Megatron"),
        (optimizer(FLAG, bf16=False), {}, WEIGHT, "not saved with fused_norm_linear"),
        (optimizer(FLAG, bf16=False, fp16=True), {}, WEIGHT, None),
        (optimizer(FLAG), {}, WEIGHT.float() * (1 + 2**-8) + 1e-39, None),
        (optimizer(FLAG), {}, WEIGHT.float() * (1 + 2**-6), "not this model's weights"),
        (optimizer(FLAG), {}, WEIGHT.float() + 1e-30, "not this model's weights"),
        (optimizer(FLAG), {}, WEIGHT[:3], "not this model's weights"),
    ],
)
def test_the_mark_decides_and_else_the_masters(loader, saved, master, cause):
    pairs = [(WEIGHT, WEIGHT.float()), (WEIGHT, master)]
    if cause is None:
        assert parameter_order.check(loader, saved, pairs) is None
    else:
        with pytest.raises(ValueError, match=cause):
            parameter_order.check(loader, saved, pairs)


@pytest.mark.parametrize("form", ["fully_reshardable", "fully_sharded_model_space", "fsdp_dtensor", None])
def test_state_that_is_stored_by_name_loads_under_any_order(form):
    loader, load = optimizer(), mock.Mock()
    loader.gbuf_ranges, loader.model_chunks = [], []
    state = {"optimizer": saved_by(optimizer(FLAG)), **({"param_state_sharding_type": form} if form else {})}
    state["param_state"], loader.optimizer = {}, SimpleNamespace(param_groups=[])
    loader.data_parallel_group = mock.Mock(size=lambda: 1)
    outcome = nullcontext() if form else pytest.raises(ValueError, match="by position")
    with mock.patch("torch.distributed.all_gather_object"), outcome:
        guards.loading(load)(loader, state)
    assert load.call_count == bool(form)
