"""The calls that an observer sees, against the table in docs/verifying/watch.md."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import mindspeed_npu
from mindspeed_npu.megatron.layernorm_linear import FusedRMSNorm
from mindspeed_npu.megatron.patches import observed


def ones(*shape):
    return torch.ones(shape, requires_grad=True)


def seen_during(function):
    """Each call with its arguments and its result, those of its stages, and what `function` returned."""
    calls, stages = [], []

    def note(into, call):
        into.append(entry := SimpleNamespace(operator=call.operator, arguments=call.arguments))
        call.after(lambda result: setattr(entry, "result", result))
        call.follow(lambda stage: note(stages, stage))

    with mindspeed_npu.observe(lambda call: note(calls, call)):
        result = function()
        if getattr(result, "requires_grad", False):
            result.sum().backward()
    return calls, [(stage.operator, *stage.arguments) for stage in stages], result


NORM_BACKWARD = ("norm.backward", "grad", "rows", "weight", "mean", "rstd", "has_bias", "zero_centered")


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_norm_linear_shows_every_argument_its_result_and_its_stages(norm):
    given = {"x": ones(2, 4), "norm_weight": ones(4), "norm_bias": ones(4), "weight": ones(3, 4), "bias": ones(3)}
    given |= {"norm": norm, "eps": 0.5, "zero_centered_gamma": True, "recompute": True}
    (call,), stages, result = seen_during(lambda: mindspeed_npu.norm_linear(**given))
    assert (call.operator, call.result) == ("norm_linear", result)
    assert call.arguments == given | {"group": None, "sequence_parallel": False, "quantized": False}
    linear = [
        ("linear.forward", "x", "weight", "bias"),
        ("linear.dgrad", "grad", "weight"),
        ("linear.wgrad", "x", "grad"),
    ]
    assert stages == [*linear, NORM_BACKWARD]


def test_a_lone_norm_shows_the_same_of_itself():
    norm, x = FusedRMSNorm(SimpleNamespace(layernorm_zero_centered_gamma=False, sequence_parallel=False), 4), ones(2, 4)
    (call,), stages, result = seen_during(lambda: norm(x))
    settings = {"norm_bias": None, "norm": "rms", "eps": 1e-5, "zero_centered_gamma": False}
    assert (call.operator, call.arguments) == ("norm", {"x": x, "norm_weight": norm.weight, **settings})
    assert (call.result, stages) == (result, [NORM_BACKWARD])


def test_grouped_mlp_shows_every_argument_its_result_and_its_stages():
    given = {"tokens": ones(2, 4), "w1": ones(1, 4, 3), "w2": ones(1, 3, 4), "tokens_per_expert": torch.tensor([2])}
    given |= {"probs": ones(2), "activation": "gelu", "recompute": True}
    (call,), stages, result = seen_during(lambda: mindspeed_npu.grouped_mlp(**given))
    assert (call.operator, call.arguments, call.result) == ("grouped_mlp", given | {"quantized": False}, result)
    order = ["fc1.forward", "fc2.forward", "fc2.dgrad", "fc2.wgrad", "fc1.dgrad", "fc1.wgrad"]
    assert [stage[0] for stage in stages] == order


def test_the_other_operators_show_their_documented_arguments():
    def use_each():
        param = torch.nn.Parameter(mindspeed_npu.split_master(torch.ones(3))[0])
        param.grad, optimizer = torch.ones_like(param), mindspeed_npu.MasterAdamW([param])
        observed._announcing_step(lambda optimizer: optimizer.step() or "stepped")(optimizer)
        mindspeed_npu.decompress(mindspeed_npu.compress(optimizer.master(param)))
        with mindspeed_npu.compress_activations():
            return ones(2).exp()

    documented = {
        "split_master": {"master", "weight"},
        "optimizer_step": {"optimizer"},
        "adamw": {"weight", "grad", "exp_avg", "exp_avg_sq"},
        "merge_master": {"master", "weight"},
        "compress": {"tensor"},
        "decompress": set(),
        "save_activation": {"tensor"},
        "read_activation": set(),
    }
    calls, _, _ = seen_during(use_each)
    assert [call.operator for call in calls] == list(documented)
    assert [call.operator for call in calls if not documented[call.operator] <= call.arguments.keys()] == []
    assert calls[1].result == "stepped"


def sync_each_way(subject):
    group, dense, expert = dist.new_group(), [subject.place(torch.ones(2))], [subject.place(torch.ones(4))]

    def sync():
        for which in (None, "moe", "dense"):
            mindspeed_npu.sync_params(dense, expert, dense_group=group, expert_group=group, which=which)
        mindspeed_npu.sync_params([], [], dense_group=group, expert_group=None)

    calls, _, _ = seen_during(sync)
    order = [("dense", 0), ("expert", 0), ("expert", 1), ("dense", 1)] if group.size() > 1 else []
    buckets = {"dense": dense, "expert": expert}
    expected = [{"buckets": buckets[kind], "kind": kind, "group": group, "number": number} for kind, number in order]
    assert [(call.operator, call.arguments, call.result) for call in calls] == [
        ("sync_params", e, None) for e in expected
    ]


@pytest.mark.parametrize("size", [pytest.param(size, marks=pytest.mark.ranks(size)) for size in (1, 2)])
def test_a_sync_shows_and_numbers_each_kind_that_travels(ranks, size):
    ranks.run(sync_each_way)


def test_removing_one_observer_leaves_the_others_and_what_cannot_be_called_is_refused():
    first, second = [], []
    with mindspeed_npu.observe(first.append):
        with mindspeed_npu.observe(second.append) as registration:
            mindspeed_npu.compress(torch.ones(1))
        registration.remove()
        mindspeed_npu.compress(torch.ones(1))
    mindspeed_npu.compress(torch.ones(1))
    assert (len(first), len(second)) == (2, 1)
    with pytest.raises(TypeError, match="observer must be callable"):
        mindspeed_npu.observe(first)
